"""Makes the filled batches of a stream agree with each other, and with the table filled whole."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..data.frames import cells
from ..data.frames.frame import suits
from ..data.frames.libraries import Frame
from ..data.schema import CATEGORICAL, Column, Schema, find
from ..data.stream import Stream


class Reconciled:
    """How a column is filled depends on whether it has any gap or any value, and on how it spells labels.

    One batch cannot tell. So the stream is read once beforehand, if it has a column where that matters.

    Attributes:
        schema: The model's, with the stream's spellings and types. Batches are to be read under it.
    """

    def __init__(self, stream: Stream, schema: Schema, places: list[int], every_cell: bool) -> None:
        """`places` says where the stream has each modelled column."""
        self._types = {place: stream.schema.types[place] for place in places}
        columns, owners = list(schema.columns), dict(zip(places, schema.modelled, strict=True))
        doubtful = {
            place: columns[owners[place]]
            for place, type in self._types.items()
            if _in_doubt(type, columns[owners[place]])
        }
        gaps, labels = _look(stream, doubtful) if doubtful else ({}, {})
        for place, column in doubtful.items():
            if gaps[place] == stream.rows and not suits(self._types[place], column):
                self._types[place] = _filled_type(cells.blank(1, column), column)
            elif gaps[place] or every_cell:
                self._types[place] = _filled_type(pa.nulls(1, self._types[place]), column)
            if place in labels and len(labels[place]):
                _, spelled = cells.with_labels(labels[place], column.categories)
                columns[owners[place]] = replace(
                    column, categories=cells.labels_of(spelled), storage=str(spelled.type)
                )
        self.schema = replace(schema, columns=tuple(columns))

    def conform(self, batch: pa.Table, filled: pa.Table) -> pa.Table:
        return Frame(batch).replace({place: _as(filled[place], type) for place, type in self._types.items()})


def _spells_labels(type: pa.DataType, column: Column) -> bool:
    return column.kind in CATEGORICAL and cells.family(type) == "text" and not pa.types.is_dictionary(type)


def _in_doubt(type: pa.DataType, column: Column) -> bool:
    return (
        _spells_labels(type, column)
        or not suits(type, column)
        or _filled_type(pa.nulls(1, type), column) != type
    )


def _filled_type(gap: pa.Array, column: Column) -> pa.DataType:
    if pa.types.is_string_view(gap.type):  # it holds any value, but few of Arrow's functions take it
        return gap.type
    return cells.fill(gap, np.arange(1), np.zeros(1), column).type


def _look(stream: Stream, columns: dict[int, Column]) -> tuple[dict[int, int], dict[int, pa.Array]]:
    """Each column's number of gaps and, if it is text, its spellings of the model's labels."""
    gaps, labels = dict.fromkeys(columns, 0), dict[int, pa.Array]()
    for rows, batch in stream.numbered():
        for place, column in columns.items():
            array = Frame(batch).read(place)
            cells.to_numbers(array, column, stream.schema.names[place], rows)  # refuses the wrong type
            gaps[place] += array.null_count
            if _spells_labels(array.type, column):
                own = cells.distinct(pa.concat_arrays([labels.get(place, array[:0]), array]))
                known = pa.array(find(column.categories, cells.labels_of(own)), pa.int64())
                labels[place] = own.take(known.drop_null())
    return gaps, labels


def _as(column: pa.ChunkedArray, type: pa.DataType) -> pa.ChunkedArray:
    if column.type != type and column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), type)])
    if pa.types.is_dictionary(type) and not pa.types.is_dictionary(column.type):
        column = column.cast(type.value_type).dictionary_encode()
    return column.cast(type, safe=not pa.types.is_floating(type))
