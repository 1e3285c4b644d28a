"""What the regressions know of each cell that they predict: the normal's view of it and of its row."""

from typing import NamedTuple

from torch import Tensor

from ..kernels.ops import Ops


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

    def tree_inputs(self, ops: Ops, flagged: bool = True) -> Tensor:
        """The boosted trees' are `flagged`, and those of the donors' trees are not."""
        return ops.tree_inputs(self.means, self.stds, flagged)

    def take(self, places: Tensor) -> "Cells":
        return Cells._make(part[places] for part in self)


def gather_cells(
    ops: Ops, wanted: Tensor, mean: Tensor, std: Tensor, inputs: Tensor, levels: Tensor
) -> Cells:
    """`wanted`, `mean` and `std` are [rows, features]. `inputs` is as `choose_inputs` gives it."""
    feature, row = wanted.T.nonzero().T.contiguous()
    own = mean[row, feature], std[row, feature].clamp(min=1e-12)
    means, stds = (ops.gather_inputs(each, inputs, row, feature) for each in (mean, std))
    return Cells(feature, row, *own, means, stds, levels[row])


def totals(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """[groups, ...] sums of `values` [cells, ...]."""
    return add_rows(values.new_zeros(groups, *values.shape[1:]), group, values)


def add_rows(target: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """In place. On a GPU, `index_add_` would add in no fixed order."""
    if values.is_cuda:
        return target.index_put_((rows,), values, accumulate=True)
    return target.index_add_(0, rows, values)
