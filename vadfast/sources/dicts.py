"""Dicts of plain cells, which a server fills without the cost of Arrow. Any others go as `Records` do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..data.frames import objects
from ..data.schema import CATEGORICAL, Label, Name, Schema
from ..data.table import Filling, Source, warn_of_unseen


class PlainDicts(Source):
    """A source that can only be filled."""

    def __init__(
        self, rows: Sequence[Mapping[Any, Any]], schema: Schema, values: np.ndarray, single: bool
    ) -> None:
        self._rows, self._values, self._single = rows, values, single
        self.rows, self.schema = len(rows), schema

    @classmethod
    def of(cls, X: Any, schema: Schema) -> Self | None:
        """None unless X is dicts that are spelled just as the schema is, or that lack none of its columns."""
        rows = [X] if (single := type(X) is dict) else X
        if type(rows) is not list or not (rows and schema.named):
            return None
        cells, unseen = [], dict[Name, list[Label]]()
        for row in rows:
            if type(row) is not dict or not (
                row.keys() <= schema.names or row.keys() >= schema.index_of.keys()
            ):
                return None
            for column in schema.row_columns:
                cell = row.get(column.name)
                if (number := objects.to_number(cell, column)) is None:
                    if type(cell) is not str or not column.categories or column.finder([cell]) != [None]:
                        return None
                    if column.kind in CATEGORICAL:
                        unseen[column.name] = sorted({cell, *map(str, unseen.get(column.name, ()))})
                cells.append(math.nan if number is None else number)
        warn_of_unseen(unseen)
        return cls(rows, schema, schema.encoded(np.array(cells).reshape(len(rows), -1)), single)

    def filled(self, filling: Filling) -> list[Any]:
        copies: list[Any] = [None] * filling.n
        for index, values in filling.cells(self._values, 0):
            numbers = self.schema.decoded(values).tolist()
            rows = [self._filled(*each, filling) for each in zip(self._rows, numbers, strict=True)]
            copies[index] = rows[0] if self._single else rows
        return copies

    def _filled(self, given: Mapping[Any, Any], numbers: list[float], filling: Filling) -> dict[Any, Any]:
        row = dict(given)
        for column, number in zip(self.schema.row_columns, numbers, strict=True):
            if objects.is_missing(given.get(column.name)) and filling.fills(column):
                row[column.name] = objects.from_number(number, column)
        return row
