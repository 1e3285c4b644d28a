"""A file, which is read a batch at a time and is held whole only if it is small."""

import contextlib
import operator
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from ..data.frames import cells
from ..data.frames.arrow_frame import Frame, opaque
from ..data.limits import NO_LIMITS, Limits, joined
from ..data.memory import check_fits
from ..data.schema import MOST_CATEGORIES, NUMERIC, Label, Name, Schema
from ..data.subsample import Sampler
from ..data.table import Chunks, Filling, Markers, Source, Worker, warn_of_unseen
from ..io.base import Block, File, gap_counts, open_counts
from ..io.options import ReadOptions
from ..io.outputs import check_outputs
from ..io.parquet import ParquetFile
from ..io.readers import read
from ..io.stacked import StackedFile
from ..io.writers import check_holds, writing
from ..kernels.thread_count import native_threads
from .background import read_ahead, write_behind
from .frame import FrameTable
from .reconciliation import Reconciled

_SMALLER = "Write it to a file with impute(X, out=path) or the command line, or pass fewer rows at a time"


class GapCounts(NamedTuple):
    """The number of gaps in each column, before and after filling. A detection limit is one too."""

    before: list[int]
    after: list[int]


def opened(X: str | os.PathLike[str], kinds: Any, schema: Schema | None) -> File:
    if isinstance(X, File):
        return X
    if not (path := Path(X)).exists():
        raise FileNotFoundError(f"X is taken for the local path of a file or folder, but there is no {path}")
    # What is wrong with `kinds` is reported once the columns are known.
    given = {str(name): kind for name, kind in kinds.items()} if isinstance(kinds, Mapping) else {}
    return read(path, ReadOptions(kinds=given, schema=schema.kinds if schema else None))


class FileSource(Source):
    """Its batches are Arrow tables."""

    schema: Schema

    def __init__(self, file: File) -> None:
        self._file, self.rows, self.names = file, file.rows, file.schema.names
        self._unseen: dict[Name, list[Label]] = {}
        self._warned = False

    def batches(self) -> Iterator[FrameTable]:
        start = 0
        for batch in self._file.batches():
            yield FrameTable(batch, None, range(start, start + len(batch)))
            start += len(batch)

    def whole(self) -> FrameTable:
        return FrameTable(pa.concat_tables(self._file.batches()))

    def codes(self, place: int) -> np.ndarray:
        parts = [cells.plain(batch.array(place)) for batch in self.batches()]
        return cells.codes_of(pa.concat_arrays(parts), self.names[place])

    def subsample(self, sampler: Sampler) -> FrameTable:
        """In one pass, which keeps each row that the sampler wants by the time its batch has been seen."""
        kept, parts = [], []
        for batch in self.batches():
            batch.scan(sampler)
            kept.append(sampler.picks(batch.positions))
            parts.append(Frame(_without_nested(batch.frame.native)).take(kept[-1] - batch.positions[0]))
        positions, sample = sampler.picks(range(self.rows)), pa.concat_tables(parts)
        parts.clear()
        # Some forced rows have been replaced since they were kept.
        sample = Frame(sample).take(np.concatenate(kept).searchsorted(positions)).combine_chunks()
        pa.default_memory_pool().release_unused()  # training allocates elsewhere, and could not reuse it
        return FrameTable(sample, None, positions)

    def read_as(self, schema: Schema) -> Self:
        schema.match(self.names)
        source = type(self)(self._file)
        source.schema = schema
        return source

    def chunks(self, least_rows: int = 1, worker: Worker = None, step: int | None = None) -> Chunks:
        for batch in self.batches():
            yield from self._noted(batch, self.schema).chunks(least_rows, worker, step)
        self._warn()

    def limits(self) -> Limits:
        columns, types = self.schema.match(self.names), self._file.schema.types
        if not any(
            each.kind in NUMERIC and cells.family(types[at]) == "text" for at, each in columns.items()
        ):
            return NO_LIMITS
        parts = [(batch.under(self.schema).limits(), batch.positions[0]) for batch in self.batches()]
        return joined([own._replace(rows=own.rows + first) for own, first in parts])

    def markers(self) -> dict[int, Markers]:
        found = {}
        for place, column in self.schema.match(self.names).items():
            if column.kind not in NUMERIC or not len(markers := self._file.markers(place)):
                continue
            if (column.kind == "date") != (cells.family(markers.type) in cells.TEMPORAL):
                continue  # such a column is empty, or is refused when it is read
            values = cells.to_numbers(markers, column, self.names[place], range(len(markers)))
            if len(values := np.unique(values[np.isfinite(values)])):
                steps = [self._file.rounding(place, value) for value in values]
                found[self.schema.index_of[column.name]] = Markers(values, steps)
        return found

    def filled(self, filling: Filling) -> list[pa.Table]:
        batches = []
        for block, tables in self._filled_blocks(filling):
            batches.append([self._file.with_kept(block, self._file.typed(block, each)) for each in tables])
            if len(batches) == 1:
                nbytes = batches[0][0].nbytes * filling.n * self.rows // max(len(block.table), 1)
                check_fits(nbytes, "the result", _SMALLER)
        # Only whether a column may hold gaps can differ. The batches become chunks, and are not copied.
        return [pa.concat_tables(each, promote_options="default") for each in zip(*batches, strict=True)]

    def save(self, paths: Sequence[Path], filling: Filling) -> None:
        check_outputs(paths, self._file.path)
        check_holds(paths, self._file)
        self.save_copies(paths, filling)

    def save_copies(self, paths: Sequence[Path], filling: Filling) -> GapCounts:
        """To paths that have been checked. The gaps that are left are counted in the first file."""
        counts = np.zeros((2, len(self.names)), np.int64)

        def write_copies(block: Block, tables: Iterator[pa.Table]) -> None:
            for write, table in zip(writers, tables, strict=True):
                write(block, table)
                if write is writers[0]:
                    counts[:] += open_counts(block.table, table), gap_counts(table)

        # All are whole before any replaces an old file, or a failure would leave draws of two runs.
        with contextlib.ExitStack() as replacements, contextlib.ExitStack() as stack:
            writers = [stack.enter_context(writing(path, self._file, replacements)) for path in paths]
            start = stack.enter_context(write_behind()) if self._overlaps(filling) else operator.call
            for block, tables in stack.enter_context(contextlib.closing(self._filled_blocks(filling))):
                start(partial(write_copies, block, tables))
        return GapCounts(*counts.tolist())

    def save_stacked(self, path: Path, filling: Filling) -> GapCounts:
        """The rows with their gaps, and then each filled copy, in one file."""
        stacked, counts = StackedFile(self._file, filling.n), np.zeros((2, len(self.names)), np.int64)
        for block, tables in self._filled_blocks(filling):
            for number, table in enumerate(tables, 1):
                if number == 1:
                    counts += open_counts(block.table, table), gap_counts(table)
                stacked.add(number, block, table)
        stacked.warn_of_limits()
        with writing(path, stacked) as write:
            for block in stacked.blocks():
                write(block, block.table)
        return GapCounts(*counts.tolist())

    def _filled_blocks(self, filling: Filling) -> Generator[tuple[Block, Iterator[pa.Table]], None, None]:
        types = Reconciled(self._file, self.batches(), self.schema, filling)

        def tables() -> Iterator[tuple[Block, FrameTable]]:
            start = 0
            for block in self._file.blocks():
                rows = range(start, start := start + len(block.table))
                yield block, self._noted(FrameTable(block.table, None, rows), types.schema)

        for block, table in read_ahead(tables()) if self._overlaps(filling) else tables():
            yield block, map(partial(types.conform, block.table), table.filled(filling))
        self._warn()

    def _overlaps(self, filling: Filling) -> bool:
        """Only for one copy, and where the reading is all in Arrow."""
        return filling.n == 1 and isinstance(self._file, ParquetFile) and native_threads() > 1

    def _noted(self, batch: FrameTable, schema: Schema) -> FrameTable:
        """The batch under the schema. Its unseen categories are kept for one warning after the last batch."""
        table = batch.under(schema)
        for name, labels in table.unseen().items():
            self._unseen[name] = list(dict.fromkeys(self._unseen.get(name, []) + labels))[:MOST_CATEGORIES]
        return table

    def _warn(self) -> None:
        if not self._warned:  # a report makes several passes
            self._warned = True
            warn_of_unseen(self._unseen)


def _without_nested(batch: pa.Table) -> pa.Table:
    """Lists and structs are never modelled, and may be most of a file."""
    nested = [place for place, type in enumerate(batch.schema.types) if pa.types.is_nested(type)]
    return Frame(batch).replace(dict.fromkeys(nested, opaque(len(batch))))
