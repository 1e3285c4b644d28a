"""Makes the types of a file's filled batches agree with each other, and with the table filled whole."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..data.frames import cells
from ..data.frames.arrow_frame import Frame, admitting
from ..data.schema import CATEGORICAL, NUMERIC, Column, Schema, find
from ..data.table import Filling
from ..io.base import File
from .frame import FrameTable


class Reconciled:
    """How a column is filled depends on whether it has any gap or any value, and on how it spells labels.

    One batch cannot tell. So the batches are read once beforehand, if there is a column where that matters.

    Attributes:
        schema: The model's, with the file's spellings and types. Batches are to be read under it.
    """

    def __init__(self, file: File, batches: Iterable[FrameTable], schema: Schema, filling: Filling) -> None:
        self._columns = columns = _filled_columns(file.schema, schema, filling)
        self._types = {place: file.schema.field(place).type for place in columns}
        doubtful = {
            place: columns[place] for place, type in self._types.items() if _in_doubt(type, columns[place])
        }
        gaps, labels, limited = _survey(batches if doubtful else (), doubtful)
        respelled = {}
        for place, column in doubtful.items():
            if gaps[place] == file.rows and not cells.suits(self._types[place], column):
                self._types[place] = cells.new(np.zeros(1), column).type
            elif gaps[place] or place in limited or filling.every_cell:
                self._types[place] = _filled_type(self._types[place], column)
            if len(labels.get(place, ())):
                _, spelled = cells.with_labels(labels[place], column.categories)
                respelled[column] = replace(
                    column, categories=cells.labels_of(spelled), storage=str(spelled.type)
                )
        self.schema = replace(schema, columns=tuple(respelled.get(each, each) for each in schema.columns))

    def conform(self, batch: pa.Table, filled: pa.Table) -> pa.Table:
        table = Frame(batch).replace({place: _as(filled[place], type) for place, type in self._types.items()})
        return pa.Table.from_arrays(table.columns, schema=_admitting(table.schema, self._columns))


class StreamTypes:
    """A stream's types are fixed before any row is seen. So each can hold any of its column's fills."""

    def __init__(self, given: pa.Schema, schema: Schema, filling: Filling) -> None:
        columns = _filled_columns(given, schema, filling)
        self._types = {place: _stream_type(given.field(place).type, each) for place, each in columns.items()}
        gaps = {place: pa.nulls(1, type) for place, type in self._types.items()}
        blank = pa.table([pa.nulls(1, each.type) for each in given], schema=given)
        self.arrow_schema = _admitting(Frame(blank).replace(gaps).schema, columns)

    def conform(self, batch: pa.Table, filled: pa.Table) -> pa.Table:
        columns = [
            _as(filled[at], self._types[at]) if at in self._types else each for at, each in enumerate(batch)
        ]
        return pa.Table.from_arrays(columns, schema=self.arrow_schema)


def _filled_columns(given: pa.Schema, schema: Schema, filling: Filling) -> dict[int, Column]:
    return {place: each for place, each in schema.match(given.names).items() if filling.fills(each)}


def _admitting(schema: pa.Schema, columns: dict[int, Column]) -> pa.Schema:
    """A later batch may gain any of the model's labels."""
    fields = [
        admitting(each, columns[at].categories) if at in columns else each for at, each in enumerate(schema)
    ]
    return pa.schema(fields, schema.metadata)


def _stream_type(type: pa.DataType, column: Column) -> pa.DataType:
    """One that can hold nothing but gaps was guessed by a library. A dictionary may have to grow."""
    is_temporal = column.kind == "date" or cells.family(type) in cells.TEMPORAL
    if pa.types.is_null(type) or (is_temporal and not cells.suits(type, column)):
        return cells.new(np.zeros(1), column).type
    filled = _filled_type(type, column)
    if pa.types.is_dictionary(filled) and filled.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), filled.value_type, filled.ordered)
    return filled


def _spells_labels(type: pa.DataType, column: Column) -> bool:
    return column.kind in CATEGORICAL and cells.family(type) == "text" and not pa.types.is_dictionary(type)


def _in_doubt(type: pa.DataType, column: Column) -> bool:
    return _spells_labels(type, column) or not cells.suits(type, column) or _filled_type(type, column) != type


def _filled_type(type: pa.DataType, column: Column) -> pa.DataType:
    if pa.types.is_string_view(type):  # it holds any value, but few of Arrow's functions take it
        return type
    if pa.types.is_dictionary(type) and pa.types.is_string_view(type.value_type):
        type = pa.dictionary(type.index_type, pa.large_string(), type.ordered)
    return cells.fill(pa.nulls(1, type), np.arange(1), np.zeros(1), column).type


def _survey(
    batches: Iterable[FrameTable], columns: dict[int, Column]
) -> tuple[dict[int, int], dict[int, pa.Array], set[int]]:
    """Each column's number of gaps and spellings of the model's labels, and those with detection limits."""
    gaps, labels, limited = dict.fromkeys(columns, 0), dict[int, pa.Array](), set[int]()
    for batch in batches:
        for place, column in columns.items():
            array = batch.array(place)
            cells.to_numbers(array, column, batch.names[place], batch.positions)  # refuses the wrong type
            gaps[place] += array.null_count
            if column.kind in NUMERIC and cells.are_limits(array).any():
                limited.add(place)
            if _spells_labels(array.type, column):
                own = cells.distinct(pa.concat_arrays([labels.get(place, array[:0]), array]))
                known = pa.array(find(column.categories, cells.labels_of(own)), pa.int64())
                labels[place] = own.take(known.drop_null())
    return gaps, labels, limited


def _as(column: pa.ChunkedArray, type: pa.DataType) -> pa.ChunkedArray:
    if column.type != type and column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), type)])
    if pa.types.is_dictionary(type) and not pa.types.is_dictionary(column.type):
        column = column.cast(type.value_type).dictionary_encode()
    return column.cast(type, safe=not pa.types.is_floating(type))
