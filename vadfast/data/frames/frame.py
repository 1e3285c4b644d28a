"""A user's data frame as a table of numbers, and the model's numbers as a frame like it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..memory import check_fits
from ..schema import Column, Name, Schema
from ..stream import batch_rows
from ..table import Array, Table, check_mask, check_shape, is_frame, refuse_cell
from . import cells
from .kinds import describe
from .libraries import FRAMES, Frame, open_frame


class Source:
    """A frame with its mask. Each column is converted once, and only if it is asked for.

    Attributes:
        positions: Where the rows are in the user's table, of which this may be a part.
    """

    def __init__(self, X: Any, mask: Any, positions: range | np.ndarray | None = None) -> None:
        self.frame, self.names = open_frame("X", X)
        shape = (len(X), len(self.names))
        check_shape(shape)
        self.rows, self.hidden = shape[0], None
        if mask is not None:
            mask = check_mask(mask_array(mask, self.names) if is_frame(mask) else mask, shape)
            self.hidden = np.asfortranarray(torch.as_tensor(mask == 0).cpu().numpy())
        self.positions = range(self.rows) if positions is None else positions
        self._arrays: dict[int, pa.Array] = {}

    def take(self, rows: range | np.ndarray) -> "Source":
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        return Source(self.frame.take(index), None if self.hidden is None else ~self.hidden[index], rows)

    def sources(self) -> Iterator["Source"]:
        step = batch_rows(len(self.names))
        return (self.take(range(self.rows)[start : start + step]) for start in range(0, self.rows, step))

    def array(self, place: int) -> pa.Array:
        if place not in self._arrays:
            hidden = None if self.hidden is None else self.hidden[:, place]
            self._arrays[place] = self.frame.read(place, hidden)
        return self._arrays[place]

    def describe(self, place: int, kind: str | None) -> tuple[Column, str]:
        array, name = self.array(place), self.names[place]
        column, reason = describe(name, array, self.frame.dtype(place), kind, self.positions)
        if column.kind != "passthrough" or array.null_count == len(array):
            self.check_gaps(place)
        return column, reason

    def check_gaps(self, place: int) -> np.ndarray:
        """True at a column's gaps, none of which the mask may call observed."""
        gaps = self.array(place).is_null().to_numpy(zero_copy_only=False)
        if self.hidden is not None and (wrong := gaps & ~self.hidden[:, place]).any():
            refuse_cell(np.nan, self.positions[int(wrong.argmax())], self.names[place])
        return gaps


class FrameTable(Table):
    """Holds the modelled columns, which are at `places` in the frame, as one float64 array."""

    def __init__(self, source: Source, schema: Schema, places: list[int]) -> None:
        values = np.empty((source.rows, len(places)), order="F")
        super().__init__(values)
        self.schema, self._source, self._places = schema, source, places
        self.first_row = source.positions.start if isinstance(source.positions, range) else 0
        self._gaps: list[np.ndarray] = []
        for index, place in enumerate(places):
            column, name = schema.columns[schema.modelled[index]], source.names[place]
            array, gaps = source.array(place), source.check_gaps(place)
            numbers = values[:, index] = cells.to_numbers(array, column, name, source.positions)
            self._gaps.append(np.flatnonzero(gaps))
            if len(infinite := np.flatnonzero(np.isinf(numbers))):
                refuse_cell(numbers[infinite[0]], source.positions[infinite[0]], name)
            if len(unseen := np.flatnonzero(np.isnan(numbers) & ~gaps)):
                self.unseen[name] = list(cells.labels_of(cells.distinct(array.take(unseen))))

    @property
    def container(self) -> str:
        return self._source.frame.container

    def copies(self, n: int) -> list[Array]:
        check_fits(n * self._values.nbytes, "the result", "Pass fewer rows at a time, or ask for fewer draws")
        return [np.array(self._values, order="F") for _ in range(n)]

    def finish(self, result: Array, every_cell: bool = False) -> Any:
        source, frame, columns = self._source, self._source.frame, {}
        for index, place in enumerate(self._places):
            column, array = self.schema.columns[self.schema.modelled[index]], source.array(place)
            rows = np.arange(self.rows) if every_cell else self._gaps[index]
            values = np.asarray(result[:, index])[rows]
            if np.isnan(values).all() and (not len(rows) or (source.hidden is None and not every_cell)):
                continue
            no_levels = pa.types.is_dictionary(array.type) and not len(array.dictionary)
            if array.null_count == self.rows and (no_levels or not suits(array.type, column)):
                columns[place] = _make(frame, column, values)
            else:
                columns[place] = frame.restore(place, cells.fill(array, rows, values, column), rows)
        return frame.replace(columns)


class BlankFrameTable(Table):
    """Becomes a frame like the one that the model was fitted on."""

    def __init__(self, rows: int, schema: Schema, container: str) -> None:
        super().__init__(np.broadcast_to(np.nan, (rows, len(schema.modelled))))
        self.schema, self._frame = schema, FRAMES[container]()

    @property
    def container(self) -> str:
        return self._frame.container

    def finish(self, result: Array, every_cell: bool = False) -> Any:
        values = dict(zip(self.schema.modelled, np.asarray(result).T, strict=True))
        frame, columns = self._frame, {}
        for place, column in enumerate(self.schema.columns):
            if place in values:
                columns[column.name] = _make(frame, column, values[place])
            else:
                columns[column.name] = frame.make(cells.blank(self.rows, column), column)
        return frame.build(columns)


def mask_array(mask: Any, names: list[Name] | None = None) -> np.ndarray:
    """A frame of flags as an array: in the order of `names` if it has just those, else as it stands."""
    frame, own = open_frame("mask", mask)
    places = {name: place for place, name in enumerate(own)}
    order = names if names is not None and set(names) == set(own) else own
    columns = [cells.plain(frame.read(places[name])).to_numpy(zero_copy_only=False) for name in order]
    return np.array(columns).T


def suits(type: pa.DataType, column: Column) -> bool:
    """Whether a column of nothing but gaps has a type for its values, and not one that a library guessed."""
    return cells.family(type) == cells.family(cells.parse_type(column.storage or "double"))


def _make(frame: Frame, column: Column, values: np.ndarray) -> Any:
    rows = np.arange(len(values))
    return frame.make(cells.fill(cells.blank(len(rows), column), rows, values, column), column)
