"""The format of a column of dates and times: one for the day, and one for each form of clock after it.

A query costs milliseconds, so the functions here take all the columns at once.
"""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from ..strings import LETTER, TEXT, by_distinct, commonest, extracted, matches, replaced, together_by, without
from .sql import select

FIRST_YEAR = 1969  # of those with two digits, in DuckDB as in POSIX
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
_ZONE = r"Z|UTC|[-+]\d\d(?::?\d\d)?"
_TAIL = rf"(?:^|[T ]|, ){_CLOCK}(?: ?(?:{_ZONE}))?$"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|\d\d?[- ]{LETTER}{{3,9}}[- ]\d\d(?:\d\d)?|{LETTER}{{3,9}} \d\d?,? \d{{4}}"
)
_YEARS = ("%Y", "%y")
_DAY_FORMATS = (
    "",  # a clock alone
    "%H.%M.%S",
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(
        mark.join((*order, year))
        for mark in "/.-"
        for year in _YEARS
        for order in (("%d", "%m"), ("%m", "%d"))
    ),
    *(mark.join(("%d", month, year)) for mark in " -" for year in _YEARS for month in ("%b", "%B")),
    *(f"{month} %d{comma} %Y" for month in ("%b", "%B") for comma in (",", "")),
    "%y-%m-%d",
    "%y/%m/%d",
)
# Compact formats have no marks between the fields. Only the first is plain enough to be read unasked.
_COMPACT_FORMATS = ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%m", "%y%m%d", "%d%m%y", "%m%d%y")
_FIELDS = {
    "%Y": r"(?:1[89]|20)\d\d",
    "%y": r"\d\d",
    "%m": "(?:0[1-9]|1[0-2])",
    "%d": r"(?:0[1-9]|[12]\d|3[01])",
}
_COMPACT_CLOCK = rf"[-T_ ]?(?:[01]\d|2[0-3])(?:[0-5]\d){{0,2}}(?:{_ZONE})?"
_FLOAT = r"(?:\.0)?"  # as pandas writes whole numbers that have gaps among them
_PADDINGS = ("%(^)", "%([dm])", "%([HI])", "%([dmHI])")
_SAMPLE = 200


def looks_dated(cells: pa.Array) -> pa.Array:
    return matches(cells, rf"^(?:{_DAY})(?:$|[T ,]+\d)|^{_CLOCK}$")


def are_compact(cells: pa.Array) -> pa.Array:
    """Which cells are like 20220517 or 202205171230."""
    return matches(cells, rf"^{_valid(_COMPACT_FORMATS[0])}(?:(?:{_COMPACT_CLOCK})?{_FLOAT}$|[T ]{_CLOCK})")


def may_be_compact(cells: pa.Array) -> pa.Array:
    """Which cells are like 17052022, 202205 or 220517, with or without a leading zero."""
    days = (
        _valid(day).replace("(?:0", "(?:^0?", 1) if day[1] in "dm" else _valid(day)
        for day in _COMPACT_FORMATS
    )
    return matches(cells, rf"^(?:{'|'.join(days)}){_FLOAT}$")


def _valid(day: str) -> str:
    return re.sub("%.", lambda field: _FIELDS[field[0]], day)


@dataclass(frozen=True)
class DateFormat:
    day: str = "%Y-%m-%d"
    tails: tuple[str, ...] = ("",)  # commonest first
    first_year: int = FIRST_YEAR
    written: str | None = None  # the format of a filled cell
    offset: timedelta = timedelta()

    def unstyled(self) -> Self:
        """Reads the same cells, and equals the formats of more columns."""
        return type(self)(self.day, tuple(sorted(self.tails)), self.first_year)

    def parse(self, cells: pa.Array) -> pa.Array:
        stamps, formats = self.stamps(cells), self.day + "".join(self.tails)
        if not _has_clock(formats):
            return stamps.cast(pa.date32())
        if not re.search("%-?[Yy]", formats):
            return stamps.cast(pa.time64("us"))
        return stamps.cast(pa.timestamp("us", "UTC" if "%z" in formats else None))

    def render(self, values: pa.Array) -> pa.Array:
        if self.written is None:
            return values.cast(TEXT)
        if pa.types.is_time(values.type):
            values = values.cast(pa.time64("us"), safe=False).cast(pa.int64())
        local = pc.add(values.cast(pa.timestamp("us"), safe=False), self.offset)
        return select("strftime(x, $format)", local, format=self.written)

    def stamps(self, cells: pa.Array) -> pa.Array:
        formats = [self.day + tail for tail in self.tails if self.day + tail] or ["%H:%M"]
        cells = _in_full(cells, self.day)
        if any("%z" in each for each in formats):
            cells = replaced(cells, "(?:Z|UTC)$", "+00")
        if any("%f" in each for each in formats):
            cells = replaced(cells, r"(:\d\d\.\d{6})\d+", r"\1")
        stamp = "try_strptime(x, $formats)"
        if "%y" in self.day.replace("%-", "%") and self.first_year != FIRST_YEAR:
            stamp += f" - to_years(100 * floor((year({stamp}) - {self.first_year:d}) / 100)::INT)"
        return select(f"epoch_us({stamp})", cells, formats=formats).cast(pa.timestamp("us"))


def _in_full(cells: pa.Array, day: str) -> pa.Array:
    """Null where DuckDB is too lenient. It takes 24 for a whole year, and 123411 or "epoch" for a date."""
    needed = r"\d{4}" if "%Y" in day else r"\d"
    if re.fullmatch("(?:%[YymdHMS])+", day):
        if not day.startswith("%Y"):  # a program that took the cells for numbers has dropped their zeros
            cells = replaced(cells, rf"^(\d{{{len(day) + 2 * day.count('%Y') - 1}}})(\D|$)", r"0\1\2")
        needed = "^" + re.sub("%.", lambda field: r"(?:1[3-9]|2\d)\d\d" if field[0] == "%Y" else r"\d\d", day)
    return without(cells, pc.invert(matches(cells, needed)))


class Reading(NamedTuple):
    format: DateFormat
    stamps: pa.Array  # of the column's distinct cells


def candidates(shapes: Mapping[str, int], days: Sequence[str], first_year: int) -> list[DateFormat]:
    """A format for each of `days`, or if there are none, for each known one that suits some of the shapes."""
    tails = Counter[str]()
    for shape, count in shapes.items():
        tails[_tail(shape)] += count
    if not days:
        suited = frozenset().union(*map(_suited_days, shapes))
        days = [day for day in (*_DAY_FORMATS, *_COMPACT_FORMATS) if day in suited]
    ranked = tuple(tail for tail, _ in tails.most_common())
    return [DateFormat(day, ("",) if _has_clock(day) else ranked, first_year) for day in days]


def best_readings(columns: Mapping[str, tuple[pa.Array, list[DateFormat]]]) -> dict[str, list[Reading]]:
    """For each column's distinct cells and candidates, those that read the most."""
    tried = [(name, cells, each) for name, (cells, formats) in columns.items() for each in formats]
    stamps = together_by(
        lambda format, cells: by_distinct(format.stamps, cells),
        [each.unstyled() for _, _, each in tried],
        [cells for _, cells, _ in tried],
    )
    readings: dict[str, list[Reading]] = {name: [] for name in columns}
    for (name, cells, format), values in zip(tried, stamps, strict=True):
        least = readings[name][0].stamps.null_count if readings[name] else len(cells) - 1
        if values.null_count < least:
            readings[name].clear()
        if values.null_count <= least:
            readings[name].append(Reading(format, values))
    return readings


def styled(columns: Mapping[str, tuple[pa.Array, Reading]]) -> dict[str, DateFormat]:
    """For each column's distinct cells and reading, its format with the padding that most of them have."""
    zoned = {name: _zoned(reading.format, cells) for name, (cells, reading) in columns.items()}
    best, wrong = dict(zoned), dict.fromkeys(columns, _SAMPLE + 1)
    for unpadded in _PADDINGS:
        styles = {
            name: replace(format, written=re.sub(unpadded, r"%-\1", format.written or ""))
            for name, format in zoned.items()
            if wrong[name]
        }
        stamps = [columns[name][1].stamps[:_SAMPLE] for name in styles]
        texts = together_by(DateFormat.render, list(styles.values()), stamps)
        for (name, style), text in zip(styles.items(), texts, strict=True):
            if (count := pc.equal(text, columns[name][0][:_SAMPLE]).false_count) < wrong[name]:
                best[name], wrong[name] = style, count
            if style.day in _COMPACT_FORMATS:  # without its zeros it could not be read
                wrong[name] = 0
    return best


def _zoned(format: DateFormat, cells: pa.Array) -> DateFormat:
    """Written in the time zone that most cells have."""
    written, offset = format.day + format.tails[0], timedelta()
    if "%z" in written:
        zone = commonest(extracted(cells, f"(?:{_ZONE})$"), "Z")
        digits = zone.replace(":", "").ljust(5, "0") if zone[0] in "+-" else "Z"
        offset = datetime.strptime(digits, "%z").utcoffset() or offset
        written = written.replace("%z", zone)
    return replace(format, written=written, offset=offset)


def _has_clock(format: str) -> bool:
    return bool(re.search("%-?[HI]", format))


@functools.lru_cache(4096)
def _suited_days(shape: str) -> frozenset[str]:
    """The known formats that have the marks of this shape, in its order."""
    if re.match(r"\d{5}", shape):
        return frozenset(_COMPACT_FORMATS)
    outline = re.sub(r"\s+", " ", re.sub(f"{LETTER}+", "a", shape))
    outline = re.sub(r"\d+", lambda digits: "Y" if len(digits[0]) == 4 else "1", outline)
    fields = {"%Y": "Y", "%b": "a", "%B": "a"}
    starts = {
        day: re.sub("%.", lambda field: fields.get(field[0], "1"), day or "%H:") for day in _DAY_FORMATS
    }
    return frozenset(day for day, start in starts.items() if outline.startswith(start))


@functools.lru_cache(4096)
def _tail(shape: str) -> str:
    """The format of what follows the day."""
    if found := re.search(_TAIL, shape):
        return _clock_format(found[0].replace("1", "0"))
    if found := re.fullmatch(rf"\d{{8}}([-T_ ]?)((?:\d\d){{1,3}})(?:({_ZONE})|(\.0))?", shape):
        return found[1] + "%H%M%S"[: len(found[2])] + ("%z" if found[3] else found[4] or "")
    return ".0" if re.fullmatch(r"\d{5,8}\.0", shape) else ""


def _clock_format(shape: str) -> str:
    """The format of a clock whose digits are all 0."""
    hour = "%I" if "m" in shape.lower() else "%H"
    for pattern, directive in (
        (f"(?:{_ZONE})$", "%z"),
        ("[AaPp][Mm]", "%p"),
        (r"\.000\b", ".%g"),
        (r"\.0+", ".%f"),
        ("00?:00", f"{hour}:%M"),
        (":00", ":%S"),
    ):
        shape = re.sub(pattern, directive, shape)
    return shape
