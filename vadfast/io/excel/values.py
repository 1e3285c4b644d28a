"""The values of a sheet's cells. A date is a number in a format, and such a cell can hold any number."""

import functools
import re
from collections import defaultdict
from datetime import date, datetime, time, timedelta
from typing import Any

from ...data.notices import warn
from ..formats import library
from .cells import letters

EPOCH, FIRST_SERIAL = date(1899, 12, 30), 61  # Excel has a 29 February 1900, so earlier days are off by one
KEPT = "#KEPT!"  # goes before a number among dates, which is a gap to the model and a value to the output
_LEAST_HIDDEN_DAY = 10_000  # in a clock's format, a smaller number is a duration
# Literal text, padding, colours, locales, fractions of a second, and the formats for other signs.
_NO_CODE = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^]]*\]|(?<=s)\.0+|;.*')

Places = set[tuple[int, int]]  # rows from 1, and columns from 0
Columns = dict[int, dict[int, Any]]  # by column, and then by row


def read_values(sheet: Any, skip: int, unread: Places, gaps: list[float]) -> tuple[Columns, Places]:
    """With the places of the cells that are `KEPT`.

    The sheet's own `iter_rows` makes errors of numbers that are no dates, and drops cells out of order.
    """
    reader, cells = (library(f"openpyxl.{name}", ".xlsx") for name in ("worksheet._reader", "cell.read_only"))
    columns: Columns = defaultdict(dict)
    formats: Columns = defaultdict(dict)
    for row, found in reader.WorkSheetParser(sheet._get_source(), sheet._shared_strings, True).parse():
        for cell in found:
            place = cell["column"] - 1
            if cell["value"] is None or row <= skip or (row, place) in unread:
                continue
            columns[place][row] = "#N/A" if cell["data_type"] == "e" else cell["value"]
            if cell["data_type"] == "n" and cell["style_id"] in sheet.parent._date_formats:
                formats[place][row] = _shown(cells.ReadOnlyCell(sheet, **cell).number_format)
    kept: Places = set()
    for place, shown in formats.items():
        kept |= {(row, place) for row in _convert(place, columns[place], shown, sheet.parent.epoch, gaps)}
    return columns, kept


def _convert(
    place: int, cells: dict[int, Any], shown: dict[int, str], epoch: datetime, gaps: list[float]
) -> list[int]:
    """Puts a column's dates and times in place of their numbers. Returns the rows that are `KEPT`."""
    moments = {row: _moment(cells[row], each, epoch) for row, each in shown.items() if each != "number"}
    dates = {row: each for row, each in moments.items() if isinstance(each, datetime)}
    others = [row for row in moments if row not in dates] if dates else []
    is_dates = len(dates) > len(others)  # else it may be times, with a date or two among them
    strays = [row for row in others if shown[row] == "day" or (is_dates and moments[row] is None)]
    for row in strays:
        del moments[row]
    if kept := [row for row in strays if cells[row] not in gaps]:
        warn(
            f"{len(kept):,} number(s) among dates, from {cells[kept[0]]} in cell {letters(place)}{kept[0]}, "
            "are left out of the fit, and kept as they are"
        )
    if odd := next((row for row, each in moments.items() if each is None and cells[row] not in gaps), None):
        warn(
            f"{cells[odd]} in cell {letters(place)}{odd} is no date or time of day, so its column is numbers"
        )
    cells |= dates if odd else {row: each for row, each in moments.items() if each}
    cells |= {row: f"{KEPT}{cells[row]}" for row in kept}
    return kept


@functools.cache
def _shown(format: str) -> str:
    """A day, a clock or a number. A duration is a number of days."""
    codes = _NO_CODE.sub("", format.lower())
    if re.search(r"[\[0#]", codes):
        return "number"
    return "clock" if re.fullmatch("[^dy]*[hs][^dy]*", codes) else "day"


def _moment(number: float, shown: str, epoch: datetime) -> datetime | time | None:
    if not 0 <= number <= (datetime.max - epoch).days + 86_399.999 / 86_400:
        return None
    span = timedelta(milliseconds=round(number * 86_400_000))
    is_early = epoch.date() == EPOCH and span.days < FIRST_SERIAL
    if not span.days and (shown == "clock" or is_early):
        return (epoch + span).time()
    if (shown == "clock" and span.days < _LEAST_HIDDEN_DAY) or (is_early and span.days == FIRST_SERIAL - 1):
        return None
    return epoch + span + timedelta(days=is_early)
