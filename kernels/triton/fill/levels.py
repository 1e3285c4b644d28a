"""Finds rows' levels in the group-bys, and fills the gaps that those determine. A thread takes a row.

All the group-bys lie in one float64 *pool*, so that one launch serves any number of them. A record of int64
gives each one's sizes, and where its arrays start in the pool. Hashes lie there as their bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..plan import read
from .tables import clamp

TILE, TILE_WARPS = tl.constexpr(128), 4  # rows
_FIRST_ODD, _SECOND_ODD = tl.constexpr(0xBF58476D1CE4E5B9), tl.constexpr(0x94D049BB133111EB)


class GroupBy(NamedTuple):
    sources: tl.int64  # how many, as are the next three
    targets: tl.int64
    inputs: tl.int64
    levels: tl.int64
    source_columns: tl.int64  # [sources]
    target_columns: tl.int64  # [targets], as are the next two
    is_class: tl.int64
    units: tl.int64
    input_columns: tl.int64  # [inputs], as are the next two
    input_classes: tl.int64
    limits: tl.int64
    slopes: tl.int64  # [targets, inputs]
    hashes: tl.int64  # [levels] rising
    centres: tl.int64  # [levels, inputs]
    exact_values: tl.int64  # [levels, targets], and NaN where the level is not exact


class Rows(NamedTuple):
    cells: tl.tensor  # [TILE] pointers to the rows
    active: tl.tensor
    pool: tl.tensor


_GROUP_BY = tl.constexpr(len(GroupBy._fields))


@triton.jit(do_not_specialize=["rows", "columns", "turns"])
def fill_exact(
    values: tl.tensor,  # float64 [rows, columns], changed in place
    pool: tl.tensor,
    records: tl.tensor,  # a `GroupBy` for each turn
    rows: tl.int64,
    columns: tl.int32,
    turns: tl.int32,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    own = Rows(values + row * columns, row < rows, pool)
    for turn in range(turns):
        group_by = read_group_by(records, turn)
        level, is_found = find_level(own, group_by)
        for target in range(group_by.targets):
            at = own.cells + tl.load(pool + group_by.target_columns + target).to(tl.int32)
            cell = tl.load(at, is_found, 0.0)
            exact = tl.load(pool + group_by.exact_values + level * group_by.targets + target, cell != cell)
            tl.store(at, exact, cell != cell)
        tl.debug_barrier()  # the next turn reads these cells


@triton.jit
def read_group_by(records: tl.tensor, index: tl.tensor) -> GroupBy:
    return GroupBy(*read(records + index * _GROUP_BY, _GROUP_BY, tl.int64))


@triton.jit
def read_cell(rows: Rows, columns: tl.tensor, index: tl.tensor) -> tl.tensor:
    """[TILE] in the column that a list in the pool has at `index`."""
    return tl.load(rows.cells + tl.load(rows.pool + columns + index).to(tl.int32), rows.active, float("nan"))


@triton.jit
def find_level(rows: Rows, group_by: GroupBy) -> tuple[tl.tensor, tl.tensor]:
    """[TILE] each row's level, and whether it has one. A row that contradicts an exact value has none."""
    hashed, is_found = hash_sources(rows, group_by, -1)
    level = search(rows.pool + group_by.hashes, group_by.levels, hashed)
    is_found &= read_hash(rows.pool + group_by.hashes + level) == hashed
    for target in range(group_by.targets):
        exact = tl.load(rows.pool + group_by.exact_values + level * group_by.targets + target)
        is_found &= ~(tl.abs(read_cell(rows, group_by.target_columns, target) - exact) > 0)
    return level, is_found


@triton.jit
def hash_sources(rows: Rows, group_by: GroupBy, left_out: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[TILE] as in lookups/levels.py, of all the sources but one, and whether the row shows them all."""
    hashed, is_shown = tl.zeros((TILE,), tl.uint64), rows.active
    for source in range(group_by.sources):
        if source != left_out:
            cell = read_cell(rows, group_by.source_columns, source)
            is_shown &= cell == cell
            bits = tl.where(cell == 0, 0.0, cell).to(tl.uint64, bitcast=True)  # -0 is 0
            hashed ^= bits
            hashed = (hashed ^ (hashed >> 31)) * _FIRST_ODD  # products wrap
            hashed ^= bits
            hashed = (hashed ^ (hashed >> 31)) * _SECOND_ODD
    return hashed.to(tl.int64, bitcast=True), is_shown


@triton.jit
def read_hash(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int64, bitcast=True)


@triton.jit
def search(hashes: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """[TILE] the first of the rising `hashes` that is not below the wanted one, or else the last."""
    first = tl.zeros((TILE,), tl.int64)
    while count > 1:
        half = count // 2
        first = tl.where(read_hash(hashes + first + half - 1) < wanted, first + half, first)
        count -= half
    return first


@triton.jit
def shift(rows: Rows, group_by: GroupBy, level: tl.tensor, target: tl.tensor) -> tl.tensor:
    """[TILE] as `Design.shifts`."""
    pool, total = rows.pool, tl.zeros((TILE,), tl.float64)
    for i in range(group_by.inputs):
        slope = tl.load(pool + group_by.slopes + target * group_by.inputs + i)
        if slope != 0:
            cell = read_cell(rows, group_by.input_columns, i)
            label = tl.load(pool + group_by.input_classes + i)
            if label >= 0:
                cell = tl.where(cell != cell, cell, (cell == label).to(tl.float64))
            centre = tl.load(pool + group_by.centres + level * group_by.inputs + i, rows.active, float("nan"))
            limit = tl.load(pool + group_by.limits + i)
            distance = clamp(cell - centre, -limit, limit)
            total += slope * tl.where(distance == distance, distance, 0.0)
    return total
