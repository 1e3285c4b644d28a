"""A stream of Arrow batches, which can be read only once, and its copy on disk for work that needs more."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..data.batches import batch_rows
from ..data.frames.libraries import open_frame
from .base import Block, File
from .spool import Spool

_BATCH_BYTES = 1 << 25  # bounds a batch of long texts or lists


class Stream(File):
    """Its `rows` are those that have been read so far."""

    def __init__(self, X: Any) -> None:
        self._reader, self.path, self.rows = _reader_of(X), Path("X"), 0
        self.schema = self._reader.schema
        open_frame("X", self.schema.empty_table())  # refuses repeated names

    def blocks(self) -> Iterator[Block]:
        """Of the usual size, whatever that of the stream's own batches."""
        step, held, rows, nbytes = batch_rows(len(self.schema)), [], 0, 0
        for batch in self._reader:
            for start in range(0, len(batch), step):
                held.append(part := batch.slice(start, step))
                rows, nbytes = rows + len(part), nbytes + part.nbytes
                if 2 * rows >= step or nbytes >= _BATCH_BYTES:
                    yield self._block(held)
                    held, rows, nbytes = [], 0, 0
        if held:
            yield self._block(held)

    def _block(self, batches: list[pa.RecordBatch]) -> Block:
        self.rows += sum(map(len, batches))
        return Block(pa.Table.from_batches(batches, self.schema), None)


class SpooledStream(File):
    def __init__(self, X: Any) -> None:
        stream, self._parts = Stream(X), Spool()
        for table in stream.batches():
            self._parts.append(serialised(table))
        self.path, self.rows, self.schema = stream.path, stream.rows, stream.schema

    def blocks(self) -> Iterator[Block]:
        return (Block(restored(part), None) for part in self._parts)


def serialised(table: pa.Table) -> pa.Buffer:
    """The pickle of a slice would hold all that it was cut from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def restored(buffer: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(buffer).read_all()


def _reader_of(X: Any) -> pa.RecordBatchReader:
    if hasattr(type(X), "collect_batches"):  # a Polars LazyFrame
        schema = X.clear().collect().to_arrow().schema
        batches = (
            batch for part in X.collect_batches() for batch in part.to_arrow().cast(schema).to_batches()
        )
        return pa.RecordBatchReader.from_batches(schema, batches)
    if hasattr(type(X), "scanner"):  # a data set, which would otherwise read far ahead
        return X.scanner(batch_readahead=1, fragment_readahead=1).to_reader()
    return X.to_reader() if hasattr(type(X), "scan_batches") else pa.RecordBatchReader.from_stream(X)
