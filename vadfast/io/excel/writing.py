"""Writes a workbook: the one that was read with its gaps filled, or a new one of one sheet."""

import io
import itertools
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from ...data.frames.cells import TEMPORAL, family, plain
from ...data.notices import warn
from ..base import Block, File
from ..formats import library
from ..serial_dates import DAY, Serial, have_serials
from ..strings import TEXT
from .cells import MOST_COLUMNS, MOST_ROWS, Value, cell, letters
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


class FilledWorkbook:
    """Every part of the source's workbook, and every cell that is not filled, is copied as it is."""

    def __init__(self, file: BinaryIO, source: SheetFile) -> None:
        self._file, self._source, self._row = file, source, source.first_row
        # By row: the place, the text, the number if it is one, and whether it is a date or time.
        self._fills: dict[int, list[tuple[int, str, float | None, bool]]] = defaultdict(list)
        self._examples: dict[int, list[int]] = defaultdict(list)  # by place, some rows that are observed

    def write(self, block: Block, filled: pa.Table) -> None:
        for name, place, cells, numbers in self._source.fills(block, filled):
            observed = np.flatnonzero(block.table[name].is_valid())[:_EXAMPLES]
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
        _copy(self._source.workbook, self._file, self._source.part, markup.spliced(new))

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
        book, data = library("openpyxl", ".xlsx").Workbook(), io.BytesIO()
        book.active.title, self._styles = "Sheet1", {}
        for place, (name, format) in enumerate(_FORMATS.items(), 1):
            example = book.active.cell(1, place)
            example.number_format = format
            self._styles[name] = str(example.style_id)
        book.save(data)
        self._blank, self._part = zipfile.ZipFile(data), book.active.path.lstrip("/")

    def write(self, block: Block, filled: pa.Table) -> None:
        self._tables.append(self._source.values(block, filled))

    def finish(self) -> None:
        schema = self._tables[0].schema
        # Excel shows a date that is too wide for its column as ####.
        wide = [place + 1 for place, type in enumerate(schema.types) if family(type) == "date"]
        widths = "".join(f'<col min="{each}" max="{each}" width="19" customWidth="1"/>' for each in wide)
        start = (
            '<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main">'
            f'<dimension ref="A1:{letters(len(schema) - 1)}{self._source.rows + 1}"/>'
            f"{widths and f'<cols>{widths}</cols>'}<sheetData>"
        )
        header = [(name, self._styles["text"]) for name in schema.names]
        columns = (map(self._styled, table.columns) for table in self._tables)
        rows = itertools.chain([header], *(zip(*each, strict=True) for each in columns))
        pieces = itertools.chain([start], map(_row, itertools.count(1), rows), ["</sheetData></worksheet>"])
        _copy(self._blank, self._file, self._part, pieces)

    def _styled(self, column: pa.ChunkedArray) -> Iterator[tuple[Value | None, str]]:
        array = plain(column.combine_chunks())
        kind, texts = family(array.type), array.cast(TEXT).to_pylist()
        if kind in TEMPORAL:
            numbers = Serial(DAY, EPOCH if kind == "date" else None).encode(array)
            values, exact = (
                numbers.tolist(),
                have_serials(array) & (numbers >= FIRST_SERIAL * (kind == "date")),
            )
        elif kind == "number" and not pa.types.is_integer(array.type):
            values = [text and float(text) for text in texts]  # so a float32 0.1 stays 0.1
            exact = np.isfinite(np.array(values, float))
            if pa.types.is_decimal(array.type):
                exact &= np.abs(np.array(values, float)) < 10.0 ** (_DIGITS - array.type.scale)
        else:
            values = array.to_pylist()
            exact = np.array([kind != "text" and abs(value or 0) < 10**_DIGITS for value in values], bool)
        style = self._styles.get("day" if pa.types.is_date(array.type) else kind, "0")
        for value, text, is_exact, is_gap in zip(
            values, texts, exact, array.is_null(nan_is_null=True).to_pylist(), strict=True
        ):
            yield (None, style) if is_gap else (value, style) if is_exact else (text, self._styles["text"])


def _row(number: int, cells: Iterable[tuple[Value | None, str]]) -> str:
    xml = (
        cell(number, place, value, style) for place, (value, style) in enumerate(cells) if value is not None
    )
    return f'<row r="{number}">{"".join(xml)}</row>'


def _copy(workbook: zipfile.ZipFile, file: BinaryIO, part: str, xml: Iterable[str]) -> None:
    """With new `xml` for one part."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in dict.fromkeys(workbook.namelist()):
            with copy.open(name, "w") as stream:
                for piece in (each.encode() for each in xml) if name == part else [workbook.read(name)]:
                    stream.write(piece)
