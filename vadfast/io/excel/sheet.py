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
import pyarrow.compute as pc

from ...data.notices import warn
from ...data.schema import listed
from ..base import Block
from ..compression import check_expansion
from ..csv.delimited import DelimitedFile
from ..csv.numbers import NumberFormat, fits, looks_limited, looks_numeric
from ..formats import library
from ..options import ReadOptions
from ..strings import TEXT, extracted
from .cells import MOST_ROWS, letters, unescaped
from .markup import SheetMarkup
from .values import KEPT, Columns, Places, read_values

_MOST_CELLS, _MOST_BYTES = 20_000_000, 1_000_000_000
_CURE = "save the sheet as CSV"
_SAVE_AS = "Save it with the type Excel Workbook (.xlsx)"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)


class SheetFile(DelimitedFile):
    """The workbook is held in memory.

    Attributes:
        part: The name of the sheet's XML in the workbook's archive.
        first_row: The sheet's number for the first row of data.
        formulas: The row and the column of each cell that a formula sets.
        kept: The same of each number among dates.
    """

    def __init__(self, path: Path, options: ReadOptions, show: Callable[[float], None]) -> None:
        openpyxl, data = library("openpyxl", ".xlsx"), path.read_bytes()
        self.workbook = _archive(data)
        with _damage_named():
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)
        sheet = _chosen(book.worksheets, options.sheet)
        self.part, self.epoch = sheet._worksheet_path, book.epoch
        with _damage_named():
            self.markup = SheetMarkup(self.workbook.read(self.part))
            self.formulas, uncalculated = self._formulas()
            columns, self.kept = read_values(sheet, options.skip or 0, uncalculated, options.na_numbers())
        if options.decimal != ",":
            _respell_limits(columns)
        decimal = options.decimal or (None if _has_comma_numbers(columns) else ".")
        self._text = _as_text(columns, decimal)
        gaps = [*options.na, *{columns[place][row] for row, place in self.kept}]
        del columns
        options = replace(options, encoding="utf-8", delimiter=",", decimal=decimal, na=gaps)
        super().__init__(path, options, show)
        del self._text
        self.first_row = 1 + len(list(csv.reader(io.StringIO(self.layout.title)))) + self.header_rows
        self._check_rows(options, uncalculated)

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        return self.with_kept(block, super().cells(block, filled))

    def values(self, block: Block, filled: pa.Table) -> pa.Table:
        return self.with_kept(block, super().values(block, filled))

    def with_kept(self, block: Block, table: pa.Table) -> pa.Table:
        """Only as text can a column hold both dates and numbers."""
        places = {place for row, place in self.kept if 0 <= row - self.first_row < self.rows}
        for index, (name, place) in enumerate(self._places.items()):
            if place in places:
                numbers = pc.replace_substring(extracted(block.original.raw(place), f'{KEPT}[^"]+'), KEPT, "")
                table = table.set_column(index, name, pc.coalesce(numbers, table[name].cast(TEXT)))
        return table

    def fills(self, block: Block, filled: pa.Table) -> Iterator[tuple[str, int, pa.Array, pa.Array]]:
        """For each column with new cells: its name, its place in the sheet, and the cells or null, twice.

        First they are text. Then they are numbers, if the column holds numbers.
        """
        formats = {each.name: each.format for each in self._columns}
        for name, cells in self._fills(block, filled):
            format = formats[name]
            numbers = format.numbers(cells) if isinstance(format, NumberFormat) else pa.nulls(len(cells))
            yield name, self._places[name], cells, numbers

    def _formulas(self) -> tuple[Places, Places]:
        """All of them, and those that have never been calculated.

        Libraries cannot calculate. They save no value, or they save 0 and ask Excel to calculate on opening.
        """
        formulas, empty, all_zero = set(), set(), True
        for row, place, cell in self.markup.formula_cells():
            formulas.add((row, place))
            all_zero &= (value := cell.saved_value) in ("", "0")
            if not value and not cell.is_text:
                empty.add((row, place))
        books = (self.workbook.read(name) for name in self.workbook.namelist() if name.endswith("book.xml"))
        is_stale = all_zero and any(re.search(rb"fullCalcOnLoad=.(?:1|true)", each) for each in books)
        return formulas, formulas if is_stale else empty

    def _check_rows(self, options: ReadOptions, uncalculated: Places) -> None:
        rows = range(self.first_row, self.first_row + self.rows)
        if merged := self.markup.merged_among(rows):
            raise ValueError(f"cells {merged} are merged, so some look like gaps. Unmerge them first")
        middle, last = map(self.markup.is_summary, (rows[len(rows) // 2], rows[-1]))
        if options.summary_rows is None and last and not middle:  # a counter has one in every row
            raise ValueError(
                f"row {rows[-1]} has a formula over the cells above it. Pass --summary-rows with the number "
                "of rows of totals and notes at the bottom, or --summary-rows 0 if all are data"
            )
        if inside := [each for each in uncalculated if each[0] in rows]:
            row, place = min(inside)
            warn(
                f"{len(inside):,} formula(s), from cell {letters(place)}{row}, have never been calculated, "
                "and are read as gaps. To use their values, open the workbook in Excel and save it"
            )

    def _open(self) -> tuple[BinaryIO, int]:
        return io.BytesIO(self._text), len(self._text)


@contextlib.contextmanager
def _damage_named() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of parts that it would drop on saving
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(f"it is damaged, or is not an .xlsx file ({error})") from error


def _archive(data: bytes) -> zipfile.ZipFile:
    """Its limits go by the sizes that it states, since `zipfile` reads no further than those."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):  # Office's older container, which also wraps what it encrypts
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise ValueError("it has a password. Open it in Excel, and save a copy without one")
        raise ValueError(f"it is an .xls file, of Excel 2003 or before. {_SAVE_AS}")
    with _damage_named():
        workbook = zipfile.ZipFile(io.BytesIO(data))
    expanded = sum(part.file_size for part in workbook.infolist())
    check_expansion(len(data), expanded, _CURE)
    if expanded > _MOST_BYTES:
        raise ValueError(f"it expands to more than 1 GB, which is the limit for a workbook; {_CURE}")
    with _damage_named():
        is_strict = b"purl.oclc.org/ooxml" in workbook.read("_rels/.rels")
    if is_strict:
        raise ValueError(f"it is a Strict Open XML workbook, which cannot be read. {_SAVE_AS}")
    return workbook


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


def _respell_limits(columns: Columns) -> None:
    """A limit is typed with its writer's decimal mark, such as <0,5, but a stored number has a point."""
    for cells in columns.values():
        commas = {row: each.strip() for row, each in cells.items() if isinstance(each, str) and "," in each}
        if not commas or not any(isinstance(each, int | float) for each in cells.values()):
            continue
        texts = pa.array(commas.values(), TEXT)
        if pc.and_not(looks_limited(texts), fits(texts, ".")).false_count == 0:
            cells |= {row: text.replace(".", "").replace(",", ".") for row, text in commas.items()}


def _has_comma_numbers(columns: Columns) -> bool:
    """Only a number that was typed as text can leave the decimal mark in doubt."""
    texts = {each for cells in columns.values() for each in cells.values() if isinstance(each, str)}
    return bool(looks_numeric(pa.array([each.strip() for each in texts if "," in each], TEXT)).true_count)


def _as_text(columns: Columns, decimal: str | None) -> bytes:
    last, width = max(map(max, columns.values()), default=0), max(columns, default=0) + 1
    if last * width > _MOST_CELLS or last > MOST_ROWS:
        raise ValueError(
            f"the sheet spans more than {_MOST_CELLS:,} cells by row {last:,}, which is the limit. "
            f"Delete any stray cells beyond the table, or {_CURE}"
        )
    ordered = [columns.get(place, {}) for place in range(width)]
    lines = (",".join(_cell(cells.get(row), decimal) for cells in ordered) for row in range(1, last + 1))
    return "".join(f"{line}\n" for line in lines).encode()


def _cell(value: Any, decimal: str | None) -> str:
    if isinstance(value, str):
        return '"' + unescaped(value).replace('"', '""') + '"'
    if isinstance(value, timedelta):
        value = value / timedelta(days=1)
    if isinstance(value, float):
        if decimal is None:  # or 1.365 could be taken for 1365
            return re.sub(r"\.\d{3}$", r"\g<0>0", repr(value))
        return repr(value) if decimal == "." else f'"{value!r}"'.replace(".", decimal)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)
