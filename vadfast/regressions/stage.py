"""All of a model's regressions, and their answers for rows in the user's units."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.memory import memory_of
from ..data.schema import Schema
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, uniform
from ..kernels.thread_count import native_threads
from ..kernels.threads import even_parts, in_parallel
from .block import Block
from .extrapolation import endless
from .linear.coefficients import CoefficientDraws
from .sweep import Restriction, Sweep, truncated

_SWEEP_CELLS = {"cpu": 1 << 23, "cuda": 1 << 26}  # at once
_AMPLE_ROWS, _MOST_SWEEP_CELLS = 1024, 1 << 26  # the second is shared by the threads
_CARD_BYTES_PER_CELL = 2500  # that is blended at once; a gap takes about 400
AMPLE_TRUST = 0.999  # a row whose gaps all have so much is not worth a second prediction


class Unfamiliar(NamedTuple):
    """Rows that have cells beyond the training range, which some of their gaps should not wholly follow."""

    rows: Tensor  # int64 [rows] their places
    values: Tensor  # [rows, columns] with gaps in place of those cells
    trust: Tensor  # [rows, columns] in a prediction that is made with those cells


@dataclass(frozen=True, eq=False)
class Regressions:
    blocks: list[Block]  # the paper's recipe has none
    schema: Schema
    ops: Ops
    device: torch.device

    @cached_property
    def latent_means(self) -> Tensor:
        """bool [columns] whose means need the latent model."""
        return self._by_column([block.weights.latent > 0 for block in self.blocks])

    @cached_property
    def latent_draws(self) -> Tensor:
        """bool [columns] whose draws do."""
        return self._by_column([block.weights.latent_draws > 0 for block in self.blocks])

    @cached_property
    def starts(self) -> Tensor:
        """[columns] where each begins in an expectation (see model/likelihoods.py)."""
        sizes = [0, *[1] * len(self.schema.numeric), *self.schema.classes]
        return torch.tensor(sizes, device=self.device).cumsum(0)[:-1]

    @cached_property
    def ends(self) -> Tensor:
        """[2, columns] of the training range."""
        ends = endless(len(self.schema.modelled), self.device)
        for block in self.blocks:
            firsts = block.features.firsts
            ends[:, block.features.column[firsts]] = block.extrapolation.ends[:, firsts]
        return ends

    def unfamiliar(self, values: Tensor) -> Unfamiliar | None:
        is_outside = (values < self.ends[0]) | (values > self.ends[1])
        if not is_outside.any():
            return None
        if not len(rows := (is_outside.any(1) & values.isnan().any(1)).nonzero()[:, 0]):
            return None
        values = values[rows]
        trust = torch.ones_like(values)
        for block in self.blocks:
            firsts = block.features.firsts
            is_own = block.is_own[firsts]
            trust[:, block.features.column[firsts][is_own]] = block.trust(self.ops, values)[:, is_own]
        kept = ((trust < AMPLE_TRUST) & values.isnan()).any(1)
        hidden = values.masked_fill(is_outside[rows], math.nan)
        return Unfamiliar(rows[kept], hidden[kept], trust[kept]) if kept.any() else None

    def blend(self, values: Tensor, expectation: Tensor) -> None:
        """Turns the latent model's `expectation` of the rows into the whole model's, in their gaps."""

        def blend_part(rows: slice) -> None:
            for block in self.blocks:
                blend_block(self.ops, block, values[rows], expectation[rows], self.starts)

        widest = max((len(block.features) for block in self.blocks), default=1)
        most = memory_of(self.device) // _CARD_BYTES_PER_CELL if values.is_cuda else None
        in_parallel(blend_part, even_parts(len(values), widest, self.device, most))

    def sweep(
        self,
        values: Tensor,
        cells: Tensor,
        draws: range,
        seed: int,
        noise_seed: int,
        first_row: int,
        restrict: Restriction | None = None,
    ) -> None:
        """Completes `cells` [draws, rows, columns], whose gaps hold any draws of the latent model."""
        rows, columns = values.shape
        streams = [Stream(derive_key(noise_seed, "sweep", draw), first_row) for draw in draws]
        chances = torch.stack(
            [uniform(self.ops, stream, rows, 1 + columns, self.device) for stream in streams]
        )
        is_done = self._by_column([~block.is_own for block in self.blocks])
        for index, block in enumerate(self.blocks):
            randoms = [generator(seed, f"coefficients {index}", draw) for draw in draws]
            draw_block(
                self.ops, block, values, cells, chances, is_done[block.features.column], randoms, restrict
            )
            is_done[block.features.column[block.is_own]] = True

    def truncated_means(self, values: Tensor, column: int, ends: Tensor, shares: Tensor) -> Tensor:
        """[rows] of a number between its `ends` [2, rows], over the quantiles `shares` [quantiles, rows].

        They are NaN if no regression draws it.
        """
        means = torch.full_like(ends[0], math.nan)
        for block in self.blocks:
            is_wanted = (block.features.column == column) & block.is_drawn & block.is_own
            if len(values) and is_wanted.any():
                cells, feature = block.cells(self.ops, values, is_wanted), int(is_wanted.nonzero()[0])
                mean, std, _ = block.predict(self.ops, cells, drawing=True)
                std, given = std * block.donors.spread[feature], (*ends[:, cells.row], shares[:, cells.row])
                means[cells.row] = truncated(block.features, feature, mean, std, *given).mean(0)
        return means

    def _by_column(self, flags: list[Tensor]) -> Tensor:
        """True for the columns that are in no block."""
        result = torch.ones(len(self.schema.modelled), dtype=torch.bool, device=self.device)
        for block, own in zip(self.blocks, flags, strict=True):
            result[block.features.column[block.is_own]] = own[block.is_own]
        return result


def blend_block(ops: Ops, block: Block, values: Tensor, expectation: Tensor, starts: Tensor) -> None:
    features, cells = block.features, block.cells(ops, values, ~block.features.is_bent)
    first, feature = starts[features.column], cells.feature
    latent = features.of_expectation(expectation, starts, cells.row, feature)
    means = features.decode(block.means(ops, cells, latent), feature)
    expectation[cells.row, (first + features.level.clamp(min=0))[feature]] = means
    if not features.has_classes:
        return
    # A category's commonest class has what the others leave.
    is_class = features.level[feature] >= 0
    bases = cells.row[is_class], (first + features.base)[feature[is_class]]
    expectation[bases] = 1
    expectation.index_put_(bases, -means[is_class], accumulate=True)


def draw_block(
    ops: Ops,
    block: Block,
    values: Tensor,
    cells: Tensor,
    chances: Tensor,
    is_done: Tensor,
    randoms: list[np.random.Generator],
    restrict: Restriction | None = None,
) -> None:
    """Each draw has parameters of its own, from its generator."""
    coefficients = CoefficientDraws(block.normal, block.observed, randoms)
    seeds = torch.tensor([int(each.integers(2**62)) for each in randoms], device=values.device)

    incomplete = values.isnan().any(1).nonzero()[:, 0]
    counts = block.features.encode(values[incomplete]).isnan().sum(1)
    incomplete = incomplete[counts > 0]

    def run(part: slice) -> None:
        rows = incomplete[part]
        sweep, own = Sweep(ops, block, values[rows], is_done, coefficients, seeds), cells[:, rows]
        sweep.run(own, chances[:, rows], restrict, rows)
        cells[:, rows] = own

    if not len(incomplete):
        return
    gaps = int(counts.sum()) // len(incomplete)
    cells_each = len(block.features) * (len(randoms) + gaps)
    # A column costs a millisecond however few its rows are, so a wide table's parts may take more memory.
    ample = min(_AMPLE_ROWS, _MOST_SWEEP_CELLS // native_threads() // cells_each)
    most = max(_SWEEP_CELLS[values.device.type] // cells_each, ample)
    in_parallel(run, _parts(len(incomplete), most))


def _parts(rows: int, most: int) -> list[slice]:
    """Of even size, and two at least unless the rows are few, so that threads can share them."""
    count = max(-(-rows // max(most, 1)), 2 if rows >= 512 else 1)
    return [slice(rows * part // count, rows * (part + 1) // count) for part in range(count)]
