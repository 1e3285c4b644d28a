"""The second prediction of rows beyond the training range, on a card. `Ensemble` defines it."""

import torch
from torch import Tensor

from ...kernels.triton import launching
from ...kernels.triton.fill import unfamiliar as kernels
from ...kernels.triton.fill.tables import table_of
from ...regressions import extrapolation
from ...regressions.block import Block
from ...regressions.stage import AMPLE_TRUST, Regressions
from .chunk import Chunk
from .conditioning import Conditioner
from .guesses import Guesses


def usual_slots(rows: int) -> int:
    """Of new rows, about 2 * columns / training rows are unfamiliar. An idle slot is a row with no gaps."""
    return min(rows // 16 + 32, rows)


class UnfamiliarStages:
    def __init__(self, regressions: Regressions, guesses: Guesses) -> None:
        self.ends, self.guesses = regressions.ends.contiguous(), guesses
        self.blocks = [_BlockTrust(block) for block in regressions.blocks]


class Copies:
    """Gives each unfamiliar row a copy, with gaps in place of its cells beyond the training range.

    Attributes:
        chunk: The `known` rows, and then the slots for the copies. An idle slot has no gaps.
        origins: int64 [the chunk's rows] the place of each among the known rows.
        count: int32 [1] of the unfamiliar rows. If they outnumber the slots, the results are void.
    """

    def __init__(self, stages: UnfamiliarStages, known: Tensor, slots: int) -> None:
        (rows, columns), self._guesses = known.shape, stages.guesses
        values = known.new_empty(rows + 2 * slots, columns)
        values[rows:].zero_()
        self.chunk, self._sizes = Chunk(values[: rows + slots]), (rows, slots, columns)
        self.origins = known.new_zeros(rows + slots, dtype=torch.int64)
        self.count, self._trust = self.chunk.new_lists(1).length, known.new_empty(slots, columns)
        results = values, self.origins, self._trust, self.count
        Chunk(known).launch(kernels.copy_unfamiliar, known, stages.ends, *results, *self._sizes)
        pairs = Chunk(values[rows:], self.count.new_zeros(2 * slots))
        for block in stages.blocks:
            block(pairs, self._trust, self.count)

    def of(self, rows: Tensor) -> Tensor:
        """What is given for the known rows, for the chunk's."""
        return rows.index_select(0, self.origins)

    def fall_back(self, filled: Tensor, chances: Tensor | None) -> None:
        """Blends each copy's cells in `filled` into its original's. A draw has a uniform for each row."""
        guesses, slots = self._guesses, self.chunk.part(slice(self._sizes[0], None))
        # The kernel leaves an absent tensor alone, so any other of its type can stand in for it.
        uniforms = filled.new_empty(1, dtype=torch.float32) if chances is None else chances
        most_codes, numeric = guesses.codes.shape
        slots.launch(
            kernels.fall_back,
            *(filled, self.chunk.values, self.origins, self._trust, uniforms, guesses.allowed, guesses.codes),
            *(self.chunk.is_left, self.count, *self._sizes, numeric, most_codes),
            *(int(chances is not None), AMPLE_TRUST),
        )


class _BlockTrust:
    def __init__(self, block: Block) -> None:
        features, normal = block.features, block.normal
        order = torch.arange(len(features), device=normal.mean.device)
        self._condition = Conditioner(block, order, block.is_own)
        weights = block.extrapolation.pair_weights(normal, slice(None))
        firsts = order[features.firsts]
        sizes = (~features.is_bent).double() @ features.membership
        spans = table_of(kernels.Span(features.column[firsts], firsts, firsts + sizes))
        spans = spans[:, block.is_own[firsts]]
        limits = kernels.Limits(
            most_bend=extrapolation.MOST_BEND,
            contradiction=extrapolation.CONTRADICTION,
            sureness=extrapolation.SURENESS,
            exact_variance=float(extrapolation.exact_variance(normal)),
        )
        tables = (
            block.extrapolation.ends,
            torch.stack(weights).permute(2, 0, 1),
            spans,
            spans.new_tensor(limits),
        )
        self._tables = self._condition.readings, *(each.contiguous() for each in tables)
        self._sizes = len(features), spans.shape[1]

    def __call__(self, pairs: Chunk, trust: Tensor, count: Tensor) -> None:
        """`pairs` has the copies, and then their originals."""
        found, slots = self._condition(pairs, wants_factor=False), len(trust)
        launching.launch(
            kernels.find_trust,
            slots,
            kernels.TRUST_WARPS,
            *(pairs.values, found.x, found.variance, *self._tables, trust, count),
            *(slots, pairs.columns, *self._sizes),
            num_stages=1,
        )
