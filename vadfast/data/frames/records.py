"""A dict, or a list of dicts, as a frame. A key that a row lacks is a gap."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..notices import warn
from ..schema import Column, Name, Schema, label_key, listed, plain_name
from . import cells, objects
from .libraries import Frame, opaque


class Records(Frame):
    """`native` is a list of dicts. Its columns are their keys, and then any others of a model's `schema`."""

    def __init__(
        self, rows: Sequence[Mapping[Any, Any]], schema: Schema | None, single: bool = False
    ) -> None:
        super().__init__(rows)
        self._single = single
        if stray := [type(row).__name__ for row in rows if not isinstance(row, Mapping)]:
            raise TypeError(f"X is a list of dicts, but also holds a {stray[0]}; make every row a dict")
        if single and rows[0] and all(np.ndim(cell) for cell in rows[0].values()):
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

    def objects(self) -> list[list[Any]]:
        return list(map(self._cells, range(len(self._keys))))

    def put(self, place: int, rows: np.ndarray, numbers: np.ndarray, column: Column) -> dict[int, Any]:
        values = objects.from_numbers(numbers, column) or cells.plain(cells.new(numbers, column)).to_pylist()
        return dict(zip(rows.tolist(), values, strict=True))

    def replace(self, columns: dict[int, Any]) -> Any:
        rows = list(map(dict, self.native))
        for place, values in columns.items():
            for row, value in values.items():
                rows[row][self._keys[place]] = value
        return rows[0] if self._single else rows

    def _cells(self, place: int) -> list[Any]:
        return [row.get(self._keys[place]) for row in self.native]

    def _to_arrow(self, place: int, hidden: np.ndarray | None) -> Any:
        values = [None if objects.is_missing(cell) else cell for cell in self._cells(place)]
        types = set(map(type, values)) - {type(None)}
        try:
            if str in types and len(types) > 1:  # as in JSON where only some numbers are quoted
                values = [None if cell is None else label_key(cell) for cell in values]
            return pa.array(values)
        except (pa.ArrowException, OverflowError):
            return opaque(len(values))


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
