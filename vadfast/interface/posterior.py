"""The posteriors of a table's rows, as `Model.infer` returns them."""

from dataclasses import KW_ONLY, dataclass

from ..data.arrays import Array


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior of each row's latents, as `Model.infer` returns it.

    Each member of the ensemble has its own latent space, so their axes are unrelated. Every field after
    `std` is None unless `method="metropolis"`, and those of the mixture also need `components`.

    Attributes:
        mean: `[members, rows, latents]`.
        std: `[members, rows, latents]`.
        covariance: `[members, rows, latents, latents]`.
        acceptance_rate: `[members, rows]`, after burn-in.
        r_hat: Split R-hat, `[members, rows, latents]`. It is near 1 where the chains agree.
        ess: The effective sample size of all chains together, `[members, rows, latents]`.
        mixture_weights: `[members, rows, components]`, the heaviest first.
        mixture_means: `[members, rows, components, latents]`.
        mixture_covariances: `[members, rows, components, latents, latents]`.

    Example:
        >>> import numpy as np, vadfast
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
        >>> X[0, 1] = np.nan
        >>> posterior = vadfast.fit(X, epochs=5, members=1, latent_dim=2).infer(X)
        >>> posterior.mean.shape, posterior.std.shape, posterior.r_hat
        ((1, 100, 2), (1, 100, 2), None)
    """

    mean: Array
    std: Array
    _: KW_ONLY
    covariance: Array | None = None
    acceptance_rate: Array | None = None
    r_hat: Array | None = None
    ess: Array | None = None
    mixture_weights: Array | None = None
    mixture_means: Array | None = None
    mixture_covariances: Array | None = None
