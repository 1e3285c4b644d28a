"""The format of a column of dates and times: one for the day, and one for each form of clock after it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ..strings import LETTER, TEXT, commonest, extracted, matches, ranked, replaced, share, without
from .sql import select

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
_SAMPLE = 200


def looks_dated(cells: pa.Array) -> pa.Array:
    return matches(cells, rf"^(?:{_DAY})(?:$|[T ,]+\d)|^{_CLOCK}$")


@dataclass(frozen=True)
class DateFormat:
    day: str = "%Y-%m-%d"
    tails: tuple[str, ...] = ("",)  # commonest first
    written: str | None = None  # the format of a filled cell
    offset: timedelta = timedelta()

    @classmethod
    def readings(cls, cells: pa.Array, formats: Sequence[str] = _DAY_FORMATS) -> list[Self]:
        """Those of `formats` that read the most cells."""
        tails = extracted(cells, _TAIL).fill_null("")
        shapes = tuple(dict.fromkeys(map(_clock_format, ranked(replaced(tails, r"\d", "0")))))
        readings = [cls(day, ("",) if _has_clock(day) else shapes) for day in formats]
        distinct = cells.unique()
        for sample in (distinct[:_SAMPLE], distinct):
            counts = {each: len(each._stamps(sample).drop_null()) for each in readings}
            readings = [each for each in readings if counts[each] == max(counts.values()) > 0]
        return readings

    def styled(self, cells: pa.Array) -> Self:
        """With the padding and the time zone that most cells have."""
        written, offset = self.day + self.tails[0], timedelta()
        if "%z" in written:
            zone = commonest(extracted(cells, f"(?:{_ZONE})$"), "Z")
            digits = zone.replace(":", "").ljust(5, "0") if zone[0] in "+-" else "Z"
            offset = datetime.strptime(digits, "%z").utcoffset() or offset
            written = written.replace("%z", zone)
        sample = cells.unique()[:_SAMPLE]
        styles = [
            replace(self, written=re.sub(unpadded, r"%-\1", written), offset=offset)
            for unpadded in ("%(^)", "%([dm])", "%([HI])", "%([dmHI])")
        ]
        return max(styles, key=lambda style: share(pc.equal(style.render(self.parse(sample)), sample)))

    def parse(self, cells: pa.Array) -> pa.Array:
        stamps, formats = self._stamps(cells), self.day + "".join(self.tails)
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

    def _stamps(self, cells: pa.Array) -> pa.Array:
        formats = [self.day + tail for tail in self.tails if self.day + tail] or ["%H:%M"]
        # DuckDB would take 24 for a whole year, and words such as "epoch" for dates.
        cells = without(cells, pc.invert(matches(cells, r"\d{4}" if "%Y" in self.day else r"\d")))
        cells = replaced(replaced(cells, "(?:Z|UTC)$", "+00"), r"(:\d\d\.\d{6})\d+", r"\1")
        return select("epoch_us(try_strptime(x, $formats))", cells, formats=formats).cast(pa.timestamp("us"))


def _has_clock(format: str) -> bool:
    return bool(re.search("%-?[HI]", format))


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
