"""A dict, or a list of dicts, as a frame. A key that a row lacks is a gap."""

import difflib
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ..notices import warn
from ..schema import Column, Name, Schema, label_key, listed, plain_name
from . import cells, objects
from .arrow_frame import Frame, opaque


class Records(Frame):
    """`native` is a list of dicts. Its columns are their keys, and then any others of a model's `schema`."""

    def __init__(
        self, rows: Sequence[Mapping[Any, Any]], schema: Schema | None, single: bool = False
    ) -> None:
        super().__init__(rows)
        self._single = single
        if stray := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
            raise TypeError(f"X is a list of dicts, but also holds a {stray[0]}; make every row a dict")
        if single and rows[0] and all(map(_is_column, rows[0].values())):
            raise TypeError(
                "X is a dict of columns, but a dict is one row; pass a data frame or a list of dicts"
            )
        self._keys = list({key: None for row in rows for key in row})
        self.names = list(map(plain_name, self._keys))
        if schema is not None:
            absent = _absent(self.names, schema)
            self._keys, self.names = self._keys + absent, self.names + absent

    def take(self, rows: slice | np.ndarray) -> "Records":
        part = Records([], None)
        part.native = self.native[rows] if isinstance(rows, slice) else [self.native[row] for row in rows]
        part._keys, part.names = self._keys, self.names
        return part

    def __len__(self) -> int:
        return len(self.native)

    def is_index(self, name: Name) -> bool:
        return False

    def floats(self, place: int) -> None:
        return None

    def objects(self, place: int) -> list[Any]:
        return [_plain(row.get(self._keys[place])) for row in self.native]

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> dict[int, Any]:
        values = objects.from_numbers(numbers, column) or cells.plain(cells.new(numbers, column)).to_pylist()
        return dict(zip(rows.tolist(), values, strict=True))

    def replace(self, columns: dict[int, Any]) -> Any:
        rows = list(map(dict, self.native))
        for place, values in columns.items():
            for row, value in values.items():
                rows[row][self._keys[place]] = value
        return rows[0] if self._single else rows

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        """Arrow would force all cells into the first one's type, so a mixture of types is settled here."""
        values = self.objects(place)
        types = set(map(type, values)) - {type(None)}
        if len({cell.tzinfo is None for cell in values if isinstance(cell, datetime)}) > 1:
            raise ValueError(
                f"column {self.names[place]!r} has times with a zone and without; give all or none one"
            )
        if len(types) > 1:
            convert: Callable[[Any], Any] = label_key  # as for JSON in which only some numbers are quoted
            if all(issubclass(each, int | float) for each in types):
                convert = float
            elif all(issubclass(each, date) for each in types):
                convert = _as_datetime
            values = [None if cell is None else convert(cell) for cell in values]
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            return opaque(len(values))


def _is_column(cell: Any) -> bool:
    return isinstance(cell, Sized) and not isinstance(cell, str | bytes)


def _plain(cell: Any) -> Any:
    """In one of Python's own types that Arrow can hold, and None for a gap."""
    if isinstance(cell, np.generic):
        cell = (cell.astype(f"{cell.dtype.kind}8[us]") if cell.dtype.kind in "mM" else cell).item()
    if isinstance(cell, Decimal) or (isinstance(cell, int) and 2**63 <= abs(cell) <= sys.float_info.max):
        cell = float(cell)
    return None if objects.is_missing(cell) else cell


def _as_datetime(cell: date) -> datetime:
    return cell if isinstance(cell, datetime) else datetime.combine(cell, time())


def _absent(names: list[Name], schema: Schema) -> list[Name]:
    """The modelled columns that no row has. A key that is spelled much like one of them gets a warning."""
    if not schema.named:
        raise TypeError("X has named cells, but the model was fitted on an array; pass rows as an array")
    given = {str(name).strip() for name in names}
    wanted = [schema.columns[place].name for place in schema.modelled]
    absent = [name for name in wanted if str(name).strip() not in given]
    if absent and (unknown := given - {str(column.name).strip() for column in schema.columns}):
        if len(absent) == len(wanted):
            raise ValueError(f"X has none of the model's columns, which are {listed(wanted)}")
        by_folded = {str(name).casefold(): name for name in absent}
        for key in sorted(unknown):
            for like in difflib.get_close_matches(key.casefold(), by_folded, 1, 0.8):
                warn(f"X has the key {key!r}, which the model ignores. It fills {by_folded[like]!r} as a gap")
    return absent
