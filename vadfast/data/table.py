"""The interface to whatever a user passes as X. `vadfast.sources` has a class for each kind of input.

A `Source` gives its rows in batches, wherever they are kept. A `Table` is a source that is in memory, so
any of its rows can be read at any time. Each batch of a source is a table.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import numpy as np

from .arrays import Array, to_numpy
from .batches import batch_rows
from .limits import NO_LIMITS, Limits
from .notices import UnseenCategoryWarning, terms, warn
from .schema import MOST_COLUMNS, Column, Label, Name, Schema, listed
from .subsample import Sampler

Worker = Any  # the device that will work on the rows, or None for the table's own
Chunks = Iterator[tuple[slice, Array]]
FRAME_CONTAINERS = ("pandas", "polars", "pyarrow")
CONTAINERS = (
    *(f"{library}.float{bits}" for library in ("numpy", "torch") for bits in (16, 32, 64)),
    "torch.bfloat16",
    *FRAME_CONTAINERS,
)
MASK_SENSE = "mask is true where a cell is observed"


# Each call to a model has a fixed cost, so its chunks have at least this many rows.
LEAST_CHUNK_ROWS = 2048
# So few cells are read at once that the float64 working copies stay in cache.
_CHUNK_CELLS = 1 << 17
# A chunk costs a GPU hundreds of launches whatever its size. A row's latents and activations take memory
# however few its columns, so the rows have a limit too.
_GPU_CHUNK_CELLS, _GPU_CHUNK_ROWS = 1 << 23, 1 << 18


class Filling(NamedTuple):
    """How a model fills `n` copies of a source, a chunk of rows at a time."""

    # From a chunk and the position of its first row, it gives each copy's index and values.
    cells: Callable[[Array, int], Iterable[tuple[int, Array]]]
    chunk_rows: int
    n: int = 1
    every_cell: bool = False  # or only the gaps
    columns: frozenset[Name] | None = None  # the only ones that are filled, or None for all
    show: Callable[[int], None] = lambda rows: None  # it is told how many rows are done

    def fills(self, column: Column) -> bool:
        return self.columns is None or column.name in self.columns


class Markers(NamedTuple):
    """The values that mark a gap in one column of a file."""

    values: np.ndarray
    steps: list[float]  # to which the file rounds a fill near each, or 0


class Source(Protocol):
    """X with its mask. It refers to the user's own data, and never changes them.

    Attributes:
        names: Those of all its columns. An array's are their positions, and it is not `named`.
        schema: The one that it is read under. `read_as` sets it, and `chunks`, `filled` and `save` need it.
    """

    rows: int
    names: Sequence[Name]
    named: bool = True
    device: Any = "cpu"
    schema: Schema

    def batches(self) -> Iterator["Table"]:
        """All the rows in order, in tables of bounded size."""

    def whole(self) -> "Table":
        """All the rows in one table."""

    def codes(self, place: int) -> np.ndarray:
        """int64 `[rows]`: a number from 0 up for each value of one of X's columns, and -1 in its gaps."""

    def subsample(self, sampler: Sampler) -> "Table":
        """The rows that `sampler` picks once it has been shown every column."""

    def read_as(self, schema: Schema) -> Self:
        """The source as a model with this schema reads it, which warns once of any unseen categories."""

    def chunks(self, least_rows: int = 1, worker: Worker = None, step: int | None = None) -> Chunks:
        """Each chunk's rows in X, and its values as `Table.read` gives them. `Table.slices` sizes it."""

    def limits(self) -> Limits:
        """Its cells that are detection limits. `chunks` has gaps there, and `filled` fills them."""
        return NO_LIMITS

    def markers(self) -> dict[int, Markers]:
        """By place in a row, for the columns of numbers and dates that have any."""
        return {}

    def filled(self, filling: Filling) -> Iterable[Any]:
        """The filled copies, in X's container. For a file that is an Arrow table."""

    def save(self, paths: Sequence[Path], filling: Filling) -> Any:
        """Writes each filled copy to its file, atomically and a batch at a time."""

    @property
    def like(self) -> Callable[[Array], Array]:
        """Puts a result that is not a table in X's library and on its device. It does not keep X alive."""
        return to_numpy


class Table(Source, Protocol):
    """A source in memory.

    Attributes:
        container: The one of CONTAINERS that results come in.
        positions: Where its rows are in X, of which it may be a batch or a subsample.
    """

    container: str
    positions: range | np.ndarray

    def take(self, rows: range | np.ndarray) -> Self:
        """Some rows of the whole of X, as a table of their own."""

    def gaps(self, place: int) -> np.ndarray:
        """bool `[rows]`, true at the gaps of one of X's columns."""

    def hashes(self, place: int) -> np.ndarray:
        """float64 `[rows]`: as `codes`, but alike in all the batches of one process, and NaN in the gaps."""

    def clock_offsets(self, place: int, column: Column) -> np.ndarray:
        """float64 `[rows]` the seconds by which `read` has one of X's columns of datetimes ahead of UTC."""
        return np.zeros(self.rows)

    def describe(self, place: int, kind: str | None) -> tuple[Column, str]:
        """A column of the given kind or an inferred one, and the reason if it is passed through unasked."""

    def under(self, schema: Schema) -> Self:
        """As `read_as`, without the warning."""

    def unseen(self) -> dict[Name, list[Label]]:
        """By column, the categories that the schema lacks. They are read as gaps, but never filled."""

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Array:
        """A float64 copy of the columns of `schema.modelled`, with categories as codes and NaN in gaps."""

    def with_columns(self, columns: Mapping[int, np.ndarray]) -> Self:
        """A table that reads other values in these columns of a row. Only one that has `limits` is asked."""
        return self

    def _copies(self, n: int) -> list[Array]:
        """Copies of the values, for `_write` to fill."""

    def _view(self, rows: slice) -> Array:
        """As `read`, for one who will not change it."""
        return self.read(rows)

    def _results(self, rows: slice, filling: Filling) -> Iterable[tuple[int, Array]]:
        """Each copy's index and values, for these rows."""
        return filling.cells(self._view(rows), self.positions[rows.start])

    def _write(self, target: Array, rows: slice, values: Array, filling: Filling) -> None:
        """Puts values of the form that `read` gives into a copy."""

    def _finish(self, result: Array, filling: Filling) -> Any:
        """A filled copy in X's container."""

    @property
    def columns(self) -> int:
        """How many are modelled."""
        return len(self.schema.modelled)

    def batches(self) -> Iterator[Self]:
        step = batch_rows(len(self.names))
        return (self.take(range(self.rows)[start : start + step]) for start in range(0, self.rows, step))

    def whole(self) -> Self:
        return self

    def read_as(self, schema: Schema) -> Self:
        table = self.under(schema)
        warn_of_unseen(table.unseen())
        return table

    def slices(self, least_rows: int = 1, step: int | None = None, worker: Worker = None) -> list[slice]:
        """Of `step` rows, or else of a size that suits the worker."""
        step = step or max(least_rows, usual_chunk_rows(self.columns, worker or self.device))
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def chunks(self, least_rows: int = 1, worker: Worker = None, step: int | None = None) -> Chunks:
        # A batch counts its rows as X does, and a subsample counts its own from 0.
        first = self.positions.start if isinstance(self.positions, range) else 0
        for rows in self.slices(least_rows, step, worker):
            yield slice(first + rows.start, first + rows.stop), self.read(rows)

    def filled(self, filling: Filling) -> Iterator[Any]:
        """The model's work is done at once. Each copy is put in X's container when it is asked for."""
        results = self._copies(filling.n)
        for rows in self.slices(step=filling.chunk_rows):
            for index, cells in self._results(rows, filling):
                self._write(results[index], rows, cells, filling)
            filling.show(self.positions[rows.start] + rows.stop - rows.start)
        # Each copy is freed as soon as it has been converted.
        return (self._finish(results.pop(0), filling) for _ in range(filling.n))


def usual_chunk_rows(columns: int, worker: Worker) -> int:
    if str(worker) != "cpu":
        return min(_GPU_CHUNK_CELLS // columns, _GPU_CHUNK_ROWS)
    return _CHUNK_CELLS // columns


def is_frame(data: Any) -> bool:
    return hasattr(type(data), "columns")  # of the type, since a lazy frame would compute them


def is_gap(value: Any) -> bool:
    """Whether one object is any library's mark of a missing value."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def check_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"{terms().table} has shape {shape}; pass at least one row and one column")
    if shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"{terms().table} has {shape[1]:,} columns, and the limit is {MOST_COLUMNS:,}. Transpose it if "
            "its columns are the cases; otherwise model groups of related columns apart"
        )


def refuse_cell(value: float, row: int, column: Name) -> NoReturn:
    place = f"row {row}, column {column!r}"
    if np.isnan(value):
        raise ValueError(f"X is NaN at {place}, where mask is true. Is the mask flipped? {MASK_SENSE}")
    raise ValueError(f"{terms().table} is {value} at {place}; {terms().mark_gap} if it is missing")


def warn_of_unseen(unseen: Mapping[Name, list[Label]]) -> None:
    if which := "; ".join(f"{listed(labels, 5)} in column {name!r}" for name, labels in unseen.items()):
        warn(
            f"{terms().table} has categories that training did not: {which}. The model treats those cells "
            "as missing, and impute and draw keep them as they are",
            UnseenCategoryWarning,
        )
