"""Lists of rows whose lengths stay on the device, so that the host need not wait to learn them.

One kernel appends to a list, and a later one is launched as if the list were full. Its programs beyond the
end leave at once. A list's order varies from run to run, so no row's result may depend on its place there.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class RowList(NamedTuple):
    places: Tensor  # int32 [rows], of which the first `length` are set
    length: Tensor  # int32 [1]

    def take(self, index: int) -> "RowList":
        """One of several lists that are stacked."""
        return RowList(self.places[index], self.length[index : index + 1])


@triton.jit
def append(places: tl.tensor, count: tl.tensor, row: tl.tensor, wanted: tl.tensor) -> None:
    """`row` and `wanted` are [ROWS]."""
    ones = wanted.to(tl.int32)
    added = tl.sum(ones)
    if added > 0:
        first = tl.atomic_add(count, added, sem="relaxed")
        tl.store(places + first + tl.cumsum(ones, 0) - 1, row.to(tl.int32), wanted)


@triton.jit
def listed(
    places: tl.tensor, count: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[ROWS] the int64 rows in one tile of a list, and which of them exist."""
    slot = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    active = slot < tl.load(count)
    return tl.load(places + slot, active, 0).to(tl.int64), active
