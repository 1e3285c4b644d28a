"""X as a model's methods go through it: a chunk of rows at a time, wherever it is kept."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from ..data.memory import CPU, check_fits
from ..data.schema import MOST_CATEGORIES, Label, Name, Schema
from ..data.stream import Stream, batch_rows
from ..data.table import Array, Table
from ..io.npy import NpyWriter
from ..io.outputs import check_outputs, check_outside, new_file
from .inputs import batches_of, modelled_places, open_input, read_as, table_under, warn_of_unseen

if TYPE_CHECKING:
    import pyarrow as pa

    from ..io import File, Part

LEAST_CHUNK_ROWS = 2048
_SMALLER = "Write it to a file with impute(X, out=path) or the command line, or pass fewer rows at a time"


@dataclass(frozen=True)
class Filling:
    """`cells(values, first_row)` gives a chunk of each of `n` results, with the result's number."""

    cells: Callable[[Tensor, int], Iterable[tuple[int, Tensor]]]
    n: int = 1
    every_cell: bool = False  # or only the gaps
    large_chunks: bool = False  # where a row costs so little that a call's own cost would show


@dataclass(frozen=True)
class GapCounts:
    """By column."""

    before: list[int]
    after: list[int]


class Rows:
    """Chunks are sized for the `worker`, the model's device. `show` is told the share of each pass done."""

    def __init__(
        self,
        X: Any,
        mask: Any,
        schema: Schema,
        worker: torch.device = CPU,
        show: Callable[[float], None] = lambda share: None,
    ) -> None:
        self._opened, self._worker, self._show = open_input(X, mask), worker, show
        self.schema, self.rows = schema, self._opened.rows
        self.device = self._opened.device if isinstance(self._opened, Table) else CPU
        self._places = modelled_places(self._opened, schema)
        self._whole: Table | None = None
        self._unseen: dict[Name, list[Label]] = {}
        self._warned = False

    def chunks(self, step: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """As `Table.chunks`, and of at most `step` rows."""
        if isinstance(self._opened, Stream):
            for table in batches_of(self._opened, self.schema):
                yield from self._chunks(self._noted(table), step)
            self._warn()
        else:
            yield from self._chunks(self._table(self._opened), step)

    def like(self, result: Tensor) -> Array:
        """A result that is no table, in the input's library and on its device."""
        return self._opened.like(result) if isinstance(self._opened, Table) else result.cpu().numpy()

    def filled(self, filling: Filling) -> list[Any]:
        """In X's container, which for a path is Arrow's."""
        if not isinstance(self._opened, Stream):
            return list(self._fill(self._table(self._opened), filling))
        import pyarrow as pa

        results: list[list[pa.Table]] = [[] for _ in range(filling.n)]
        for index, (part, tables) in enumerate(self._filled_parts(self._file(), filling)):
            for batches, table in zip(results, tables, strict=True):
                batches.append(table)
            if index == 0:
                check_fits(
                    table.nbytes * filling.n * self.rows // max(len(part.table), 1), "the result", _SMALLER
                )
        # Only whether a column may hold gaps can differ. The batches become chunks, and are not copied.
        return [pa.concat_tables(batches, promote_options="default") for batches in results]

    def save(self, path: Path, filling: Filling) -> None:
        if isinstance(self._opened, Stream):
            self.save_files([path], filling)
            return
        if not isinstance(self._opened, Table):
            raise TypeError(
                "out= is for an array or a path. For a data frame, leave it out and write the "
                "result, as with to_parquet"
            )
        if path.suffix.lower() != ".npy":
            raise ValueError(f"out must end in .npy when X is an array, but is {path}")
        check_outputs([path])
        with new_file(path) as file, contextlib.closing(NpyWriter(file)) as writer:
            for table in batches_of(self._opened, self.schema):
                table.find_unseen()
                writer.write(_as_numpy(*self._fill(self._noted(table), filling)))
            self._warn()

    def save_files(self, paths: Sequence[Path], filling: Filling) -> GapCounts:
        """X is a file, and each result goes to one. The gaps that are left are counted in the first."""
        from ..io import writing
        from ..io.base import gap_counts

        source = self._file()
        check_outputs(paths)
        check_outside(paths, source.path)
        counts = np.zeros((2, len(source.schema)), np.int64)
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(writing(path, source)) for path in paths]
            for part, tables in self._filled_parts(source, filling):
                for write, table in zip(writers, tables, strict=True):
                    write(part, table)
                    if write is writers[0]:
                        counts += gap_counts(part.table), gap_counts(table)
        return GapCounts(*counts.tolist())

    def _file(self) -> "File":
        return cast("File", self._opened)

    def _table(self, opened: Any) -> Table:
        self._whole = self._whole or read_as(opened, self.schema)
        return self._whole

    def _chunks(self, table: Table, step: int | None) -> Iterator[tuple[slice, Tensor]]:
        first = table.first_row
        for rows in table.slices(LEAST_CHUNK_ROWS, step, self._worker):
            yield slice(first + rows.start, first + rows.stop), table.read(rows)
            self._show((first + rows.stop) / self.rows)

    def _fill(self, table: Table, filling: Filling) -> Iterator[Any]:
        results, large = table.copies(filling.n), filling.large_chunks and self._worker == CPU
        for rows, values in self._chunks(table, batch_rows(table.columns) if large else None):
            where = None if filling.every_cell else values.isnan()
            own = slice(rows.start - table.first_row, rows.stop - table.first_row)
            for index, cells in filling.cells(values, rows.start):
                table.write(results[index], own, cells, where)
        while results:
            yield table.finish(results.pop(0), filling.every_cell)

    def _filled_parts(
        self, source: "File", filling: Filling
    ) -> Iterator[tuple["Part", Iterator["pa.Table"]]]:
        from ..data.frames.frame import Source
        from .reconciliation import Reconciled

        settled, rows = Reconciled(source, self.schema, self._places, filling.every_cell), range(0)
        for part in source.parts():
            rows = range(rows.stop, rows.stop + len(part.table))
            results: Iterable[pa.Table] = [part.table] * filling.n
            if rows:
                table = table_under(Source(part.table, None, rows), settled.schema)
                results = self._fill(self._noted(table), filling)
            yield part, map(partial(settled.conform, part.table), results)
        self._warn()

    def _noted(self, table: Table) -> Table:
        for name, labels in table.unseen.items():
            self._unseen[name] = list(dict.fromkeys(self._unseen.get(name, []) + labels))[:MOST_CATEGORIES]
        return table

    def _warn(self) -> None:
        """Once, for all the batches."""
        if not self._warned:
            self._warned = True
            warn_of_unseen(self._unseen)


def _as_numpy(result: Array) -> np.ndarray:
    if isinstance(result, Tensor):  # NumPy has no bfloat16
        return (result.float() if result.dtype == torch.bfloat16 else result).cpu().numpy()
    return np.ma.filled(result, np.nan)
