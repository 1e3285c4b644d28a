"""Where the table is in a text: its separator, its width, and the title lines above it.

DuckDB's sniffer takes a ragged file for one column and, with decimal commas, the header for a title. Here a
line is a title only if it is too empty to be the header, and ragged rows are left for the reader to report.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..options import ReadOptions
from .grid import LONGEST_ROW, Grid, split_rows, too_long, unquoted

BOM = "\ufeff"
# Commas come late, because they also turn up in names and numbers. Spaces count only as R writes them.
_DELIMITERS = "\t;|, "
_HEAD_LINES = 200
_HEAD_LETTERS, _FEW_LINES = 1 << 18, 10  # both end the head of a wide table early


@dataclass(frozen=True)
class Layout:
    """The top of a text.

    Attributes:
        title: All the text above the table, with the byte-order mark.
        row_names: Whether the header is one cell short, since the first column holds the rows' names.
        like_r: Whether the names are quoted, or the rows numbered, as by R's `write.table`.
    """

    delimiter: str
    width: int
    title: str
    fitting_rows: int
    row_names: bool
    like_r: bool
    first_row: pa.Array  # with its quotes, and whole at least if there are row names

    @property
    def first_line(self) -> int:
        return 1 + len(self.title.removeprefix(BOM).encode().splitlines())


class _Row(NamedTuple):
    start: int
    raw: pa.Array
    first: str
    filled: np.ndarray
    stray: bool

    @property
    def width(self) -> int:
        return len(self.filled)

    def is_quoted(self, cells: slice = slice(None)) -> bool:
        return not self.stray and not pc.starts_with(self.raw[cells], '"').false_count


def find_layout(file: TextIO, options: ReadOptions) -> Layout:
    """The layout that explains the most lines at the top of the file."""
    above = BOM * (file.read(1) == BOM)
    file.seek(0)
    file.read(len(above))
    above += "".join(itertools.islice(iter(file.readline, ""), options.skip or 0))
    head, is_cut = _head(file, 1 + (options.skip or 0))
    layouts = [_layout(above, head, is_cut, each, options) for each in options.delimiter or _DELIMITERS]
    found = [each for each in layouts if each and (each.delimiter != " " or each.like_r or options.delimiter)]
    if not found:
        raise ValueError("it holds no table")
    layout = max(found, key=lambda layout: layout.fitting_rows)
    if pc.sum(pc.binary_length(layout.first_row)).as_py() > LONGEST_ROW:
        raise too_long(layout.first_line, stray=True)
    return layout


def _head(file: TextIO, first_line: int) -> tuple[bytes, bool]:
    """The first lines, and whether more may follow. A line over the limit ends them."""
    lines, letters, quotes = list[str](), 0, 0
    while len(lines) < (_HEAD_LINES if letters < _HEAD_LETTERS else _FEW_LINES) or (
        quotes % 2 and letters <= LONGEST_ROW  # a cell of many lines may hide the first delimiter
    ):
        if not (line := file.readline(LONGEST_ROW + 2)):
            return "".join(lines).encode(), False
        if len(line.rstrip("\r\n")) > LONGEST_ROW:
            if not any(map(str.strip, lines)):
                raise too_long(first_line + len(lines))
            break
        lines.append(line)
        letters, quotes = letters + len(line), quotes + line.count('"')
    return "".join(lines).encode(), True


def _rows(head: bytes, is_cut: bool, delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    starts, firsts, widths, strays = split_rows(head, delimiter)
    raw = Grid(head, starts[None], 1).raw_row(0)
    cells = pc.utf8_trim_whitespace(unquoted(raw))
    filled = pc.binary_length(cells).to_numpy() > 0
    spans = zip(firsts[:_HEAD_LINES].tolist(), (firsts + widths).tolist(), strays, strict=False)
    rows = [
        _Row(starts[first], raw[first:end], cells[first].as_py(), filled[first:end], stray)
        for first, end, stray in spans
        if stray or filled[first:end].any()
    ]
    if is_cut and rows and rows[-1].stray:  # its quote may close further down
        return rows[:-1] or [rows[0]._replace(stray=False)]
    return rows


def _layout(above: str, head: bytes, is_cut: bool, delimiter: str, options: ReadOptions) -> Layout | None:
    if not (rows := _rows(head, is_cut, delimiter)):
        return None
    titles = _titles(rows) if options.skip is None and options.header else 0
    header, *body = rows[titles:]
    width = header.width
    if titles and delimiter == "," and re.match(rb"-?\d+,\d+[ \t]*(?:[\r\n]|$)", head[header.start :]):
        header, width = rows[0], 1  # no title, but the name of a single column with decimal commas
    row_names = options.header and header is rows[titles] and _have_names(body, width)
    row_names = row_names and (width > 1 or body[0].is_quoted(slice(1)))  # or 1,5 would be a name and a 5
    numbered = row_names and all(row.first.isdecimal() for row in body)
    like_r = header.is_quoted() or (numbered and width > 1)
    fitting = row_names + sum(row.width == width + row_names and not row.stray for row in (header, *body))
    title, width = above + head[: header.start].decode(), width + row_names
    return Layout(delimiter, width, title, fitting if width > 1 else 0, row_names, like_r, header.raw)


def _titles(rows: list[_Row]) -> int:
    """How many rows lie above the header."""
    width = Counter(row.width for row in reversed(rows)).most_common(1)[0][0]
    used = np.any([row.filled for row in rows if row.width == width], axis=0)

    def is_title(row: _Row, below: _Row) -> bool:
        if row.first.startswith("sep=") or (row.first.startswith("#") and row.width != width):
            return True
        if row.width == 1 and below.width == 2 and below.first.isdecimal() and below.is_quoted(slice(1)):
            return not row.is_quoted()  # R's header of one column
        names = 1 + row.filled[1:].sum()  # an index column often has no name
        # A survey's header names each question once, and the row below it names the choices.
        two_rows = row.width == below.width == width and names > 1 and row.first and not below.first
        if two_rows and (row.filled | below.filled)[used].all():
            return False
        return bool(2 * names <= used.sum())

    pairs = enumerate(zip(rows, [*rows[1:], rows[-1]], strict=True))
    return next((place for place, pair in pairs if not is_title(*pair)), 0)


def _have_names(rows: list[_Row], header_width: int) -> bool:
    """Whether rows start with names that the header leaves out. An empty last cell is no sign of that."""
    wide = [row for row in rows if row.width == header_width + 1 and not row.stray]
    names = {row.first for row in wide} - {""}
    # Only where the names are quoted, as R has them, is a ragged row below left for the reader to report.
    quoted = bool(wide) and rows[0] is wide[0] and wide[0].is_quoted(slice(1)) and 2 * len(wide) > len(rows)
    return (
        len(names) == len(wide) and (quoted or len(wide) == len(rows)) and any(row.filled[-1] for row in wide)
    )
