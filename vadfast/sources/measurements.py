"""Reads a training table's numbers once more, for those that are not plain measurements."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.arrays import to_numpy
from ..data.bounds import read_bounds
from ..data.identifiers import words_of
from ..data.notices import terms, warn
from ..data.schema import Column, Name, Schema
from ..data.table import Table
from ..data.tensors import read_tensor
from ..data.values.circles import HOURS, as_circle
from ..data.values.codes import are_row_numbers, find_codes, find_levels
from ..data.values.predictors import as_predictors
from ..data.values.sentinels import far_codes, follows_its_row, is_code

_CELLS_AT_ONCE, _REGRESSION_ROWS, _REGRESSION_CELLS = 1 << 22, 16_384, 1 << 21
_DIRECTION_ROWS, _LEAST_LENGTH = 2048, 0.2  # of the mean of points on a unit circle


def with_sentinels(table: Table, bounds: Any, named: Callable[[Name], set[float]]) -> list[Column]:
    """The table's columns with their codes for gaps.

    A value is none if the user's `bounds` take it in, or if it is `named` in a rule about its column.
    """
    schema, columns, found = table.schema, list(table.schema.columns), {}
    ends = read_bounds(bounds, schema)
    for index, cells in _suspects(table):
        low, high = ends[:, index]
        codes = sorted({*far_codes(cells[~np.isnan(cells)])} - named(schema.column_at(index).name))
        if codes := [code for code in codes if not (low <= code if code < 0 else code <= high)]:
            found[index] = cells, codes
    if not found:
        return columns
    # A code's own rows are all in the regression, as far as there is room, however rare they are.
    size = min(_REGRESSION_ROWS, max(_REGRESSION_CELLS // table.columns, 256))
    coded = [
        np.flatnonzero(np.isin(cells, codes))[: size // len(found) + 8] for cells, codes in found.values()
    ]
    rows = functools.reduce(np.union1d, coded, np.arange(0, table.rows, -(-table.rows // size)))

    @functools.cache
    def predictors() -> tuple[np.ndarray, np.ndarray]:
        values = to_numpy(table.read(rows))
        for index, (_, codes) in found.items():
            values[np.isin(values[:, index], codes), index] = np.nan
        return as_predictors(values, schema)

    def others(index: int) -> np.ndarray:
        x, owners = predictors()
        return x[:, owners != index]

    for index, (cells, codes) in found.items():
        some, column = cells[rows], schema.column_at(index)
        rest = ~np.isnan(some) & ~np.isin(some, codes)
        is_data = functools.partial(follows_its_row, some, others=functools.partial(others, index), rest=rest)
        if marks := tuple(code for code in codes if not (rest.any() and code in some and is_data(code))):
            kept = cells[~np.isnan(cells) & ~np.isin(cells, marks)]
            own = find_codes(np.rint(kept), words_of(str(column.name))) if column.kind == "integer" else ()
            columns[schema.numeric[index]] = replace(
                column, sentinels=marks, codes=own if table.named else ()
            )
    return columns


def warn_of_sentinels(schema: Schema) -> None:
    which = [
        f"{' and '.join(f'{code:.7g}' for code in each.sentinels)} in column {each.name!r}"
        for each in schema.columns
        if each.sentinels
    ]
    if which:
        listed = ", ".join(which[:10]) + f" and codes in {len(which) - 10:,} more" * (len(which) > 10)
        warn(
            f"these values are taken for codes, and not for measurements: {listed}. The model learns nothing "
            f"from such cells, and leaves them as they are. To have one filled, {terms().mark_gap} first. If "
            f"it is a real value, give the column {terms().bounds} that include it"
        )


def _suspects(table: Table) -> Iterator[tuple[int, np.ndarray]]:
    """The amounts whose least or greatest value looks like a code, with all their cells."""
    numeric = slice(len(table.schema.numeric))
    ends = np.full((2, numeric.stop), np.nan)
    for rows in table.slices(step=_CELLS_AT_ONCE // table.columns + 1):
        cells = read_tensor(table, rows, numeric)
        ends[0] = np.fmin(ends[0], cells.nan_to_num(np.inf).amin(0).cpu().numpy())
        ends[1] = np.fmax(ends[1], cells.nan_to_num_(-np.inf).amax(0).cpu().numpy())
    for index, own in enumerate(ends.T.tolist()):
        if table.schema.column_at(index).kind in ("number", "integer", "angle") and any(map(is_code, own)):
            yield index, _cells(table, index)


def refined(
    table: Table,
    index: int,
    column: Column,
    kind: str | None,
    is_free: bool,
    finds_rules: bool,
    groups: np.ndarray | None,
) -> tuple[Column, str]:
    """A frame's numeric column as an angle, a scale or a row number, with why if it is passed through.

    `kind` is the one that the user gave it, and it `is_free` if no other option names it.
    """
    cells = _cells(table, index)
    is_measured = ~np.isnan(cells) & ~np.isin(cells, column.sentinels)
    cells = separate = cells[is_measured]
    if groups is not None and len(np.unique(groups)) > 1:
        # A school's budget is in all its rows, which makes it no value that repeats.
        pairs = np.unique(np.c_[groups[is_measured], cells], axis=0)
        separate = pairs[:, 1] if len(np.unique(pairs[:, 0])) == len(pairs) else cells
        column = (
            replace(column, codes=find_codes(separate, words_of(str(column.name))))
            if column.codes
            else column
        )
    is_named = not str(column.name).isdigit()  # as the columns of a frame around an array are not
    is_count = kind is None and is_free and is_named and column.kind == "integer"
    if is_count and are_row_numbers(cells, words_of(str(column.name))):
        return replace(column, kind="passthrough", codes=(), sentinels=()), "a running number"
    if kind == "angle" or (is_free and kind in (None, "date")):
        circle = as_circle(column, cells)
        # Whole hours are more often a field of the calendar, which is best left in its order.
        is_field = kind is None and circle.period == HOURS and column.kind == "integer"
        column = column if is_field and not _has_direction(table, index) else circle
    if finds_rules and kind is None and column.kind == "number":
        column = replace(column, codes=find_levels(separate))
    return column, ""


def _has_direction(table: Table, index: int) -> bool:
    """Whether hours gather at some time of day, in the whole column or given one of the others."""
    values = to_numpy(table.read(slice(None, None, table.rows // _DIRECTION_ROWS + 1)))
    values = values[~np.isnan(values[:, index])]
    x, owners = as_predictors(values, table.schema)
    points = np.exp(2j * np.pi * values[:, index] / HOURS)
    lengths = np.abs(points @ np.c_[np.ones(len(x)), x[:, owners != index]]) / max(len(x), 1)
    return bool(lengths.max() > _LEAST_LENGTH + 3 / np.sqrt(len(x) + 1))


def _cells(table: Table, index: int) -> np.ndarray:
    return read_tensor(table, slice(None), slice(index, index + 1))[:, 0].cpu().numpy()
