"""Reads a text a block of whole rows at a time, and keeps blocks for later passes."""

import codecs
import contextlib
import io
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from ...data.batches import batch_rows
from .grid import Grid, find_grid
from .layout import Layout

_ENCODING_CURE = "Pass its --encoding, such as cp1252 (Excel's CSV) or utf-16 (Excel's Unicode text)"
_CELL_LETTERS = 8  # a typical cell's
_LONGEST_ROW = 2_000_000  # bytes; bounds the text that an open quote holds back
_SPOOL_BYTES = 1 << 25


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
    chunks = iter(lambda: (file.read(size) + file.readline()).encode(), b"")
    text = next(chunks)
    while text:
        more = next(chunks, b"")
        grid = find_grid(text, layout, line, goes_on=bool(more))
        if grid.text:
            yield grid
        line, rest = grid.line(len(grid.text)), text[len(grid.text) :]
        if len(rest) > _LONGEST_ROW:
            raise ValueError(f"the row at line {line} is over 2 MB long, or has a stray quote")
        text = rest + more


class Spool:
    """A list that is written once, and moves to a temporary file when it grows large."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115, as it lives as long as the list
        self._starts: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, item: Any) -> None:
        self._starts.append(self._file.tell())
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot keep a working copy of the text in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on a larger disk"
            ) from error

    def __iter__(self) -> Iterator[Any]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)
