"""A member's posteriors by Metropolis-Hastings (the paper's section 4.1.1): start, sample, summarise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...checks import whole_number
from ...data.memory import check_fits
from ...kernels.backends import select_steps
from ...kernels.decoder import Decoder
from ...kernels.latents import Latents
from ...kernels.philox import Stream, derive_key
from ...kernels.randomness import normal
from ...kernels.steps import Problem
from ...model.decoders import Whitened
from ...model.member import Member
from ..optimiser import LatentOptimiser
from .diagnostics import effective_size, split_r_hat
from .metropolis import Target, sample, thinning
from .mixture import Mixture, fit_gaussian, fit_mixture

_CHUNK_BYTES = {"cpu": 1 << 28, "cuda": 1 << 31}
_BYTES_PER_CELL = 48  # the float64 copies and spectra that are alive at once
_FAR_LOWER = 3.0  # nats
_MIXTURE_FIELDS = tuple(f"mixture_{name}" for name in Mixture._fields)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options of `infer(method="metropolis")`."""

    chains: int = 4
    draws: int = 500  # kept from each chain
    components: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("chains", 1), ("draws", 4), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if self.components is not None:
            components = whole_number("components", self.components, 1, self.chains * self.draws)
            object.__setattr__(self, "components", components)

    def shapes(self, latents: int) -> dict[str, tuple[int, ...]]:
        """One row's results, by their names in a `Posterior`."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("mean", "std", "r_hat", "ess"), (latents,))
        shapes |= {"covariance": (latents, latents), "acceptance_rate": ()}
        if self.components:
            shapes |= {name: (self.components, *[latents] * i) for i, name in enumerate(_MIXTURE_FIELDS)}
        return shapes

    def working_bytes(self, decoder: Decoder) -> int:
        """Roughly, for one row: its draws and their fit, or the decoder's values for the first proposal."""
        size = decoder.latent_dim
        fitting = (self.components or 1) * max(self.chains * self.draws, size)
        stepping = self.chains * max(decoder.outputs, size, thinning(size), 128)
        return _BYTES_PER_CELL * size * max(fitting, stepping)


def empty_results(
    members: list[Member], rows: int, sampling: Sampling, device: torch.device
) -> dict[str, Tensor]:
    """float32 [members, rows, ...] by name. Refuses what cannot fit, before any time is spent."""
    decoder = members[0].decoder
    shapes = sampling.shapes(decoder.latent_dim)
    cure = "Lower chains, draws or components"
    check_fits(sampling.working_bytes(decoder), "sampling one row", cure, decoder.weights.device)
    cure = "Pass X a few rows at a time" + ", or lower components" * bool(sampling.components)
    needed = 4 * len(members) * rows * sum(map(math.prod, shapes.values()))
    check_fits(needed, f"the result for {rows:,} rows, with its covariances,", cure, device)
    return {
        name: torch.empty(len(members), rows, *shape, dtype=torch.float32, device=device)
        for name, shape in shapes.items()
    }


def rows_at_once(decoder: Decoder, sampling: Sampling) -> int:
    return max(1, _CHUNK_BYTES[decoder.weights.device.type] // sampling.working_bytes(decoder))


def sampled_posterior(member: Member, x: Tensor, sampling: Sampling) -> dict[str, Tensor]:
    """As `Sampling.shapes`, for each row, in the decoder's own z. A row with no finite density gets NaN."""
    decoder = member.generator
    stream = Stream(derive_key(member.settings.seed, f"metropolis {sampling.seed}", member.index))
    target = Target(member.ops, decoder, x)
    centres = _centres(member, target, sampling.chains, stream)
    path, acceptance = sample(target, centres, sampling.draws, stream)
    z = path.permute(2, 3, 1, 0).to(torch.float64, memory_format=torch.contiguous_format)
    pooled = z.flatten(2)  # [rows, latents, chains x draws]
    if isinstance(decoder, Whitened):
        pooled[:] = decoder.centre[:, None] + decoder.root.double() @ pooled
    mean, covariance = fit_gaussian(pooled.mT)
    results = {
        "mean": mean.masked_fill(acceptance.isnan()[:, None], math.nan),
        "std": covariance.diagonal(dim1=1, dim2=2).sqrt(),
        "covariance": covariance,
        "acceptance_rate": acceptance,
        "r_hat": split_r_hat(z),
        "ess": effective_size(z),
    }
    if sampling.components and results["mean"].isfinite().all():
        results |= zip(_MIXTURE_FIELDS, fit_mixture(pooled.mT.contiguous(), sampling.components), strict=True)
    return results


def _centres(member: Member, target: Target, chains: int, stream: Stream) -> Tensor:
    """[chains, rows, latents] modes to start from, since a random walk seldom crosses between them.

    They are optimised from bank entries, picked by their likelihood. Every other chain also tries a draw
    from the prior, which can find a mode that no training row is in, and keeps it unless it is far lower.
    """
    decoder, x = target.decoder, target.x
    z = member.bank.z[member.pick_evenly(x, chains).T]
    if isinstance(decoder, Whitened):
        z = (z - decoder.centre) @ torch.linalg.pinv(decoder.root, rtol=1e-4, hermitian=True)
    stream = Stream(derive_key(stream.key, "starts"))
    anywhere = normal(member.ops, stream, chains, decoder.latent_dim, x.device)[1::2, None]
    z = torch.cat([z, anywhere.expand(-1, len(x), -1)])

    latents = Latents(z.flatten(0, 1), -2.0)
    problem = Problem(decoder, x.repeat(len(z), 1), latents, 1, member.shared_stream("infer"))
    LatentOptimiser(select_steps(member.ops, decoder), problem).converge(length=12)
    z = latents.mean.reshape(z.shape)
    height = target.log_density(z)
    rivals = height[chains:] > height[:chains].amax(0) - _FAR_LOWER
    z[1:chains:2] = z[chains:].where(rivals[..., None], z[1:chains:2])
    return z[:chains]
