"""The cells of a delimited text, and where each lies in it.

Gaps are filled by splicing into the text itself. That keeps every other byte, so quoting, padding, line ends
and empty rows need no rules of their own.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..strings import CELLS_A_CALL, TEXT, commonest, extracted, join, matches, share

_CR, _LF = b"\r\n"
_DELIMITER = np.array([0, 1])  # takes it off a cell's two edges
LONGEST_ROW = 2_000_000  # bytes; bounds the text that an open quote holds back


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
        return self._cut(self.edges[:, column : column + 2] - _DELIMITER)

    def raws(self, columns: Sequence[int]) -> list[pa.Array]:
        """`raw` of each of some columns in rising order, with short ones cut out at once."""
        rows, raws = len(self.edges), []
        step = max(CELLS_A_CALL // max(rows, 1), 1)
        for start in range(0, len(columns), step):
            group = np.array(columns[start : start + step])
            spans = np.stack([self.edges[:, group], self.edges[:, group + 1] - 1], axis=2)
            cells = self._cut(spans, len(group))
            raws += [cells.slice(place * rows, rows) for place in range(len(group))]
        return raws

    def raw_row(self, row: int) -> pa.Array:
        return self._cut(np.stack([self.edges[row, :-1], self.edges[row, 1:] - 1], axis=1))

    def spliced(self, fills: Mapping[int, pa.Array]) -> bytes:
        """The text with cells replaced. `fills` has the new cells by column, null where the old ones stay."""
        spans, cells = [np.array([[len(self.text)] * 2])], [pa.array([""], TEXT)]
        for column, fill in fills.items():
            spans.append(self.edges[np.asarray(fill.is_valid()), column : column + 2] - _DELIMITER)
            cells.append(fill.drop_null())
        bounds = np.concatenate(spans)
        order = np.roll(np.arange(len(bounds)), -1)  # the end of the text stays behind an empty last cell
        order = order[bounds[order, 0].argsort(kind="stable")]
        between = self._cut(np.append(0, bounds[order])[:-1])
        return concatenated(join(between, pa.concat_arrays(cells).take(order)))

    def _cut(self, spans: np.ndarray, columns: int = 1) -> pa.Array:
        """The text between each pair of positions. Those go row by row, and the result column by column."""
        offsets = np.append(0, spans).astype(np.int64, copy=False)
        pieces = pa.LargeStringArray.from_buffers(spans.size, pa.py_buffer(offsets), pa.py_buffer(self.text))
        return pieces.take(np.arange(1, spans.size, 2).reshape(-1, columns).T.ravel())


class Rows(NamedTuple):
    """Rows of any widths."""

    starts: np.ndarray  # of every cell in the text, and of one more
    firsts: np.ndarray  # each row's first cell
    widths: np.ndarray
    stray: np.ndarray  # whether a quote is never closed, or text follows it


def split_rows(text: bytes, delimiter: str) -> Rows:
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
    strays = closes[~np.append(ends_cell, False)[closes]]
    stray = np.zeros(len(firsts), bool)
    stray[row_starts.searchsorted(strays) - 1] = True
    # No row starts in the middle of a CRLF, or at the line end that was added.
    real = ((data[row_starts - 1] != _CR) | (data[row_starts] != _LF)) & (row_starts < len(text) - 1)
    return Rows(starts, firsts[real], widths[real], stray[real])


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


def too_long(line: int, stray: bool = False) -> ValueError:
    problem = f"the row at line {line} is over {LONGEST_ROW // 10**6} MB long, which is the limit for a row"
    cure = "Shorten it, or use Parquet"
    return ValueError(f"{problem}, or has a stray quote" if stray else f"{problem}. {cure}")


def concatenated(cells: pa.Array) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
    return pc.binary_join(whole, pa.scalar("", TEXT))[0].as_buffer().to_pybytes()
