"""What the regressions know of each cell that they predict: the normal's view of it and of its row."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.torch_ops.trees import INPUT_STEP

INPUTS = INPUT_STEP
_GAP_OFFSET = 32.0  # stds


class Cells(NamedTuple):
    """A flat list, in order of feature."""

    feature: Tensor  # int64 [cells]
    row: Tensor  # int64 [cells]
    mean: Tensor  # [cells] the normal's, given the row's other cells
    std: Tensor  # [cells]
    means: Tensor  # float32 [cells, INPUTS] the same of its own feature, and then of the most related ones
    stds: Tensor  # likewise, and so 0 where the input is observed
    levels: Tensor  # int64 [cells, keys] as `Keys.levels_of` gives them

    @property
    def is_spare(self) -> Tensor:
        """bool [cells, INPUTS] the cell's own mean, and its copies, which fill a narrow table's places."""
        return self.means == self.means[:, :1]

    @property
    def inputs(self) -> Tensor:
        """Of the donors' trees, at half precision. Spare places have stds, the cell's own last."""
        stds = self.stds.flip(1)
        inputs = stds.where(self.is_spare, self.means)
        inputs[:, 0], inputs[:, -1] = self.means[:, 0], stds[:, -1]
        return inputs.clamp_(-6e4, 6e4).half().float()

    @property
    def flagged_inputs(self) -> Tensor:
        """Of the boosted trees: the same, and then the means with those of gaps moved above all the rest.

        A gap's mean lies among the observed values, from which a tree could hardly split it.
        """
        moved = self.means.clamp(-_GAP_OFFSET / 2, _GAP_OFFSET / 2).add_(self.stds > 0, alpha=_GAP_OFFSET)
        return torch.cat([self.inputs, moved.half().float()], dim=1)

    def take(self, places: Tensor) -> "Cells":
        return Cells._make(part[places] for part in self)


def gather_cells(wanted: Tensor, mean: Tensor, std: Tensor, inputs: Tensor, levels: Tensor) -> Cells:
    """`wanted`, `mean` and `std` are [rows, features]. `inputs` is as `choose_inputs` gives it."""
    feature, row = wanted.T.nonzero().T.contiguous()
    places = inputs[feature].add_(row[:, None] * mean.shape[1])
    own = mean[row, feature], std[row, feature].clamp(min=1e-12)
    return Cells(feature, row, *own, mean.float().take(places), std.float().take(places), levels[row])


def totals(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """[groups, ...] sums of `values` [cells, ...]."""
    return add_rows(values.new_zeros(groups, *values.shape[1:]), group, values)


def add_rows(target: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """In place. On a GPU, `index_add_` would add in no fixed order."""
    if values.is_cuda:
        return target.index_put_((rows,), values, accumulate=True)
    return target.index_add_(0, rows, values)
