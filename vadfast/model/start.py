"""Where training starts: the sizes, and each member's decoder, posteriors and row weights."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels.decoder import Decoder
from ..kernels.latents import Latents
from .decoders import adopt_module, new_mlp
from .factors import Factors, fit_factors
from .held_out import HeldOut
from .randomness import generator
from .settings import Settings

_LEAST_STD = 0.01  # of a column's spread
_LEAST_VARIANCE = 0.005  # a sample may miss the few cells in which a column varies
_SIZES = (12, 24, 48)
_SAMPLE_ROWS = 4096


class MemberStart(NamedTuple):
    decoder: Decoder
    latents: Latents
    row_weights: Tensor | None  # [rows], with mean 1


class Start:
    """The linear model that members start from. Its `settings` have their sizes chosen."""

    def __init__(
        self, held_out: HeldOut, limits: Tensor, grain: Tensor, settings: Settings, module: nn.Module | None
    ) -> None:
        x, random = held_out.x, generator(settings.seed, "factors")
        rows = torch.from_numpy(random.choice(len(x), min(len(x), _SAMPLE_ROWS), replace=False)).to(x.device)
        sample = _uncensor(x[rows], limits)
        unseen = _censored_variance(limits) + (0 if settings.scale == "none" else _LEAST_VARIANCE)
        if settings.prior:
            factors = _choose_factors(sample, unseen, held_out, limits, settings.latent_dim, random)
            settings = settings.for_latents(factors.loadings.shape[1])
        else:
            factors = fit_factors(sample, 1, unseen, random).first(0)
        self.settings, self._factors, self._x, self._limits, self._module = (
            settings,
            factors,
            x,
            limits,
            module,
        )
        self._spread = (factors.noise + factors.loadings.square().sum(1)).sqrt()
        # Noise can never be less than what a column's ties hide, and never reaches zero.
        unit = self._spread if settings.scale == "none" else torch.ones_like(self._spread)
        self._floor = (_LEAST_STD * unit).maximum(grain / 2)

    def members(self, count: int) -> Iterator[MemberStart]:
        x, settings, floor, limits = self._x, self.settings, self._floor, self._limits
        if settings.prior:
            mean, log_std = self._factors.posterior(_uncensor(x, limits))
        for member, row_weights in enumerate(_bootstrap(len(x), count, settings.seed, x.device)):
            random = generator(settings.seed, "start", member)
            if not settings.prior:
                mean = torch.from_numpy(random.uniform(-0.01, 0.01, (len(x), settings.latent_dim))).to(x)
            fixed = settings.posterior_std
            latents = _new_latents(mean, log_std if fixed is None else math.log(fixed))
            if self._module is None:
                decoder: Decoder = new_mlp(settings, floor, limits, self._factors, random)
            else:
                decoder = adopt_module(self._module, settings, floor, limits, (0.5 * self._spread).log())
            yield MemberStart(decoder, latents, row_weights)


def _choose_factors(
    sample: Tensor,
    unseen: Tensor,
    held_out: HeldOut,
    limits: Tensor,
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
    partial, whole = _uncensor(held_out.x[held_out.rows], limits), _uncensor(held_out.whole, limits)
    candidates, errors = [full.first(size) for size in sizes], []
    for factors in candidates:
        predicted = torch.addmm(factors.mean, factors.posterior(partial)[0], factors.loadings.T)
        errors.append(float((predicted - whole)[held_out.cells].square().mean()))
    return next(
        (each for each, error in zip(candidates, errors, strict=True) if error <= 1.03 * min(errors)), full
    )


def _uncensor(x: Tensor, limits: Tensor) -> Tensor:
    """For the linear model, a censored cell is the mean of a standard normal beyond its limit."""
    if not limits.isfinite().any():
        return x
    low, high = _tail_means(limits)
    return torch.where(x == -math.inf, -low, torch.where(x == math.inf, high, x))


def _censored_variance(limits: Tensor) -> Tensor:
    """[columns] what `_uncensor` takes from a standard normal's variance."""
    outward, mean = _outward(limits), _tail_means(limits)
    return (torch.special.ndtr(-outward) * (1 + outward * mean - mean.square())).nan_to_num().sum(0)


def _tail_means(limits: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) / torch.special.erfcx(_outward(limits) / math.sqrt(2))


def _outward(limits: Tensor) -> Tensor:
    return limits * limits.new_tensor([[-1], [1]])


def _bootstrap(rows: int, members: int, seed: int, device: torch.device) -> list[Tensor | None]:
    """Bayesian-bootstrap weights, so that members differ as fits to other samples would.

    Each row's weights average 1 over the members, so their average is as good as a fit to the plain data.
    """
    if members == 1:
        return [None]
    weights = generator(seed, "bootstrap").standard_exponential((members, rows)) + 1e-6
    return list(torch.from_numpy(weights / weights.mean(0)).to(device, torch.float32))


def _new_latents(mean: Tensor, log_std: Tensor | float) -> Latents:
    if mean.device.type != "cpu":
        return Latents(mean, log_std)
    # NumPy asks the system for huge pages, which spares the kernels a page walk for each gathered row.
    table = torch.from_numpy(np.zeros((len(mean), 3, 2, mean.shape[1]), np.float32))
    latents = Latents._over(table, mean.new_zeros(len(mean), dtype=torch.int32))
    latents.mean[:], latents.log_std[:] = mean, log_std
    return latents
