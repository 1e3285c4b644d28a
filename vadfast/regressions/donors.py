"""The noise of a draw: the residual of a training cell that is like the gap.

Cells are alike if they share a leaf of a deep tree, as in CART imputation (Burgette and Reiter, 2010). The
tree is not pruned, so its leaves also hold what the mean has missed: a weak interaction, a second mode, or a
spread that changes. Each feature has a few such trees, and a draw takes one at random.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.torch_ops.trees import Splits, no_splits
from .cells import Cells, totals
from .trees import find_leaves, grow

TREES, MOST_DEPTH = 4, 8
_LEAST_CELLS = 20  # in a leaf
_LEAST_EXAMPLES = 20  # a feature with fewer gets normal residuals
STEPS = 24.0  # a residual is kept as round(24 asinh(it)): one byte, and too coarse to give a cell away
_LEAST_REACH = 4.0


@dataclass(frozen=True, eq=False)
class Donors:
    firsts: Tensor  # int64 [features] the first of each one's trees; those with no donors share theirs
    splits: Splits  # [trees, nodes]
    counts: Tensor  # int16 [trees, nodes + 1] the donors in each leaf, which has normal residuals if none
    residuals: Tensor  # int8 [donors] leaf after leaf, each in rising order, with a mean square of 1
    spread: Tensor  # [features] what they are multiplied by, in units of the normal's std

    @cached_property
    def _starts(self) -> Tensor:
        return self.counts.flatten().cumsum(0) - self.counts.flatten()

    @cached_property
    def reach(self) -> Tensor:
        """[features] the size of each one's largest residual, or of one that is far out in a normal."""
        by_feature = self.residuals.cpu().split(
            self.counts.view(-1, TREES * self.counts.shape[1]).sum(1).tolist()
        )
        most = self.spread.new_tensor([int(each.abs().max()) if len(each) else 0 for each in by_feature])
        return (most[self.firsts // TREES] / STEPS).sinh().clamp(min=_LEAST_REACH)

    def draw(self, ops: Ops, cells: Cells, chance: Tensor) -> Tensor:
        """[cells] residuals. The uniform `chance` picks a tree, a donor, and a place in its step."""
        tree, chance = (chance * TREES).long(), chance * TREES % 1
        leaves = find_leaves(
            ops, self.splits, cells.tree_inputs(ops, flagged=False), self.firsts[cells.feature] + tree
        )
        count, normal = self.counts.flatten()[leaves], torch.special.ndtri(chance.clamp(1e-6, 1 - 1e-6))
        if not len(self.residuals):
            return normal
        donor = (self._starts[leaves] + (chance * count).long()).clamp_(max=len(self.residuals) - 1)
        return ((self.residuals[donor] + chance * count % 1 - 0.5) / STEPS).sinh().where(count > 0, normal)


def normal_donors(spread: Tensor) -> Donors:
    firsts, device = torch.zeros_like(spread, dtype=torch.int64), spread.device
    counts = torch.zeros(TREES, 1, dtype=torch.int16, device=device)
    return Donors(firsts, no_splits(TREES, 0, device), counts, counts.new_zeros(0, dtype=torch.int8), spread)


def collect_donors(
    ops: Ops,
    cells: Cells,
    mean: Tensor,
    residual: Tensor,
    features: int,
    random: np.random.Generator,
    ranks: Ranks,
) -> Donors:
    """`residual` [cells] is what the whole regression's `mean` leaves of each cell, in units of its std."""
    sizes = cells.feature.bincount(minlength=features)
    count = ranks.sum(sizes)
    spread = (ranks.sum(totals(residual.square(), cells.feature, features)) / count).sqrt()
    spread = spread.clamp(min=1e-6).where(count >= _LEAST_EXAMPLES, 1)
    residual = residual / spread[cells.feature]
    # An interaction is no help to the first split on the residual, but its main effects are on the mean.
    # Splitting on the cells themselves would favour noise that adds to an effect, and so inflate it.
    targets = torch.stack([mean, residual, residual.abs()], dim=1).float()
    ranges = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)], dim=1)
    depth = min((int(count.max()) // _LEAST_CELLS).bit_length() + 1, MOST_DEPTH)
    inputs = cells.tree_inputs(ops, flagged=False)
    grown = [
        grow(ops, inputs, targets, ranges, depth, _LEAST_CELLS, random, ranks, i, refines=False)
        for i in range(TREES)
    ]
    splits = Splits._make(torch.stack(part, dim=1).flatten(0, 1) for part in zip(*grown, strict=True))

    codes = (residual.asinh() * STEPS).round_().clamp_(-127, 127).long() + 128
    leaves = (find_leaves(ops, splits, inputs, TREES * cells.feature + i) for i in range(TREES))
    own = torch.cat([(256 * leaf + codes)[count[cells.feature] >= _LEAST_EXAMPLES] for leaf in leaves])
    # Sorted, the residuals of different features no longer make rows.
    pooled = np.sort(np.concatenate(ranks.gather(np.sort(own.cpu().numpy()))), kind="stable")
    donors = torch.from_numpy(pooled).to(residual.device)
    counts = (donors // 256).bincount(minlength=len(splits.inputs) << depth).view(len(splits.inputs), -1)

    # The first feature with no donors lends its empty trees to the others.
    is_empty, feature = count < _LEAST_EXAMPLES, torch.arange(features, device=count.device)
    kept, place = feature.where(~is_empty, is_empty.long().argmax()).unique(return_inverse=True)
    trees = (TREES * kept[:, None] + torch.arange(TREES, device=count.device)).flatten()
    splits, codes = Splits._make(part[trees] for part in splits), (donors % 256 - 128).to(torch.int8)
    return Donors(TREES * place, splits, counts[trees].short(), codes, spread)
