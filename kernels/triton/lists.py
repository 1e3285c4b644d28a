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


@triton.jit
def own_share(count: tl.tensor, LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a program's part of a list starts and stops, if each takes an equal one in whole tiles."""
    share = tl.cdiv(tl.load(count), tl.num_programs(0) * LANES) * LANES
    start = tl.program_id(0) * share
    return start, tl.minimum(start + share, tl.load(count))


@triton.jit
def refill(
    places: tl.tensor, row: tl.tensor, is_free: tl.tensor, following: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Gives the free lanes the list's rows from `following` on.

    Returns [LANES, 1] each lane's row and whether it is new, and then the slot that now follows.
    """
    LANES: tl.constexpr = row.shape[0]
    lane, free = tl.arange(0, LANES), is_free.to(tl.int32)
    # The free lanes before each one. Triton 3.6 fails to compile this as a running sum.
    earlier = tl.where(lane[None, :] < lane[:, None], tl.reshape(free, (1, LANES)), 0)
    slot = following + tl.sum(earlier, 1, keep_dims=True)
    is_new = is_free & (slot < stop)
    row = tl.where(is_new, tl.load(places + slot, is_new, 0).to(tl.int64), row)
    return row, is_new, following + tl.sum(free)
