"""Reads a text a block of whole rows at a time, and keeps blocks for later passes."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

import numpy as np

from ...data.batches import batch_rows
from .grid import LONGEST_ROW, Grid, split_rows, too_long
from .layout import Layout

_ENCODING_CURE = "Pass its --encoding, such as cp1252 (Excel's CSV) or utf-16 (Excel's Unicode text)"
_CELL_LETTERS = 8  # a typical cell's
_LINE = re.compile(rb"[^\r\n]*")


@contextlib.contextmanager
def opened_text(data: BinaryIO, encoding: str) -> Iterator[TextIO]:
    try:
        file = io.TextIOWrapper(data, _with_byte_order(data, encoding), newline="")
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from error
    with file:
        try:
            if "\0" in file.read(4):
                raise _not_text(encoding, "it starts with zero bytes")
            file.seek(0)
            yield file
        except UnicodeDecodeError as error:
            position = data.tell() - len(error.object) + error.start
            sign = f"byte {error.object[error.start]:#04x} at position {position}"
            raise _not_text(encoding, sign) from error


def _with_byte_order(data: BinaryIO, encoding: str) -> str:
    """With no mark, `bytes.decode` takes these as little-endian, but a stream refuses them."""
    name = codecs.lookup(encoding).name
    marked = data.read(4).startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE))
    data.seek(0)
    return f"{name}-le" if name in ("utf-16", "utf-32") and not marked else encoding


def _not_text(encoding: str, sign: str) -> ValueError:
    return ValueError(f"it is not {encoding} text ({sign}). {_ENCODING_CURE}")


def read_grids(file: TextIO, layout: Layout) -> Iterator[Grid]:
    """The table below the title, a block at a time."""
    size, line = _CELL_LETTERS * layout.width * batch_rows(layout.width), layout.first_line
    file.seek(0)
    file.read(len(layout.title))
    chunks = iter(lambda: (file.read(size) + file.readline(LONGEST_ROW + 2)).encode(), b"")
    text = next(chunks)
    while text:
        more = next(chunks, b"")
        grid = _find_grid(text, layout, line, goes_on=bool(more))
        if grid.text:
            yield grid
        line, rest = grid.line(len(grid.text)), text[len(grid.text) :]
        text = rest + more


def _find_grid(text: bytes, layout: Layout, first_line: int, goes_on: bool) -> Grid:
    """If the file `goes_on`, the last row is left out of the grid's text: it may end in an open quote."""
    delimiter, width = layout.delimiter, layout.width
    starts, firsts, widths, stray = split_rows(text, delimiter)
    begins = starts[firsts]
    long = starts[firsts + widths] - 1 - begins > LONGEST_ROW
    taken = np.ones(len(firsts), bool)
    taken[-1] = not goes_on
    taken[0] &= not (layout.row_names and first_line == layout.first_line)  # the layout has a short header
    fitting = (widths == width) & ~stray
    edges = starts[firsts[taken & fitting, None] + np.arange(width + 1)]
    edges = edges.astype(np.int32 if len(text) < 2**30 else np.int64)
    grid = Grid(text[: begins[-1]] if goes_on else text, edges, first_line)
    for row in np.flatnonzero(long | (taken & ~fitting)):
        if long[row]:
            raise too_long(grid.line(begins[row]), stray[row])
        line = _LINE.match(text, begins[row])
        if line and (found := line[0].decode()).strip(f" \t{delimiter}"):  # a blank line is no row
            like = "the rows above" if layout.row_names else f"line {layout.first_line}"
            raise ValueError(
                f"line {grid.line(begins[row])} does not have the {width} cells, split by {delimiter!r}, of "
                f"{like}, or has a stray quote: {found[:60]!r}. Correct it, or pass --skip or --delimiter if "
                "the header was misread"
            )
    return grid
