"""Where training starts: the sizes, and each member's decoder and posteriors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...data.tensors import CPU, large_zeros
from ...kernels.decoder import Decoder
from ...kernels.latents import Latents
from ...kernels.randomness import generator
from ...kernels.threads import in_parallel
from ...model.bank import Bank, merge_banks
from ...model.decoders import Columns, Linear, adopt_module, new_mlp
from ...model.encoder import Encoder, empty_encoder
from ...model.member import Member
from ...model.settings import Options, Settings
from ..shards import Shard, Shards
from ..steps.encoder import initialise_encoder
from ..training_set import TrainingSet
from ..validation.held_out import HeldOut
from .factors import Factors, fit_factors
from .linear_view import LinearView

_LEAST_STD = 0.01  # of a column's spread
_LEAST_VARIANCE = 0.005  # a sample may miss the few cells in which a column varies
LATENT_SIZES = (12, 24, 48)
_SAMPLE_ROWS = 2048
_CHUNK_CELLS = 1 << 19
_MOST_STAND_INS = 4  # a subsample gets the budget of a table up to this many times its size

Zeros = Callable[..., Tensor]  # of a shape and a `dtype`


class InitialMember(NamedTuple):
    decoder: Decoder
    shards: list[Shard]  # the subsample first
    encoder: Encoder | None = None
    replayed: tuple[Member, float] | None = None  # the member that this carries on, and the new rows' share


class Initialiser(ABC):
    """What a run begins from, and may begin from again."""

    settings: Settings
    training: TrainingSet
    held_out: HeldOut
    shards: Shards | None = None  # the rows outside the subsample, where they are trained on too
    share: float  # of the model's rows, that this process trains on

    @abstractmethod
    def members(self, count: int) -> Iterator[InitialMember]: ...

    @abstractmethod
    def whole_bank(self, member: int, own: Bank, earlier: list[Bank]) -> Bank:
        """With the entries of the rows outside `share`. In an update, each member has `earlier` ones."""

    def replayed(self, rows: int) -> Tensor | None:
        """In an update whose regressions learn anew, draws that stand for the old rows beside so many new."""
        return None

    def most_epochs(self, weights: int) -> int:
        training = self.training
        held = training.ranks.total(len(training.x))
        rows = min(training.rows, _MOST_STAND_INS * held)
        return self.settings.most_epochs(rows, training.x.shape[1], weights) * rows // held


class InitialModel(Initialiser):
    """The linear model that new members start from. Its `settings` have their sizes chosen."""

    def __init__(
        self, training: TrainingSet, quantisation: Tensor, settings: Options, module: nn.Module | None
    ) -> None:
        ranks, limits, classes = training.ranks, training.transform.limits, training.data.table.schema.classes
        self.training = training
        self.held_out = HeldOut(
            training.x,
            generator(settings.seed, "held out"),
            ranks,
            settings.uses.validation,
            training.data.table.schema.cosines,
        )
        x = self.held_out.x
        self.share, random = ranks.share, generator(settings.seed, "factors")
        chosen = random.choice(len(x), min(len(x), ranks.part(_SAMPLE_ROWS)), replace=False)
        rows = torch.from_numpy(chosen).to(x.device)
        self._view = view = LinearView(x[rows], limits, classes, ranks)
        sample = view(x[rows])
        unseen = view.unseen_variance() + (0 if settings.scale == "none" else _LEAST_VARIANCE)
        if settings.uses.linear_start:
            factors = _choose_factors(sample, unseen, self.held_out, view, settings.latent_dim, random)
            logits = view.discriminants(*factors.posterior(sample))
        else:
            factors = fit_factors(sample, 1, unseen, random, ranks).first(0)
            logits = view.discriminants(sample.new_zeros(len(rows), 1), sample.new_zeros(len(rows), 1))
        numeric = slice(view.columns)
        self.settings = settings.for_latents(settings.latent_dim or factors.loadings.shape[1])
        self._factors, self._module = factors, module
        self._linear = Linear(
            torch.cat([factors.loadings[numeric], logits[0][:, : factors.loadings.shape[1]]]),
            torch.cat([factors.mean[numeric], logits[1]]),
            0.5 * factors.noise[numeric].log(),
        )
        self._spread = (factors.noise + factors.loadings.square().sum(1))[numeric].sqrt()
        # Noise can never be less than what a column's ties hide, and never reaches zero.
        unit = self._spread if settings.scale == "none" else torch.ones_like(self._spread)
        self._columns = Columns((_LEAST_STD * unit).maximum(quantisation / 2), limits, classes)
        if settings.epochs is not None and training.data.positions is not None:  # an epoch visits every row
            self.shards = Shards(training.data, training.transform, self.settings)

    def members(self, count: int) -> Iterator[InitialMember]:
        settings, x = self.settings, self.training.x
        randoms = [generator(settings.seed, "start", member) for member in range(count)]
        parts: list[tuple[Tensor, Tensor, Zeros]] = [
            (self.held_out.x, x, partial(large_zeros, device=x.device))
        ]
        parts += [(shard, shard, self.shards.zeros) for shard in self.shards.x] if self.shards else []
        shards: list[list[Shard]] = [[] for _ in randoms]
        for held, whole, zeros in parts:
            for member, latents in enumerate(self._latents(held, zeros, randoms)):
                shards[member].append(Shard(whole if member else held, latents))
        for random, own in zip(randoms, shards, strict=True):
            if self._module is None:
                decoder: Decoder = new_mlp(settings, self._columns, self._linear, random)
            else:
                decoder = adopt_module(self._module, settings, self._columns, (0.5 * self._spread).log())
            encoder = None
            if settings.inference == "encoder":
                encoder = empty_encoder(settings, decoder)
                initialise_encoder(encoder, self.held_out.x, own[0].latents, random)
            yield InitialMember(decoder, own, encoder)

    def whole_bank(self, member: int, own: Bank, earlier: list[Bank]) -> Bank:
        ranks, random = self.training.ranks, generator(self.settings.seed, "mixed bank")
        return own if ranks.count == 1 else merge_banks(ranks.gather(own.to(CPU)), random).to(own.z.device)

    def _latents(self, x: Tensor, zeros: Zeros, randoms: list[np.random.Generator]) -> list[Latents]:
        """For each member: the rows' posteriors under the linear model or, with no prior, nearly zero."""
        size, fixed, device = self.settings.latent_dim, self.settings.posterior_std, self.training.x.device
        made = [Latents._over(zeros((len(x), 3, 2, size)), zeros((len(x),), dtype=np.int32)) for _ in randoms]

        def fill(rows: slice) -> None:
            mean, log_std = self._factors.posterior(self._view(x[rows].to(device)))
            for latents in made:
                latents.mean[rows] = mean
                latents.log_std[rows] = log_std if fixed is None else math.log(fixed)

        step = max(256, _CHUNK_CELLS // self._view.features)
        chunks = [slice(start, start + step) for start in range(0, len(x), step)]
        if self.settings.uses.linear_start:
            in_parallel(fill, chunks)
            return made
        for latents, random in zip(made, randoms, strict=True):
            latents.log_std[:] = math.log(fixed or 1)
            for mean in latents.mean.split(step):
                mean.copy_(torch.from_numpy(random.uniform(-0.01, 0.01, mean.shape)))
        return made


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
        else [min(max(columns, 2), LATENT_SIZES[0]), *(s for s in LATENT_SIZES[1:] if 2 * s <= columns)]
    )
    full = fit_factors(sample, sizes[-1], unseen, random, held_out.ranks)
    if len(sizes) == 1 or not held_out.count:
        return full.first(sizes[0])
    partial, whole = view(held_out.x[held_out.rows]), view(held_out.whole)
    hidden = partial.isnan() & ~whole.isnan()
    candidates, errors = [full.first(size) for size in sizes], []
    for factors in candidates:
        predicted = torch.addmm(factors.mean, factors.posterior(partial)[0], factors.loadings.T)
        errors.append(held_out.mean((predicted - whole)[hidden].square()))
    size = next(
        (size for size, error in zip(sizes, errors, strict=True) if error <= 1.03 * min(errors)), sizes[-1]
    )
    # Fewer factors can afford more steps of EM.
    return full if size == sizes[-1] else fit_factors(sample, size, unseen, random, held_out.ranks)
