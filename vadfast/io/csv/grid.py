"""The cells of a delimited text, and where each lies in it.

Gaps are filled by splicing into the text itself. That keeps every other byte, so quoting, padding, line ends
and empty rows need no rules of their own.
"""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..strings import TEXT, commonest, extracted, join, matches, share
from .layout import Layout
from .sql import query

# Lenient, since strict mode refuses mixed line ends. `_locate` checks every cell afterwards.
_READ = """FROM read_csv(
    $path, columns = $columns, delim = $delimiter, quote = '"', escape = '"', comment = '', header = false,
    auto_detect = false, strict_mode = false, null_padding = true, parallel = false, hive_partitioning = false
)"""
_QUOTE, _SPACE, _CR, _LF = b'" \r\n'


@dataclass(frozen=True)
class Grid:
    """Whole rows of UTF-8 text.

    Attributes:
        edges: `[rows, columns + 1]`. Cell j is the bytes from edge j up to one before edge j + 1.
    """

    text: bytes
    edges: np.ndarray
    first_line: int

    def keep(self, rows: slice | np.ndarray) -> "Grid":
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
    # DuckDB reads a copy, so that the user's path is never taken for a pattern or an address.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table")
        # It takes the first line end that it sees for the file's, even one in quotes, so a row goes in front.
        path.write_bytes((delimiter.join(['""'] * width) + layout.line_end).encode() + text)
        types = {f"c{index}": "VARCHAR" for index in range(width)}
        columns = query(_READ, path=str(path), columns=types, delimiter=delimiter)
    edges, ragged = _locate(text, [column[1:].fill_null("") for column in columns], delimiter)
    if goes_on:
        text, edges, ragged = text[: edges[-1, 0] if len(edges) else 0], edges[:-1], ragged[:-1]
    grid = Grid(text, edges.astype(np.int32 if len(text) < 2**30 else np.int64), first_line)
    for start in edges[ragged, 0]:
        line = re.compile(rb"[^\r\n]*").match(text, start)
        if line and (found := line[0].decode(errors="replace")).strip(f" \t{delimiter}"):
            raise ValueError(
                f"line {grid.line(start)} does not have the {width} cells, split by {delimiter!r}, of "
                f"line {layout.first_line}, or has a stray quote: {found[:60]!r}. Correct it, or pass "
                "--skip or --delimiter if the header was misread"
            )
    return grid.keep(~ragged)


def _locate(text: bytes, columns: list[pa.Array], delimiter: str) -> tuple[np.ndarray, np.ndarray]:
    """The edges, found by stepping along each row by its cells' lengths, and the ragged rows."""
    data = np.frombuffer(text + b"\n\n", np.uint8)

    def at(positions: np.ndarray) -> np.ndarray:
        return data.take(positions, mode="clip")

    # DuckDB skips empty lines, except in a single column, where they are gaps.
    single, breaks = len(columns) == 1, (data == _CR) | (data == _LF)
    goes_on = (data[:-1] == _CR) & (data[1:] == _LF) if single else breaks[1:]
    starts = np.append(0, np.flatnonzero(breaks[:-1] & ~goes_on) + 1)
    starts = starts[starts < len(text)]
    inner_break, has_quotes = r"\r\n?|\n" if single else r"[\r\n]+", b'"' in text
    lines = np.ones(len(columns[0]), np.int64)
    for cells in columns if has_quotes else ():
        lines += np.asarray(pc.count_substring_regex(cells, inner_break))
    position = starts.take(np.cumsum(lines) - lines, mode="clip")

    edges, ragged = [position], np.zeros(len(position), bool)
    for cells in columns:
        start, position = position, position + np.asarray(pc.binary_length(cells))
        if has_quotes:
            padded = (at(start) == _SPACE) & (delimiter != " ")  # one space may precede a quote
            in_quotes = at(start + padded) == _QUOTE
            position += in_quotes * (padded + 2 + np.asarray(pc.count_substring(cells, '"')))
            ragged |= in_quotes & (at(position - 1) != _QUOTE)
            while (spaces := in_quotes & (at(position) == _SPACE) & (delimiter != " ")).any():
                position += spaces
        last = len(edges) == len(columns)
        ragged |= ~np.isin(at(position), (_CR, _LF) if last else ord(delimiter))
        position = position + 1
        edges.append(position)
    if np.sum(lines) != len(starts) and not ragged.any():
        raise ValueError("some of its lines could not be read; check its quotes and line ends")
    return np.stack(edges, axis=1), ragged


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
