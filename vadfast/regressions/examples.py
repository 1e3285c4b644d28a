"""What the keys, trees and donors learn from: cells, each with the normal's prediction from its row.

The gaps around an example must say nothing of its value. Real gaps often do: if people with a high b
drop out, then "c is missing" means "b is high", which is false where b itself is the gap.

So each column's gaps are first traced to their *causes*, the columns whose values predict them. Where an
example shows all of a column's causes, the real gap adds nothing, and stays. Elsewhere the cell is completed
by a draw, and takes the gap or not of another row, as in stochastic EM (Celeux and Diebolt, 1985).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from .block import Block
from .cells import Cells, totals
from .features import Features
from .linear.normal import Normal
from .selection import forward_selection

FOLDS = 8
EXAMPLE_ROWS, _EXAMPLE_CELLS, _EXAMPLE_WORK, _LEAST_EXAMPLE_ROWS = 16_384, 1 << 19, 1e9, 128
_STOPPING_ROWS = 0.25  # the share that tells the trees when to stop
_CLEARLY = 3.0  # standard errors
_MOST_CAUSES, _MARGIN = 8, 2.0
_LEAST_BESIDE = 0.05  # of a column's gaps, in which a cause must be observed
_MOST_SCORE = 3.0  # stds
_EXACT = 0.1  # of the normal's variance
_MOST_LOSSES = 64  # since the work on a row grows with the cube of its gaps
_SPARSE_ROWS = 0.15  # these lose further cells, since new rows may have more gaps than training's


class Examples(NamedTuple):
    cells: Cells
    value: Tensor  # [cells] standardised
    observed: Tensor  # [cells] in the user's units, and NaN where the value is a draw
    fold: Tensor  # int64 [cells]
    shown: Tensor  # [folds, rows, columns] the rows as each fold's examples see them, in the user's units
    features: int

    def take(self, places: Tensor) -> "Examples":
        return Examples(
            self.cells.take(places), self.value[places], self.observed[places], self.fold[places], *self[4:]
        )

    @property
    def residual(self) -> Tensor:
        """[cells] what the normal leaves, in units of its std."""
        return (self.value - self.cells.mean) / self.cells.std

    def mean(self, values: Tensor, ranks: Ranks) -> Tensor:
        """[features] of `values` [cells], and NaN for a feature that has no examples."""
        pairs = torch.stack([values, torch.ones_like(values)], dim=1)
        total, count = ranks.sum(totals(pairs, self.cells.feature, self.features)).T
        return total / count


@dataclass(frozen=True, eq=False)
class ExampleMaker:
    ops: Ops
    block: Block
    causes: Tensor
    is_rare: Tensor  # bool [features]
    random: np.random.Generator
    complete: Callable[[Tensor], Tensor] | None = None  # draws the gaps of rows

    def every(self, values: Tensor) -> Examples:
        drawn = self.complete(values) if self.complete else None
        examples = make_examples(self.ops, self.block, values, drawn, self.causes, self.random)
        return jittered(examples, self.block.normal, self.random)

    def are_useful(self, examples: Examples) -> Tensor:
        block, feature = self.block, examples.cells.feature
        is_useful = (block.is_drawn | ~block.features.is_bent)[feature]
        is_useful &= examples.cells.std > block.weights.exact_std[feature]
        # What is learned from a feature's one or two unusual cells would give their rows away.
        is_unusual = block.features.is_class[feature] | (examples.value.abs() > 1)
        return is_useful & ~(self.is_rare[feature] & is_unusual)

    def order(self, examples: Examples, is_held: Tensor) -> tuple[Tensor, Tensor]:
        """The useful examples as `boost` wants them, and which of those tell the trees when to stop."""
        cells, rows = examples.cells, examples.shown.shape[1]
        stops = is_held | torch.from_numpy(self.random.random(rows) < _STOPPING_ROWS).to(is_held)[cells.row]
        order = (2 * cells.feature + stops).argsort(stable=True)
        order = order[self.are_useful(examples)[order]]
        return order, stops[order]


def example_rows(normal: Normal) -> int:
    size = len(normal.mean)
    gaps = size * (1 + 1 / FOLDS) - float(normal.counts.sum() / normal.rows)  # in an example's row
    return max(min(EXAMPLE_ROWS, _EXAMPLE_CELLS // size, int(_EXAMPLE_WORK / gaps**3)), _LEAST_EXAMPLE_ROWS)


def find_causes(x: Tensor, features: Features, ranks: Ranks) -> Tensor:
    """bool [columns, columns], true where the gaps of the first depend on the second, even through others."""
    seen = ~x.isnan()
    scores = x.clamp(-_MOST_SCORE, _MOST_SCORE)
    scores = torch.cat([scores, scores.abs()], dim=1)  # the second half finds gaps at both ends
    centre = ranks.sum(scores.nansum(0)) / ranks.sum(seen.sum(0)).clamp(min=1).repeat(2)
    gaps, rows = (~seen[:, features.firsts]).double(), ranks.total(len(x))
    gaps -= ranks.sum(gaps.sum(0)) / rows
    scores = (scores - centre).nan_to_num_()
    covariance = ranks.sum((scores.float().T @ scores.float()).double()) / rows
    cross, variance = ranks.sum(gaps.T @ scores) / rows, ranks.sum(gaps.square().sum(0)) / rows
    # A cause is seen beside the gaps that it explains, so no column is its own.
    beside = ranks.sum((~seen[:, features.firsts]).double().T @ seen.double())  # [columns, features]
    may_cause = (beside > _LEAST_BESIDE * beside.amax(1, keepdim=True)).repeat(1, 2)
    margin = _MARGIN + 2 * math.log(len(variance))  # so that few tables get even one cause by chance
    slopes = forward_selection(covariance, cross, variance, rows * may_cause, _MOST_CAUSES, margin)
    causes = ranks.of_lead(slopes.abs() @ features.membership.repeat(2, 1)) > 0
    for _ in range(len(causes).bit_length() * bool(causes.any())):
        causes |= causes.float() @ causes.float() > 0
    return causes


def make_examples(
    ops: Ops, block: Block, values: Tensor, drawn: Tensor | None, causes: Tensor, random: np.random.Generator
) -> Examples:
    """Each cell is hidden once, with a few others. A prediction made with it in view would give it away.

    `drawn` has the rows `values` with a draw in each gap. Without it, a cell that lacks a cause is left out.
    """
    features, x = block.features, block.features.encode(values)
    gaps = x[:, features.firsts].isnan()  # [rows, columns]
    whole, columns = values if drawn is None else drawn, features.column[features.firsts]
    completed = features.encode(whole)
    folds, lost = _folds(gaps, causes, random), torch.from_numpy(_further_losses(gaps.shape, random)).to(gaps)
    log_seen, log_kept = _log_chances(gaps)
    row_chance, cell_chance = (
        torch.from_numpy(random.random(shape, np.float32)).to(x.device).log()
        for shape in ((len(x), 1), gaps.shape)
    )

    def of_fold(number: int) -> Examples:
        is_target = folds == number
        hidden = is_target | lost | (row_chance > is_target.float() @ log_kept)
        absent = (hidden | gaps).float()
        lacks_cause = absent @ causes.T.float() > 0
        made_up = (cell_chance > absent @ (log_seen * causes.T)) | (drawn is None)
        hidden |= made_up.where(lacks_cause, gaps)
        is_example = (is_target & torch.where(lacks_cause, drawn is not None, ~gaps))[:, features.owner]
        shown = whole.clone()
        shown[:, columns] = whole[:, columns].masked_fill(hidden, math.nan)
        cells = block.cells(ops, shown, is_example & ~completed.isnan())
        fold = torch.full_like(cells.row, number)
        observed = values[cells.row, features.column[cells.feature]]
        return Examples(cells, completed[cells.row, cells.feature], observed, fold, shown, len(features))

    each = in_parallel(of_fold, range(int(folds.max()) + 1))
    cells, *parts, shown, _ = zip(*each, strict=True)
    joined = Cells._make(map(torch.cat, zip(*cells, strict=True)))
    value, observed, fold = map(torch.cat, parts)
    return Examples(joined, value, observed, fold, torch.stack(shown), len(features))


def jittered(examples: Examples, normal: Normal, random: np.random.Generator) -> Examples:
    """Inputs get the normal's own error, or a tree could split on detail that the next fit of it changes."""
    cells = examples.cells
    noise = torch.from_numpy(random.standard_normal((len(cells.means), 2), np.float32)).to(cells.means)
    error = normal.slope_variance.clamp(max=1).sqrt().float()[cells.feature, None] * cells.stds
    means, stds = cells.means.addcmul(error, noise[:, :1]), cells.stds.addcmul(error, noise[:, 1:] / 2)
    return examples._replace(cells=cells._replace(means=means, stds=stds))


def find_exact_stds(examples: Examples, normal: Normal, ranks: Ranks) -> Tensor:
    """[features] the std below which a row determines the cell, as a total's parts do, or 0 if none does.

    Such a cell's std is only that of the ridge, so its residual is nothing like the others'.
    """
    halfway = (normal.covariance.diagonal() / normal.precision.diagonal()) ** 0.25  # of its stds, in logs
    cells = examples.cells
    excess = ((examples.value - cells.mean) / cells.std).square() - _EXACT
    is_exact = examples.mean(excess * (cells.std < halfway[cells.feature]), ranks) < 0
    return halfway * (is_exact & normal.are_determined)


def _log_chances(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Two of [columns, columns], for a row that lacks the first column.

    One is the chance that the second is observed. The other is the chance that it stays so when the first is
    hidden, since columns that go missing together must be learned so. The excess chance of a gap is squared
    there, because a draw sees the gaps that were drawn before it.
    """
    seen, rows = (~gaps).float(), gaps.sum(0)[:, None] + 1
    usual = seen.mean(0)
    chance = (gaps.float().T @ seen + usual) / rows
    is_less = usual - chance > _CLEARLY * (usual * (1 - usual) / rows).sqrt()
    stays = (1 - (1 - chance / usual) ** 2).where(is_less, 1)
    return chance.clamp(min=1e-9).log(), stays.clamp(min=1e-9).log()


def _folds(gaps: Tensor, causes: Tensor, random: np.random.Generator) -> Tensor:
    """[rows, columns]. Causes that are never missing have folds apart, so the others' gaps can stay real."""
    is_apart = (causes.any(0) & ~gaps.any(0)).cpu().numpy()
    folds = np.empty(gaps.shape, np.int64)
    for own, first, count in ((~is_apart, 0, FOLDS), (is_apart, min(FOLDS, (~is_apart).sum()), FOLDS // 2)):
        in_turn = np.broadcast_to(first + np.arange(own.sum()) % count, (len(gaps), own.sum()))
        folds[:, own] = random.permuted(in_turn, axis=1)
    return torch.from_numpy(folds).to(gaps.device)


def _further_losses(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    share = random.random((shape[0], 1)) * (random.random((shape[0], 1)) < _SPARSE_ROWS)
    return random.random(shape) < share * min(1, _MOST_LOSSES / shape[1])
