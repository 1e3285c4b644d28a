"""The cells of a delimited text, and where each lies in it.

Gaps are filled by splicing into the text itself. That keeps every other byte, so quoting, padding, line ends
and empty rows need no rules of their own.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..strings import TEXT, commonest, extracted, join, matches, share
from .layout import Layout

_CR, _LF = b"\r\n"
_LINE = re.compile(rb"[^\r\n]*")


@dataclass(frozen=True)
class Grid:
    """Whole rows of UTF-8 text.

    Attributes:
        edges: `[rows, columns + 1]`. Cell j is the bytes from edge j up to one before edge j + 1.
    """

    text: bytes
    edges: np.ndarray
    first_line: int

    def keep(self, rows: slice) -> "Grid":
        """Without the other rows. They stay in the text."""
        return replace(self, edges=self.edges[rows])

    def line(self, position: int) -> int:
        return self.first_line + len(self.text[:position].splitlines())

    def line_of(self, row: int) -> int:
        return self.line(self.edges[row, 0])

    def raw(self, column: int) -> pa.Array:
        """A column's cells with their quotes."""
        return self._cut(self.edges[:, column : column + 2] - [0, 1])

    def raw_row(self, row: int) -> pa.Array:
        return self._cut(np.stack([self.edges[row, :-1], self.edges[row, 1:] - 1], axis=1))

    def spliced(self, fills: Mapping[int, pa.Array]) -> bytes:
        """The text with cells replaced. `fills` has the new cells by column, null where the old ones stay."""
        spans, cells = [np.array([[len(self.text)] * 2])], [pa.array([""], TEXT)]
        for column, fill in fills.items():
            spans.append(self.edges[np.asarray(fill.is_valid()), column : column + 2] - [0, 1])
            cells.append(fill.drop_null())
        bounds = np.concatenate(spans)
        order = np.roll(np.arange(len(bounds)), -1)  # the end of the text stays behind an empty last cell
        order = order[bounds[order, 0].argsort(kind="stable")]
        between = self._cut(np.append(0, bounds[order])[:-1])
        return concatenated(join(between, pa.concat_arrays(cells).take(order)))

    def _cut(self, spans: np.ndarray) -> pa.Array:
        """The text between each pair of positions."""
        offsets = np.append(0, spans).astype(np.int64, copy=False)
        pieces = pa.LargeStringArray.from_buffers(spans.size, pa.py_buffer(offsets), pa.py_buffer(self.text))
        return pieces.take(np.arange(1, spans.size, 2))


def find_grid(text: bytes, layout: Layout, first_line: int, goes_on: bool) -> Grid:
    """If the file `goes_on`, the last row is left out of the grid's text: it may end in an open quote."""
    delimiter, width = layout.delimiter, layout.width
    starts, firsts, widths = _split(text, delimiter)
    if goes_on:
        text, firsts, widths = text[: starts[firsts[-1]]], firsts[:-1], widths[:-1]
    edges = starts[firsts[widths == width, None] + np.arange(width + 1)]
    grid = Grid(text, edges.astype(np.int32 if len(text) < 2**30 else np.int64), first_line)
    for start in starts[firsts[widths != width]]:
        line = _LINE.match(text, start)
        if line and (found := line[0].decode()).strip(f" \t{delimiter}"):  # a blank line is no row
            raise ValueError(
                f"line {grid.line(start)} does not have the {width} cells, split by {delimiter!r}, of "
                f"line {layout.first_line}, or has a stray quote: {found[:60]!r}. Correct it, or pass "
                "--skip or --delimiter if the header was misread"
            )
    return grid


def _split(text: bytes, delimiter: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each cell starts, and each row's first cell and number of cells, which is 0 for a stray quote."""
    text += b"\n"
    data = np.frombuffer(text, np.uint8)
    # A quote opens a cell only at its start or after one space, so the one in 5" disk is plain text.
    other, padding = rf"[^{re.escape(delimiter)}\r\n]", "" if delimiter == " " else " *"
    in_quotes = rf'("(?:(?<!{other}")|(?<= ")(?<!{other} "))(?:[^"]++|"")*+(?:"{padding})?)'
    lengths = np.fromiter(map(len, re.split(in_quotes.encode(), text)), int)  # outside quotes, inside, ...
    outside = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
    ends_row = outside & ((data == _CR) | (data == _LF))
    ends_row[-1] = True
    ends_cell = ends_row | (outside & (data == ord(delimiter)))

    starts = np.append(0, np.flatnonzero(ends_cell) + 1)  # [cells + 1]
    bounds = np.append(0, np.flatnonzero(ends_row[starts[1:] - 1]) + 1)  # [rows + 1]
    firsts, widths, row_starts = bounds[:-1], np.diff(bounds), starts[bounds[:-1]]
    closes = lengths.cumsum()[1::2]
    strays = closes[~np.append(ends_cell, False)[closes]]  # text follows the quote, or it is never closed
    widths[row_starts.searchsorted(strays) - 1] = 0
    # No row starts in the middle of a CRLF, or at the line end that was added.
    real = ((data[row_starts - 1] != _CR) | (data[row_starts] != _LF)) & (row_starts < len(text) - 1)
    return starts, firsts[real], widths[real]


def unquoted(raw: pa.Array) -> pa.Array:
    in_quotes = pc.or_(pc.starts_with(raw, '"'), pc.starts_with(raw, ' "'))
    if not in_quotes.true_count:
        return raw
    inner = pc.utf8_slice_codeunits(pc.ascii_trim(raw, " "), 1, -1)
    return pc.if_else(in_quotes, pc.replace_substring(inner, '""', '"'), raw)


def quoted(cells: pa.Array, delimiter: str, like: pa.Array | None = None) -> pa.Array:
    """Cells as they go into a file: quoted where they must be, or padded and quoted as most of `like` are."""
    padding, quote = "", pc.or_(matches(cells, r'["\r\n]'), pc.match_substring(cells, delimiter))
    if like is not None:
        padding = commonest(extracted(like, "^ *"), "")
        quote = pc.or_(quote, share(matches(like, '^ ?"')) > 0.5)
    in_quotes = join(padding[:1], '"', pc.replace_substring(cells, '"', '""'), '"')
    return pc.if_else(quote, in_quotes, join(padding, cells))


def concatenated(cells: pa.Array) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
    return pc.binary_join(whole, pa.scalar("", TEXT))[0].as_buffer().to_pybytes()
