"""An array or tensor in which some columns are categories, or are passed through."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .schema import CATEGORICAL, Column, Label, Schema, categorical_column
from .stream import batch_rows
from .table import Array, Table


class CodedTable(Table):
    """Reorders the columns and codes the categories a chunk at a time, on the array's own device."""

    def __init__(self, table: Table, schema: Schema) -> None:
        vars(self).update(vars(table), schema=schema, columns=len(schema.modelled), unseen={})
        self._labels = {
            place: torch.tensor(schema.columns[place].categories, dtype=torch.float64, device=self.device)
            for place in schema.categorical
        }
        self._unseen_rows: dict[int, Array] = {}

    def find_unseen(self) -> None:
        for place, labels in self._labels.items():
            rows, found = [], []
            for part in self.slices(batch_rows(self.columns)):
                values = self.read_places(part, slice(place, place + 1))[:, 0]
                strange = (~values.isnan() & ~torch.isin(values, labels)).nonzero()[:, 0]
                rows.append(strange + part.start)
                found.append(values[strange].unique())
            if any(map(len, rows)):
                self._unseen_rows[place] = self.like(torch.cat(rows))
                self.unseen[self.schema.columns[place].name] = _labels(torch.cat(found).unique())

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Tensor:
        places = self.schema.modelled[columns]
        values = self.read_places(rows, places)
        for index, place in enumerate(places):
            if place in self._labels:
                labels, codes = self._labels[place].sort()
                cells = values[:, index].contiguous()
                nearest = torch.searchsorted(labels, cells).clamp_(max=len(labels) - 1)
                values[:, index] = codes[nearest].double().where(labels[nearest] == cells, torch.nan)
        return values

    def write(self, target: Array, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        places, values = self.schema.modelled, values.to(self.device)
        cells = values.new_zeros(len(values), len(self.schema.columns))
        wanted = torch.zeros_like(cells, dtype=torch.bool)
        cells[:, places], wanted[:, places] = values, True if where is None else where.to(self.device)
        for place, labels in self._labels.items():
            codes = cells[:, place]
            cells[:, place] = labels[codes.nan_to_num().long()].where(~codes.isnan(), torch.nan)
        super().write(target, rows, cells, wanted)

    def finish(self, result: Array, every_cell: bool = False) -> Array:
        for place, rows in () if every_cell else self._unseen_rows.items():
            own: Any = self._values[rows, place]
            result[rows, place] = own.to(result.dtype) if isinstance(result, Tensor) else own
        finished = super().finish(result)
        if self._masked is not None:
            passed = [column.kind == "passthrough" for column in self.schema.columns]
            finished[self._masked & passed] = np.ma.masked
        return finished


def describe(table: Table, place: int, kind: str) -> tuple[Column, str]:
    """A column of the given kind, and why if it is passed through unasked."""
    column = Column(place, kind)
    if kind == "date":
        raise TypeError(f"kinds makes column {place} 'date', but an array holds no dates; pass a data frame")
    if kind not in CATEGORICAL:
        return column, ""
    values = table.read_places(slice(None), slice(place, place + 1))
    found = values[~values.isnan()].unique()
    return categorical_column(column, len(found), lambda: _labels(found))


def _labels(values: Tensor) -> list[Label]:
    whole = bool(((values == values.round()) & (values.abs() <= 2**53)).all())
    return (values.long() if whole else values).tolist()
