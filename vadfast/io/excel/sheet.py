"""A sheet is read as the CSV file of its values, so that titles, totals and gaps follow the same rules."""

import contextlib
import csv
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ...data.notices import warn
from ...data.schema import listed
from ..base import Block
from ..compression import check_expansion
from ..csv.delimited import DelimitedFile
from ..formats import library
from ..options import ReadOptions
from .cells import MOST_ROWS, unescaped
from .markup import SheetMarkup

_MOST_CELLS, _MOST_BYTES = 20_000_000, 1_000_000_000
_CURE = "save the sheet as CSV"
_ERROR = re.compile(r"#(?:N/A|NAME\?|DIV/0!|(?:NULL|VALUE|REF|NUM|SPILL|CALC)!)")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)


class SheetFile(DelimitedFile):
    """The workbook is held in memory.

    Attributes:
        part: The name of the sheet's XML in the workbook's archive.
        first_row: The sheet's number for the first row of data.
    """

    def __init__(self, path: Path, options: ReadOptions, show: Callable[[float], None]) -> None:
        openpyxl, data = library("openpyxl", ".xlsx"), path.read_bytes()
        with _damage_named():
            self.workbook = zipfile.ZipFile(io.BytesIO(data))
        _check_size(self.workbook, len(data))
        with _damage_named():
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
        sheet = _chosen(book.worksheets, options.sheet)
        self.part, self.epoch = sheet._worksheet_path, book.epoch
        self._text = _as_text(sheet, options.decimal or ".")
        # Only a number that was typed as text can leave the decimal mark in doubt.
        decimal = options.decimal or (None if re.search(rb'"[^",]*\d,\d[^"]*"', self._text) else ".")
        super().__init__(path, replace(options, encoding="utf-8", delimiter=",", decimal=decimal), show)
        del self._text
        self.first_row = 1 + len(list(csv.reader(io.StringIO(self.layout.title)))) + self.header_rows
        self.markup = SheetMarkup(self.workbook.read(self.part))
        if merged := self.markup.merged_among(range(self.first_row, self.first_row + self.rows)):
            raise ValueError(f"cells {merged} are merged, so some look like gaps. Unmerge them first")

    def fills(self, block: Block, filled: pa.Table) -> Iterator[tuple[str, int, pa.Array]]:
        """For each column with new cells: its name, its place in the sheet, and the cells as text or null."""
        return ((name, self._places[name], cells) for name, cells in self._fills(block, filled))

    def _open(self) -> tuple[BinaryIO, int]:
        return io.BytesIO(self._text), len(self._text)


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of parts that it would drop on saving
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(f"it is damaged, has a password, or is not an .xlsx file ({error})") from error


def _check_size(workbook: zipfile.ZipFile, stored: int) -> None:
    """By the sizes that the archive states, since `zipfile` reads no further than those."""
    expanded = sum(part.file_size for part in workbook.infolist())
    check_expansion(stored, expanded, _CURE)
    if expanded > _MOST_BYTES:
        raise ValueError(f"it expands to more than 1 GB, which is the limit for a workbook; {_CURE}")


def _chosen(sheets: list[Any], name: str | None) -> Any:
    by_name = {sheet.title: sheet for sheet in sheets if name is not None or sheet.sheet_state == "visible"}
    if not by_name:
        raise ValueError("it holds no table")
    if name is None:
        name, *others = by_name
        if others:
            warn(f"sheet {name!r} is read, and not {listed(others)}; --sheet picks another")
    if name not in by_name:
        raise ValueError(f"it has no sheet {name!r}, only {listed(list(by_name))}")
    return by_name[name]


def _as_text(sheet: Any, decimal: str) -> bytes:
    lines, width, used, seen = [], 0, 0, 0
    for row in _rows(sheet):
        values, seen = list(row), seen + len(row)
        while values and values[-1] is None:  # cells that have only a style
            values.pop()
        lines.append((",".join(_cell(value, decimal) for value in values), max(len(values), 1)))
        width, used = max(width, len(values)), len(lines) if values else used
        if max(used * width, seen) > _MOST_CELLS or len(lines) > MOST_ROWS:
            raise ValueError(
                f"the sheet spans more than {_MOST_CELLS:,} cells by row {len(lines):,}, which is the limit. "
                f"Delete any stray cells beyond the table, or {_CURE}"
            )
    return "".join(f"{line}{',' * (width - cells)}\n" for line, cells in lines[:used]).encode()


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    with _damage_named():
        yield from sheet.iter_rows(values_only=True)


def _cell(value: Any, decimal: str) -> str:
    if isinstance(value, str):
        return "#N/A" if _ERROR.fullmatch(value) else '"' + unescaped(value).replace('"', '""') + '"'
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    if isinstance(value, float):
        return repr(value) if decimal == "." else f'"{value!r}"'.replace(".", decimal)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)
