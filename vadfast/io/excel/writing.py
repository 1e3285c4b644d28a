"""Writes a workbook: the one that was read with its gaps filled, or a new one of one sheet."""

import contextlib
import io
import itertools
import re
import sys
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any, BinaryIO
from xml.parsers import expat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.cells import TEMPORAL, family, plain
from ...data.notices import warn
from ..base import Block, File, are_open
from ..formats import library
from ..serial_dates import DAY, Serial, have_serials
from ..strings import TEXT
from .cells import MOST_COLUMNS, MOST_LETTERS, MOST_ROWS, Value, cell, escaped, letters
from .sheet import SheetFile
from .values import EPOCH, FIRST_SERIAL

_EXAMPLES = 20  # of a column's observed cells, for its usual style
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_DIGITS = 15  # Excel rounds a number to this many
_FORMATS = {"text": "@", "day": "yyyy-mm-dd", "date": "yyyy-mm-dd hh:mm:ss", "time": "hh:mm:ss"}
_FORMATS["duration"] = "[h]:mm:ss"


def check_new_workbook(source: File) -> None:
    """Refuses a table that a sheet cannot hold."""
    library("openpyxl", ".xlsx")
    rows, columns = source.rows, len(source.schema)
    if rows >= MOST_ROWS or columns > MOST_COLUMNS:
        raise ValueError(
            f"the table has {rows:,} rows and {columns:,} columns, and a sheet holds {MOST_ROWS - 1:,} and "
            f"{MOST_COLUMNS:,}; write another format"
        )
    for place, name in enumerate(source.schema.names):
        escaped(name, 1, place)
    first = 2
    for block in source.blocks():
        for place, column in enumerate(source.values(block, block.table).columns):
            if family(column.type) == "text":
                texts = column.cast(TEXT).fill_null("")
                for row in np.flatnonzero(pc.greater(pc.binary_length(texts), MOST_LETTERS)).tolist():
                    escaped(texts[row].as_py(), first + row, place)
        first += len(block.table)


class FilledWorkbook:
    """Every part of the source's workbook, and every cell that is not filled, is copied as it is."""

    def __init__(self, file: BinaryIO, source: SheetFile) -> None:
        self._file, self._source, self._row = file, source, source.first_row
        # By row: the place, the text, the number if it is one, and whether it is a date or time.
        self._fills: dict[int, list[tuple[int, str, float | None, bool]]] = defaultdict(list)
        self._examples: dict[int, list[int]] = defaultdict(list)  # by place, some rows that are observed

    def write(self, block: Block, filled: pa.Table) -> None:
        for name, place, cells, numbers in self._source.fills(block, filled):
            observed = np.flatnonzero(pc.invert(are_open(block.table[name], filled[name])))[:_EXAMPLES]
            self._examples[place] += (self._row + observed).tolist()
            dated = family(filled[name].type) in TEMPORAL
            for row, text, number in zip(itertools.count(self._row), cells.to_pylist(), numbers.to_pylist()):
                if text is not None and (row, place) not in self._source.kept:
                    self._fills[row].append((place, text, number, dated))
        self._row += len(filled)

    def finish(self) -> None:
        markup, new, formulas = self._source.markup, defaultdict[int, dict[int, str]](dict), []
        usual = {place: self._usual(place, rows[:_EXAMPLES]) for place, rows in self._examples.items()}
        for row, fills in self._fills.items():
            old = markup.cells(row)
            for place, text, number, dated in fills:
                if (row, place) in self._source.formulas:
                    formulas.append(f"{letters(place)}{row}")
                    continue
                style, is_text = usual[place] or ("0", dated)
                if place in old and old[place].style != "0" and not dated:
                    style = old[place].style
                value = text if is_text else self._value(text, dated) if number is None else number
                new[row][place] = cell(row, place, value, style, markup.prefix)
        if formulas:
            warn(
                f"{len(formulas):,} gap(s), from cell {formulas[0]}, hold formulas or pictures and are left "
                "as they are. To fill them, paste them as values, or write another format"
            )
        workbook, part = self._source.workbook, self._source.part
        sheet = "".join(markup.spliced(new))
        with zipfile.ZipFile(self._file, "w") as copy:
            for name in dict.fromkeys(workbook.namelist()):
                data = sheet if name == part else workbook.read(name)
                copy.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # undated, so runs agree
        _check_written(self._file, part)

    def _usual(self, place: int, rows: list[int]) -> tuple[str, bool] | None:
        """The style of most of a column's observed cells, and whether they are text."""
        cells = (self._source.markup.cells(row)[place] for row in rows)
        counts = Counter((each.style, each.is_text) for each in cells)
        return max(counts, key=counts.__getitem__, default=None)

    def _value(self, text: str, dated: bool) -> Value:
        """The inverse of how `SheetFile` spells a cell."""
        if _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("-").isdecimal() else float(text.replace(",", "."))
        if dated and re.match(r"\d{4}-\d\d-\d\d|\d\d:", text):
            moment = (time if text[2] == ":" else datetime).fromisoformat(text)
            return library("openpyxl.utils.datetime", ".xlsx").to_excel(moment, self._source.epoch)
        return {"True": True, "False": False}.get(text, text)


class NewWorkbook:
    """Holds the rows until `finish`. A value that a number of Excel's would change is written as text."""

    def __init__(self, file: BinaryIO, source: File) -> None:
        self._file, self._source = file, source
        self._tables: list[pa.Table] = []

    def write(self, block: Block, filled: pa.Table) -> None:
        self._tables.append(self._source.values(block, filled))

    def finish(self) -> None:
        book, data = library("openpyxl", ".xlsx").Workbook(write_only=True), io.BytesIO()
        sheet, schema = book.create_sheet("Sheet1"), self._tables[0].schema
        for place, type in enumerate(schema.types):
            if family(type) == "date":  # Excel shows one that is too wide for its column as ####
                sheet.column_dimensions[letters(place)].width = 19
        header = [(name, _FORMATS["text"]) for name in schema.names]
        columns = (map(self._styled, table.columns) for table in self._tables)
        rows = itertools.chain([header], *(zip(*each, strict=True) for each in columns))
        with _temporary_file_of(sheet):
            for row, values in enumerate(rows, 1):
                sheet.append([_new_cell(sheet, row, place, *each) for place, each in enumerate(values)])
            sheet.close()
            book.save(data)  # an archive that failed on disk would fail again when it is collected
            _check_written(data, sheet.path.lstrip("/"))
        self._file.write(data.getbuffer())

    def _styled(self, column: pa.ChunkedArray) -> Iterator[tuple[Value | None, str | None]]:
        array = plain(column.combine_chunks())
        kind, texts = family(array.type), array.cast(TEXT).to_pylist()
        if kind in TEMPORAL:
            numbers = Serial(DAY, EPOCH if kind == "date" else None).encode(array)
            values, exact = numbers.tolist(), have_serials(array)
            if kind == "date":
                exact = exact & (numbers >= FIRST_SERIAL)
            elif kind == "duration":  # a bare count would pass for days
                texts = [f"{text} {array.type.unit}" for text in texts]
        elif kind == "number" and not pa.types.is_integer(array.type):
            values = [text and float(text) for text in texts]  # so a float32 0.1 stays 0.1
            exact = np.isfinite(np.array(values, float))
            if pa.types.is_decimal(array.type):
                exact &= np.abs(np.array(values, float)) < 10.0 ** (_DIGITS - array.type.scale)
        else:
            values = array.to_pylist()
            exact = np.array([kind != "text" and abs(value or 0) < 10**_DIGITS for value in values], bool)
        style = _FORMATS.get("day" if pa.types.is_date(array.type) else kind)
        gaps = array.is_null(nan_is_null=True).to_pylist()
        for value, text, is_exact, is_gap in zip(values, texts, exact, gaps, strict=True):
            yield (None, style) if is_gap else (value, style) if is_exact else (text, _FORMATS["text"])


def _new_cell(sheet: Any, row: int, place: int, value: Value | None, format: str | None) -> Any:
    """Left to itself, openpyxl would cut text short or take it for a formula, and round a float."""
    if (not format and not isinstance(value, float)) or value is None:
        return value
    cell = library("openpyxl.cell", ".xlsx").WriteOnlyCell(sheet)
    cell.data_type = "s" if isinstance(value, str) else "n"
    cell._value = escaped(value, row, place) if isinstance(value, str) else repr(value)
    if format:
        cell.number_format = format
    return cell


@contextlib.contextmanager
def _temporary_file_of(sheet: Any) -> Iterator[None]:
    """After a failure, openpyxl would keep the sheet's file until Python exits, and then fail again.

    It writes through lxml if that is installed, which has an error of its own for a full disk.
    """
    try:
        yield
    except (OSError, getattr(sys.modules.get("lxml.etree"), "SerialisationError", OSError)) as error:
        cause = f"{getattr(error, 'strerror', None) or error}, in the folder {tempfile.gettempdir()}"
        raise OSError(getattr(error, "errno", None), cause) from error
    finally:
        for part, action in ((sheet._rows, "close"), (sheet._writer, "close"), (sheet._writer, "cleanup")):
            with contextlib.suppress(Exception):
                getattr(part, action)()


def _check_written(file: BinaryIO, part: str) -> None:
    """A sheet that was cut short lacks its closing tags."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open(part) as xml:
            expat.ParserCreate().ParseFile(xml)
    except (zipfile.BadZipFile, expat.ExpatError) as error:
        raise OSError(f"it does not read back whole ({error})") from error
