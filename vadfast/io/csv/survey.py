"""What one pass over a text finds: which rows are data, and the cells that spellings are learned from."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..options import Options
from ..strings import TEXT, join, matches, share
from .columns import are_gaps, tidied
from .dates import looks_dated
from .grid import Grid, unquoted

_TOTAL = r"(?i)^(?:(?:grand )?totals?|sum):?$"
_MOST_SHAPES = 1000


def sample_cells(columns: int) -> int:
    """How many of each column's observed cells are sampled."""
    return min(max(2**21 // columns, 1000), 10_000)


class Survey:
    """Rows are counted from the header, or from the first if there is none."""

    def __init__(self, width: int, options: Options) -> None:
        self.header = [""] * width
        self.samples = [Sample(sample_cells(width), options) for _ in range(width)]
        self._first, self._seen, self._used = int(options.header), 0, 0
        self._random = np.random.default_rng(0)
        self._last_used: list[int] = []  # the last two rows that are not empty
        self._total: tuple[int, int] | None = None  # the row and line of the first that starts with Total
        self._empty_line = 0

    def see(self, grid: Grid) -> None:
        rows = np.arange(self._seen, self._seen + len(grid.edges))
        if not len(rows):
            return
        lots, used = self._random.random(len(rows)), np.zeros(len(rows), bool)
        skip = int(rows[0] < self._first)
        for place, sample in enumerate(self.samples):
            typed = grid.typed(place)
            cells = tidied(unquoted(typed))
            if skip:
                self.header[place] = cells[0].as_py()
            if (
                place == 0
                and not self._total
                and len(totals := np.flatnonzero(matches(cells, _TOTAL)[skip:]))
            ):
                self._total = rows[skip + totals[0]], grid.line_of(skip + totals[0])
            used |= np.asarray(pc.not_equal(cells, ""))
            sample.see(rows[skip:], lots[skip:], typed[skip:], cells[skip:])
        if not self._empty_line and not used[skip:].all():
            self._empty_line = grid.line_of(skip + int(used[skip:].argmin()))
        self._last_used = [*self._last_used, *rows[skip:][used[skip:]][-2:]][-2:]
        self._used += int(used[skip:].sum())
        self._seen += len(rows)

    def data_rows(self) -> range:
        """All but the header, and the empty rows and totals that spreadsheets leave at the bottom."""
        if not self._used:
            raise ValueError("it has a header but no rows")
        used, last = self._used, self._last_used[-1]
        if used > 2 and self._total and self._total[0] == last:
            warn(f"line {self._total[1]} holds totals, so it is left as it is")
            used, last = used - 1, self._last_used[0]
        rows = range(self._first, last + 1)
        if len(rows) > used:
            warn(
                f"{len(rows) - used} empty row(s) inside the table, from line {self._empty_line}, are "
                "filled like any others; delete any that are spacers, and any notes below the table"
            )
        return rows


class Sample:
    """Observed cells from all over a column, and one cell of each shape, however rare.

    The first show what is usual. The others make a spelling fit every cell, or find the cell that none fits.
    """

    def __init__(self, size: int, options: Options) -> None:
        self._size, self._options = size, options
        self._rows, self._lots, self._typed = np.empty(0, int), np.empty(0), pa.array([], TEXT)
        self._shapes: dict[str, tuple[int, str]] = {}
        self._dated = False

    def see(self, rows: np.ndarray, lots: np.ndarray, typed: pa.Array, cells: pa.Array) -> None:
        """The cells with the least `lots` are kept."""
        if not len(rows):
            return
        hopeful = np.flatnonzero(lots < (self._lots.max() if len(self._lots) == self._size else 1))
        hopeful = hopeful[~np.asarray(are_gaps(cells.take(hopeful), self._options, in_text=False))]
        lots = np.append(self._lots, lots[hopeful])
        kept = lots.argsort()[: self._size]
        self._rows, self._lots = np.append(self._rows, rows[hopeful])[kept], lots[kept]
        self._typed = pa.concat_arrays([self._typed, typed.take(hopeful)]).take(kept)

        if len(self._shapes) < _MOST_SHAPES:
            shapes = _shapes(cells)
            if self._options.na:  # or -99.9 would stand for -12.5
                shapes = pc.if_else(are_gaps(cells, self._options, in_text=True), join(" ", cells), shapes)
            new = self._note(shapes, rows, typed)
            self._dated = self._dated or (len(new) > 0 and share(looks_dated(cells.take(new))) > 0)
            if self._dated:  # one 31 may be all that tells the day from the month
                self._note(pc.utf8_slice_codeunits(cells, 0, 5), rows, typed)

    def typed(self, among: range) -> pa.Array:
        """In the file's order, with their quotes and padding."""
        rows = np.append(self._rows, [row for row, _ in self._shapes.values()]).astype(int)
        typed = pa.concat_arrays([self._typed, pa.array([cell for _, cell in self._shapes.values()], TEXT)])
        rows, places = np.unique(rows, return_index=True)
        return typed.take(places[rows < among.stop])

    def _note(self, shapes: pa.Array, rows: np.ndarray, typed: pa.Array) -> list[int]:
        """Keeps the first cell of each new shape, and gives their places."""
        encoded = shapes.dictionary_encode()
        # Codes are handed out in order, so a shape first occurs where their running maximum rises.
        firsts = np.maximum.accumulate(encoded.indices.to_numpy()).searchsorted(
            np.arange(len(encoded.dictionary))
        )
        new = []
        for shape, place in zip(encoded.dictionary[:_MOST_SHAPES].to_pylist(), firsts, strict=False):
            if shape not in self._shapes:
                self._shapes[shape] = rows[place], typed[place].as_py()
                new.append(place)
        return new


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
