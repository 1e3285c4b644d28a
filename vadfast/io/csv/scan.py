"""The first pass over a text: which rows are data, and the cells that formats are inferred from."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..options import ReadOptions
from ..strings import TEXT, join, matches, share
from .columns import are_gaps, normalised
from .dates import looks_dated
from .grid import Grid

_TOTAL = r"(?i)^(?:(?:grand )?totals?|sum):?$"
_MOST_SHAPES = 1000


def sample_cells(columns: int) -> int:
    """How many of each column's observed cells are sampled."""
    return min(max(2**21 // columns, 1000), 10_000)


class Scan:
    """Takes the rows below the header, a block at a time, and counts them from 0."""

    def __init__(self, width: int, options: ReadOptions) -> None:
        self.samples = [ColumnSample(sample_cells(width), options) for _ in range(width)]
        self._random = np.random.default_rng(0)
        self._seen, self._used, self._empty_line = 0, 0, 0
        self._last_used: list[int] = []  # the last two rows that are not empty
        self._total: tuple[int, int] | None = None  # the row and line of the first that starts with Total

    def add(self, grid: Grid) -> None:
        rows = np.arange(self._seen, self._seen + len(grid.edges))
        if not len(rows):
            return
        keys, used = self._random.random(len(rows)), np.zeros(len(rows), bool)
        for place, sample in enumerate(self.samples):
            raw = grid.raw(place)
            cells = normalised(raw)
            if place == 0 and not self._total and len(totals := np.flatnonzero(matches(cells, _TOTAL))):
                self._total = rows[totals[0]], grid.line_of(totals[0])
            used |= np.asarray(pc.not_equal(cells, ""))
            sample.add(rows, keys, raw, cells)
        if not self._empty_line and not used.all():
            self._empty_line = grid.line_of(int(used.argmin()))
        self._last_used = [*self._last_used, *rows[used][-2:]][-2:]
        self._used += int(used.sum())
        self._seen += len(rows)

    def data_rows(self) -> int:
        """The number of rows, less the empty ones and the totals that spreadsheets leave at the bottom."""
        if not self._used:
            raise ValueError("it has a header but no rows")
        used, last = self._used, self._last_used[-1]
        if used > 2 and self._total and self._total[0] == last:
            warn(f"line {self._total[1]} holds totals, so it is left as it is")
            used, last = used - 1, self._last_used[0]
        if empty := last + 1 - used:
            warn(
                f"{empty} empty row(s) inside the table, from line {self._empty_line}, are "
                "filled like any others; delete any that are spacers, and any notes below the table"
            )
        return int(last) + 1


class ColumnSample:
    """A reservoir sample of a column's observed cells, and the first cell of each shape, however rare.

    The reservoir shows what is usual. The others make a format fit every cell, or find one that none fits.
    """

    def __init__(self, size: int, options: ReadOptions) -> None:
        self._size, self._options = size, options
        self._rows, self._keys, self._raw = np.empty(0, int), np.empty(0), pa.array([], TEXT)
        self._shapes: set[str] = set()
        self._dated = False

    def add(self, rows: np.ndarray, keys: np.ndarray, raw: pa.Array, cells: pa.Array) -> None:
        """`keys` are uniform, and the least are kept. A new shape gets the key -1, and a place of its own."""
        forced = self._new_shapes(cells) if len(self._shapes) < _MOST_SHAPES else np.empty(0, int)
        drawn = np.flatnonzero(keys < (self._keys.max() if len(self._keys) == self._size else 1))
        drawn = drawn[~np.asarray(are_gaps(cells.take(drawn), self._options, in_text=False))]
        self._size += len(forced)
        places = np.append(drawn, forced)
        keys = np.concatenate([self._keys, keys[drawn], np.full(len(forced), -1)])
        kept = keys.argsort()[: self._size]
        self._rows, self._keys = np.append(self._rows, rows[places])[kept], keys[kept]
        self._raw = pa.concat_arrays([self._raw, raw.take(places)]).take(kept)

    def raw(self, data_rows: int) -> pa.Array:
        """The cells in the file's order, with their quotes and padding."""
        rows, places = np.unique(self._rows, return_index=True)
        return self._raw.take(places[rows < data_rows])

    def _new_shapes(self, cells: pa.Array) -> np.ndarray:
        """The place of the first cell of each shape that has not been seen."""
        shapes = _shapes(cells)
        if self._options.na:  # or -99.9 would stand for -12.5
            shapes = pc.if_else(are_gaps(cells, self._options, in_text=True), join(" ", cells), shapes)
        new = self._firsts(shapes)
        self._dated = self._dated or (len(new) > 0 and share(looks_dated(cells.take(new))) > 0)
        # One 31 may be all that tells the day from the month.
        return np.append(new, self._firsts(pc.utf8_slice_codeunits(cells, 0, 5))) if self._dated else new

    def _firsts(self, shapes: pa.Array) -> np.ndarray:
        new = set(shapes.unique()[:_MOST_SHAPES].to_pylist()) - self._shapes
        self._shapes |= new
        return pc.index_in(pa.array(new, TEXT), shapes).to_numpy() if new else np.empty(0, int)


def _shapes(cells: pa.Array) -> pa.Array:
    """Every digit becomes 1, except a 0 that leads a run of them."""
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    text = np.frombuffer(data or b"", np.uint8)[: starts[-1]]
    digit = text - np.uint8(ord("0")) < 10
    follows = np.append(False, digit)
    follows[starts] = False
    shapes = np.where(digit & (follows[:-1] | (text != ord("0"))), np.uint8(ord("1")), text)
    return pa.LargeStringArray.from_buffers(len(cells), pa.py_buffer(starts), pa.py_buffer(shapes))
