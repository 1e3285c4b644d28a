"""Where training starts: the sizes, and each member's decoder, posteriors and row weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.memory import large_zeros
from ..kernels.decoder import Decoder
from ..kernels.latents import Latents
from ..kernels.threads import in_parallel
from .decoders import Columns, Linear, adopt_module, new_mlp
from .encoder import Encoder, new_encoder
from .factors import Factors, fit_factors
from .held_out import HeldOut
from .linear_view import LinearView
from .randomness import generator
from .settings import Settings

_LEAST_STD = 0.01  # of a column's spread
_LEAST_VARIANCE = 0.005  # a sample may miss the few cells in which a column varies
_SIZES = (12, 24, 48)
_SAMPLE_ROWS = 4096
_CHUNK_CELLS = 1 << 19


class MemberStart(NamedTuple):
    decoder: Decoder
    latents: Latents
    row_weights: Tensor | None  # [rows], with mean 1
    encoder: Encoder | None


class Start:
    """The linear model that members start from. Its `settings` have their sizes chosen."""

    def __init__(
        self,
        held_out: HeldOut,
        limits: Tensor,
        classes: tuple[int, ...],
        grain: Tensor,
        settings: Settings,
        module: nn.Module | None,
    ) -> None:
        x, random = held_out.x, generator(settings.seed, "factors")
        rows = torch.from_numpy(random.choice(len(x), min(len(x), _SAMPLE_ROWS), replace=False)).to(x.device)
        view = LinearView(x[rows], limits, classes)
        sample = view(x[rows])
        unseen = view.unseen_variance() + (0 if settings.scale == "none" else _LEAST_VARIANCE)
        if settings.prior:
            factors = _choose_factors(sample, unseen, held_out, view, settings.latent_dim, random)
            settings = settings.for_latents(factors.loadings.shape[1])
            # Each row's posterior under the linear model.
            chunks = x.split(max(256, _CHUNK_CELLS // view.features))
            parts = in_parallel(lambda chunk: factors.posterior(view(chunk)), chunks)
            self._mean, self._log_std = map(torch.cat, zip(*parts, strict=True))
            logits = view.discriminants(self._mean[rows], self._log_std[rows])
        else:
            factors = fit_factors(sample, 1, unseen, random).first(0)
            logits = view.discriminants(sample.new_zeros(len(rows), 1), sample.new_zeros(len(rows), 1))
        numeric = slice(view.columns)
        self.settings, self._x, self._module = settings, x, module
        self._linear = Linear(
            torch.cat([factors.loadings[numeric], logits[0][:, : factors.loadings.shape[1]]]),
            torch.cat([factors.mean[numeric], logits[1]]),
            0.5 * factors.noise[numeric].log(),
        )
        self._spread = (factors.noise + factors.loadings.square().sum(1))[numeric].sqrt()
        # Noise can never be less than what a column's ties hide, and never reaches zero.
        unit = self._spread if settings.scale == "none" else torch.ones_like(self._spread)
        self._columns = Columns((_LEAST_STD * unit).maximum(grain / 2), limits, classes)

    def members(self, count: int) -> Iterator[MemberStart]:
        x, settings = self._x, self.settings
        for member, row_weights in enumerate(_bootstrap(len(x), count, settings.seed, x.device)):
            random = generator(settings.seed, "start", member)
            if settings.prior:
                mean = self._mean
            else:
                mean = torch.from_numpy(random.uniform(-0.01, 0.01, (len(x), settings.latent_dim))).to(x)
            fixed = settings.posterior_std
            latents = _new_latents(mean, self._log_std if fixed is None else math.log(fixed))
            if self._module is None:
                decoder: Decoder = new_mlp(settings, self._columns, self._linear, random)
            else:
                decoder = adopt_module(self._module, settings, self._columns, (0.5 * self._spread).log())
            encoded = settings.inference == "encoder"
            encoder = new_encoder(settings, self._columns, x, latents, random) if encoded else None
            yield MemberStart(decoder, latents, row_weights, encoder)


def _choose_factors(
    sample: Tensor,
    unseen: Tensor,
    held_out: HeldOut,
    view: LinearView,
    latent_dim: int | None,
    random: np.random.Generator,
) -> Factors:
    """The fewest factors that predict the held-out cells nearly as well as any number does."""
    columns = sample.shape[1]
    sizes = (
        [latent_dim]
        if latent_dim
        else [min(max(columns, 2), _SIZES[0]), *(s for s in _SIZES[1:] if 2 * s <= columns)]
    )
    full = fit_factors(sample, sizes[-1], unseen, random)
    if len(sizes) == 1 or not held_out.count:
        return full.first(sizes[0])
    partial, whole = view(held_out.x[held_out.rows]), view(held_out.whole)
    hidden = partial.isnan() & ~whole.isnan()
    candidates, errors = [full.first(size) for size in sizes], []
    for factors in candidates:
        predicted = torch.addmm(factors.mean, factors.posterior(partial)[0], factors.loadings.T)
        errors.append(float((predicted - whole)[hidden].square().mean()))
    return next(
        (each for each, error in zip(candidates, errors, strict=True) if error <= 1.03 * min(errors)), full
    )


def _bootstrap(rows: int, members: int, seed: int, device: torch.device) -> list[Tensor | None]:
    """Bayesian-bootstrap weights, so that members differ as fits to other samples would.

    Each row's weights average 1 over the members, so their average is as good as a fit to the plain data.
    """
    if members == 1:
        return [None]
    weights = generator(seed, "bootstrap").standard_exponential((members, rows)) + 1e-6
    return list(torch.from_numpy(weights / weights.mean(0)).to(device, torch.float32))


def _new_latents(mean: Tensor, log_std: Tensor | float) -> Latents:
    table = large_zeros((len(mean), 3, 2, mean.shape[1]), mean.device)
    latents = Latents._over(table, mean.new_zeros(len(mean), dtype=torch.int32))
    latents.mean[:], latents.log_std[:] = mean, log_std
    return latents
