"""Boosted trees on what the linear prediction leaves (Friedman, 2001). They add curves and interactions.

Each feature has trees of its own, and all grow side by side. A feature's trees stop when they no longer help
on its validation cells, so one that gains nothing has none.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.torch_ops.trees import Splits, no_splits
from .cells import Cells, totals

DEPTH = 6
_RATE, _MOST_TREES, _PATIENCE = 0.22, 200, 5  # a rate of 0.15 takes 50% more trees, and fills no better
_LEAST_CELLS, _PRIOR_CELLS = 4, 10.0  # in a leaf, and the made-up cells of 0 that shrink it
_WINDOW_CELLS, _MOST_WINDOWS = 4096, 8  # they halve the time of growing on a long table, with no more error
_LEAST_GAIN = 0.001  # of the squared error, for each tree; it drops a third of them from a file


@dataclass(frozen=True, eq=False)
class Forest:
    splits: Splits
    leaves: Tensor  # float32 [trees, leaves]
    starts: Tensor  # int64 [features + 1] where each feature's trees begin

    def __call__(self, ops: Ops, cells: Cells, wanted: Tensor) -> Tensor:
        first, stop = self.starts[cells.feature], self.starts[cells.feature + 1]
        return ops.run_trees(
            self.splits, self.leaves, cells.tree_inputs(ops), first, stop.where(wanted, first)
        )

    def joined(self, other: "Forest") -> "Forest":
        """With the trees of both."""
        owners = torch.cat([torch.repeat_interleave(each.starts.diff()) for each in (self, other)])
        pairs = zip((*self.splits, self.leaves), (*other.splits, other.leaves), strict=True)
        *splits, leaves = (torch.cat(pair)[owners.argsort(stable=True)] for pair in pairs)
        return Forest(Splits(*splits), leaves, self.starts + other.starts)


def no_forest(features: int, device: torch.device) -> Forest:
    leaves = torch.zeros(0, 2**DEPTH, dtype=torch.float32, device=device)
    starts = torch.zeros(features + 1, dtype=torch.int64, device=device)
    return Forest(no_splits(0, 2**DEPTH - 1, device), leaves, starts)


def grow(
    ops: Ops,
    inputs: Tensor,
    targets: Tensor,
    ranges: Tensor,
    depth: int,
    least_cells: int,
    random: np.random.Generator,
    ranks: Ranks,
    turn: int,
    refines: bool,
) -> Splits:
    """A tree for each of the `ranges` of cells. Rows never leave their rank, so the ranks take turns."""
    chances = torch.from_numpy(random.random((len(ranges), 2**depth - 1, 2), np.float32)).to(inputs.device)
    grower = ranks.in_turn(turn)
    own = ranges if grower == ranks.index else torch.zeros_like(ranges)
    splits = ops.grow_trees(inputs, targets, own, chances, least_cells, refines)
    # Inputs have half precision, so a threshold that is rounded down to that sends every cell the same way.
    near = splits.thresholds.half()
    near = near.where(near <= splits.thresholds, near.nextafter(near.new_tensor(-torch.inf)))
    return Splits(ranks.of_rank(grower, splits.inputs), ranks.of_rank(grower, near.float()))


def find_leaves(ops: Ops, splits: Splits, inputs: Tensor, tree: Tensor) -> Tensor:
    """int64 [cells] the leaf of each cell in its `tree`, numbered through all the trees."""
    size = splits.inputs.shape[1] + 1
    numbers = torch.arange(size, dtype=torch.float32, device=tree.device).repeat(len(splits.inputs), 1)
    return ops.run_trees(splits, numbers, inputs, tree, tree + 1).long() + size * tree


def _windows(sizes: Tensor, turn: int) -> Tensor:
    """[features, 2] the part of each one's training cells that chooses the splits of this `turn`.

    The parts take turns, as in stochastic gradient boosting (Friedman, 2002). All the cells set the leaves.
    """
    parts = (sizes // _WINDOW_CELLS).clamp(1, _MOST_WINDOWS)
    part = turn % parts
    return torch.stack([part * sizes // parts, (part + 1) * sizes // parts], dim=1)


def boost(
    ops: Ops,
    feature: Tensor,
    inputs: Tensor,
    residual: Tensor,
    validates: Tensor,
    features: int,
    random: np.random.Generator,
    ranks: Ranks,
) -> tuple[Forest, Forest]:
    """A feature's cells that `validates` marks must come last. They take no part in the first forest.

    The second has the same splits, with leaves that all the cells have set.
    """
    device = residual.device
    sizes = torch.stack(
        [feature[~validates].bincount(minlength=features), feature.bincount(minlength=features)]
    )
    left, side = residual.float().repeat(2, 1), validates.long()  # [forests, cells]
    growing = ranks.sum(sizes[0]) >= 2 * _LEAST_CELLS
    loss = left.new_zeros(features)  # on the validation cells, less their `squares` at first
    squares = ranks.sum(totals(left[0].square() * validates, feature, features))
    least = torch.stack([loss, squares.clamp(min=1e-30).log()])  # of that, and with a price on each tree
    counts = torch.zeros(2, features, dtype=torch.int64, device=device)
    grown = []
    for turn in range(_MOST_TREES):
        if not growing.any():
            break
        first = sizes[1].cumsum(0) - sizes[1]
        ranges = first[:, None] + _windows(sizes[0] * growing, turn)
        splits = grow(
            ops, inputs, left[0, :, None], ranges, DEPTH, _LEAST_CELLS, random, ranks, turn, refines=True
        )
        leaf = find_leaves(ops, splits, inputs, feature)
        places, size = side.add(leaf, alpha=2), 2 * features << DEPTH
        sums = torch.stack([places.bincount(minlength=size), *(totals(each, places, size) for each in left)])
        count, own, whole = ranks.sum(sums).view(3, -1, 2)  # each [leaves, training and validation]
        leaves = torch.stack(
            [own[:, 0] / (count[:, 0] + _PRIOR_CELLS), whole.sum(1) / (count.sum(1) + _PRIOR_CELLS)]
        )
        leaves = (_RATE * leaves).half().float()  # so a file holds one in two bytes
        for residuals, values in zip(left, leaves, strict=True):
            residuals -= values.index_select(0, leaf)
        grown.append((*splits, *leaves.view(2, features, -1)))
        loss = loss + (leaves[0] * (leaves[0] * count[:, 1] - 2 * own[:, 1])).view(features, -1).sum(1)
        # The search goes on through small gains, since a sharp step is found only now and then.
        scores = torch.stack([loss, (squares + loss).clamp(min=1e-30).log() + _LEAST_GAIN * (turn + 1)])
        is_best = growing & (scores < least)
        least, counts = scores.where(is_best, least), counts.masked_fill(is_best, turn + 1)
        growing &= turn + 1 - counts[0] < _PATIENCE
        if 4 * int(sizes[1][~growing].sum()) > len(feature):  # drop the cells that are done with
            kept, sizes = growing[feature].nonzero()[:, 0], sizes * growing
            feature, inputs, left, side = feature[kept], inputs[kept], left[:, kept], side[kept]
    if not grown:
        return no_forest(features, device), no_forest(features, device)
    is_kept = torch.arange(len(grown), device=device) < counts[1, :, None]  # [features, turns]
    *parts, without, whole = (torch.stack(part, dim=1)[is_kept] for part in zip(*grown, strict=True))
    starts = torch.nn.functional.pad(counts[1].cumsum(0), (1, 0))
    return Forest(Splits(*parts), without, starts), Forest(Splits(*parts), whole, starts)
