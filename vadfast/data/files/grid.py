"""The cells of a delimited text, and where each lies in it.

Gaps are filled by splicing into the text itself. That keeps every other byte, so quoting, padding, line ends
and empty rows need no rules of their own.
"""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .sql import query
from .strings import TEXT, commonest, join, matches, share

# Lenient, since strict mode refuses mixed line ends. `_locate` checks every cell afterwards.
_READ = """FROM read_csv(
    $path, columns = $columns, delim = $delimiter, quote = '"', escape = '"', comment = '', header = false,
    auto_detect = false, strict_mode = false, null_padding = true, parallel = false, hive_partitioning = false
)"""
_QUOTE, _SPACE, _CR, _LF = b'" \r\n'


class Grid:
    """Whole rows of UTF-8 text.

    Attributes:
        columns: The cells, without their quotes.
        edges: `[rows, columns + 1]`. Cell j is the bytes from edge j up to one before edge j + 1.
    """

    def __init__(self, text: bytes, delimiter: str, width: int, first_line: int) -> None:
        self.text, self.delimiter, self._first_line = text, delimiter, first_line
        # DuckDB reads a copy, so that the user's path is never taken for a pattern or an address.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table")
            path.write_bytes(text)
            types = {f"c{index}": "VARCHAR" for index in range(width)}
            columns = query(_READ, path=str(path), columns=types, delimiter=delimiter)
        self.columns = [column.fill_null("") for column in columns]
        self.edges, ragged = self._locate()
        for start in self.edges[ragged, 0]:
            line = re.compile(rb"[^\r\n]*").match(text, start)
            if line and (typed := line[0].decode(errors="replace")).strip(f" \t{delimiter}"):
                raise ValueError(
                    f"line {self.line(start)} does not have the {width} cells, split by {delimiter!r}, of "
                    f"line {first_line}, or has a stray quote: {typed[:60]!r}. Correct it, or pass --skip or "
                    "--delimiter if the header was misread"
                )
        self.keep(np.flatnonzero(~ragged))

    def keep(self, rows: np.ndarray) -> None:
        """Forget the other rows. They stay in the text."""
        self.columns, self.edges = [column.take(rows) for column in self.columns], self.edges[rows]

    def line(self, position: int) -> int:
        return self._first_line + len(self.text[:position].splitlines())

    def typed(self, column: int) -> pa.Array:
        """A column's cells with their quotes."""
        return self._cut((self.edges[:, column : column + 2] - [0, 1]).ravel())[::2]

    def spliced(self, fills: Iterable[tuple[int, pa.Array]]) -> bytes:
        """The text with cells replaced. `fills` has a column's number and its cells, null where they stay."""
        spans, cells = [np.array([[len(self.text)] * 2])], [pa.array([""], TEXT)]
        for column, fill in fills:
            spans.append(self.edges[np.asarray(fill.is_valid()), column : column + 2] - [0, 1])
            cells.append(fill.drop_null())
        bounds = np.concatenate(spans)
        order = np.roll(np.arange(len(bounds)), -1)  # the end of the text stays behind an empty last cell
        order = order[bounds[order, 0].argsort(kind="stable")]
        between = self._cut(np.append(0, bounds[order]))[::2]
        return concatenated(join(between, pa.concat_arrays(cells).take(order)))

    def _cut(self, offsets: np.ndarray) -> pa.Array:
        return pa.LargeStringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(self.text)
        )

    def _locate(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges, found by stepping along each row by its cells' lengths, and the ragged rows."""
        data = np.frombuffer(self.text + b"\n\n", np.uint8)

        def at(positions: np.ndarray) -> np.ndarray:
            return data.take(positions, mode="clip")

        # DuckDB skips empty lines, except in a single column, where they are gaps.
        single, breaks = len(self.columns) == 1, (data == _CR) | (data == _LF)
        goes_on = (data[:-1] == _CR) & (data[1:] == _LF) if single else breaks[1:]
        starts = np.append(0, np.flatnonzero(breaks[:-1] & ~goes_on) + 1)
        starts = starts[starts < len(self.text)]
        inner_break = r"\r\n?|\n" if single else r"[\r\n]+"
        lines = 1 + sum(np.asarray(pc.count_substring_regex(cells, inner_break)) for cells in self.columns)
        position = starts.take(np.cumsum(lines) - lines, mode="clip")

        edges, ragged = [position], np.zeros(len(position), bool)
        for cells in self.columns:
            padded = (at(position) == _SPACE) & (self.delimiter != " ")  # one space may precede a quote
            quoted = at(position + padded) == _QUOTE
            quoting = padded + 2 + np.asarray(pc.count_substring(cells, '"'))
            position = position + np.asarray(pc.binary_length(cells)) + quoted * quoting
            ragged |= quoted & (at(position - 1) != _QUOTE)
            while (spaces := quoted & (at(position) == _SPACE) & (self.delimiter != " ")).any():
                position += spaces
            last = len(edges) == len(self.columns)
            ragged |= ~np.isin(at(position), (_CR, _LF) if last else ord(self.delimiter))
            position = position + 1
            edges.append(position)
        if np.sum(lines) != len(starts) and not ragged.any():
            raise ValueError("some of its lines could not be read; check its quotes and line ends")
        return np.stack(edges, axis=1), ragged


def dressed(cells: pa.Array, delimiter: str, like: pa.Array | None = None) -> pa.Array:
    """Cells as they go into a file: quoted where they must be, or padded and quoted as most of `like` are."""
    padding, quote = "", pc.or_(matches(cells, r'["\r\n]'), pc.match_substring(cells, delimiter))
    if like is not None:
        padding = commonest(pc.struct_field(pc.extract_regex(like, "^(?P<padding> *)"), 0), "")
        quote = pc.or_(quote, share(matches(like, '^ ?"')) > 0.5)
    quoted = join(padding[:1], '"', pc.replace_substring(cells, '"', '""'), '"')
    return pc.if_else(quote, quoted, join(padding, cells))


def concatenated(cells: pa.Array) -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(cells)], cells)
    return pc.binary_join(whole, pa.scalar("", TEXT))[0].as_buffer().to_pybytes()
