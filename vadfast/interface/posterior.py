"""The posteriors of a table's rows, as `Model.infer` finds and returns them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..data.memory import large_zeros
from ..data.notices import warn
from ..data.table import Array
from ..inference.mcmc.posterior import Sampling, empty_results, rows_at_once
from .runner import Runner

_MOST_R_HAT = 1.2  # above this, chains have plainly not mixed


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


def by_optimisation(runner: Runner, X: Any, mask: Any, steps: int) -> Posterior:
    members = runner.ensemble.members
    with runner.reading(X, mask, "infer") as (source, show):
        result = large_zeros((2, len(members), source.rows, members[0].decoder.latent_dim), source.device)
        for rows, values in runner.chunks(source, show):
            result[:, :, rows] = runner.ensemble.posterior(values, steps)
        return Posterior(*map(source.like, result))


def by_chains(runner: Runner, X: Any, mask: Any, sampling: Sampling) -> Posterior:
    ensemble = runner.ensemble
    with runner.reading(X, mask, "infer", on_kernels=False) as (source, show):
        results = empty_results(ensemble.members, source.rows, sampling, source.device)
        for rows, values in runner.chunks(source, show, rows_at_once(ensemble.members[0].decoder, sampling)):
            for name, part in ensemble.sampled_posterior(values, sampling).items():
                results[name][:, rows] = part
        if unmixed := int((~(results["r_hat"].amax((0, 2)) <= _MOST_R_HAT)).sum()):
            warn(
                f"the chains have not mixed in {unmixed} of {source.rows} rows (r_hat > {_MOST_R_HAT}). "
                f"Raise draws (now {sampling.draws}); if r_hat stays high, they are in separate modes"
            )
        return Posterior(**{name: source.like(result) for name, result in results.items()})
