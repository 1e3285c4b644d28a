"""The first pass over a text: which rows are empty, and the cells that formats are inferred from."""

from collections import deque
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..options import ReadOptions
from ..strings import TEXT, join, shapes_of, together
from .columns import are_gaps, normalised
from .dates import looks_dated
from .grid import Grid

TOP_ROWS = 3  # are in every sample, since they may hold labels
_LAST_ROWS, _REST_BYTES = 30, 8
_MOST_SHAPES = 1000
# A shape and a date's start are given by their hashes, which are the same in every block. 0 is none.
_LOOKS = np.dtype([("shape", np.int64), ("start", np.int64), ("blank", bool), ("gap", bool)], align=True)


def sample_cells(columns: int) -> int:
    """How many of each column's observed cells are sampled."""
    return min(max(2**21 // columns, 1000), 10_000)


class Row(NamedTuple):
    number: int
    raw: pa.Array
    after_blank: bool  # whether a blank line lies above it, which is no row


class Scan:
    """Takes the rows below the header, a block at a time, and counts them from 0.

    Attributes:
        used: How many rows are not empty.
        last: The last of those, enough for any summary.
        first_empty: The first empty row, or -1.
    """

    def __init__(self, width: int, options: ReadOptions) -> None:
        self.samples = [ColumnSample(sample_cells(width)) for _ in range(width)]
        self.used, self.first_empty = 0, -1
        self._last_rows = max(_LAST_ROWS, (options.summary_rows or 0) + 1)
        self.last = deque[Row](maxlen=self._last_rows)
        self._options, self._random, self._seen = options, np.random.default_rng(0), 0
        self._rest = b""  # the start of the text after the last row

    def add(self, grid: Grid) -> None:
        rows = np.arange(self._seen, self._seen + len(grid.edges))
        if not len(rows):
            self._rest = (self._rest + grid.text)[:_REST_BYTES]
            return
        keys, used = self._random.random(len(rows)) * (rows >= TOP_ROWS), np.zeros(len(rows), bool)
        raws = grid.raws(range(len(self.samples)))
        for sample, raw, looks in zip(self.samples, raws, together(self._looks, raws), strict=True):
            used |= ~looks["blank"]
            sample.add(rows, keys, raw, looks)
        if self.first_empty < 0 and not used.all():
            self.first_empty = int(rows[used.argmin()])
        for row in np.flatnonzero(used)[-self._last_rows :]:
            start = grid.edges[row, 0]
            between = (
                grid.text[grid.edges[row - 1, -1] - 1 : start] if row else self._rest + grid.text[:start]
            )
            self.last.append(Row(int(rows[row]), grid.raw_row(row), len(between.splitlines()) > 1))
        self._rest = grid.text[grid.edges[-1, -1] - 1 :][:_REST_BYTES]
        self.used += int(used.sum())
        self._seen += len(rows)

    def _looks(self, raw: pa.Array) -> np.ndarray:
        cells, looks = normalised(raw), np.zeros(len(raw), _LOOKS)
        shapes = shapes_of(cells)
        if self._options.na:  # or -99.9 would stand for -12.5
            shapes = pc.if_else(are_gaps(cells, self._options, in_text=True), join(" ", cells), shapes)
        shapes = shapes.dictionary_encode()
        distinct, indices = shapes.dictionary, shapes.indices.to_numpy()
        looks["shape"], looks["blank"] = _hashes(shapes), pc.binary_length(cells).to_numpy() == 0
        # The usual markers have no digits, and the others have been given shapes of their own.
        looks["gap"] = np.asarray(are_gaps(pc.ascii_ltrim(distinct, " "), self._options, False))[indices]
        if (dated := np.asarray(looks_dated(distinct))[indices]).any():
            # One 31 may be all that tells the day from the month.
            starts = pc.utf8_slice_codeunits(cells.filter(pa.array(dated)), 0, 5)
            looks["start"][dated] = _hashes(starts.dictionary_encode())
        return looks


def _hashes(cells: pa.DictionaryArray) -> np.ndarray:
    return np.fromiter(map(hash, cells.dictionary.to_pylist()), np.int64)[cells.indices.to_numpy()]


class ColumnSample:
    """A reservoir sample of a column's observed cells, and the first cell of each shape, however rare.

    The reservoir shows what is usual. The others make a format fit every cell, or find one that none fits.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._rows, self._keys, self._raw = np.empty(0, int), np.empty(0), pa.nulls(0, TEXT)
        self._shapes: set[int] = set()

    def add(self, rows: np.ndarray, keys: np.ndarray, raw: pa.Array, looks: np.ndarray) -> None:
        """`keys` are uniform, and the least are kept. A new shape gets the key -1, and a place of its own."""
        forced = self._firsts(looks["shape"])
        if looks["start"].any():
            forced += self._firsts(looks["start"])
        drawn = (keys < (self._keys.max() if len(self._keys) == self._size else 1)) & ~looks["gap"]
        self._size += len(forced)
        places = np.concatenate([np.flatnonzero(drawn), np.array(forced, int)])
        keys = np.concatenate([self._keys, keys[drawn], np.full(len(forced), -1)])
        self._rows = np.concatenate([self._rows, rows[places]])
        self._keys, self._raw = keys, pa.concat_arrays([self._raw, raw.take(places)])
        if len(keys) > self._size:
            kept = keys.argpartition(self._size)[: self._size]
            self._rows, self._keys, self._raw = self._rows[kept], keys[kept], self._raw.take(kept)

    def above(self, row: int) -> tuple[np.ndarray, pa.Array]:
        """The rows and their cells in the file's order, with their quotes and padding."""
        rows, places = np.unique(self._rows, return_index=True)
        return rows[rows < row], self._raw.take(places[rows < row])

    def _firsts(self, shapes: np.ndarray) -> list[int]:
        """The place of the first cell of each shape that has not been seen."""
        if len(self._shapes) >= _MOST_SHAPES:
            return []
        distinct, places = np.unique(shapes, return_index=True)
        order = places.argsort()[:_MOST_SHAPES]
        firsts = zip(places[order].tolist(), distinct[order].tolist(), strict=True)
        new = [place for place, shape in firsts if shape not in self._shapes]
        self._shapes.update(shapes[new].tolist())
        return new
