"""A statistical package stores a date as a number. Only the variable's display format says that it is one."""

import re
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..serial_dates import DAY, MILLISECOND, SECOND, Serial

_1582, _1960 = date(1582, 10, 14), date(1960, 1, 1)
# The days that began after a leap second, and their midnights in milliseconds since 1960.
_LEAP_DAYS = sorted(
    [date(year, 1, 1) for year in (*range(1973, 1981), 1988, 1990, 1991, 1996, 1999, 2006, 2009, 2017)]
    + [date(year, 7, 1) for year in (1972, 1981, 1982, 1983, 1985, 1992, 1993, 1994, 1997, 2012, 2015)]
)
_LEAPS = np.array([(day - _1960).days * DAY // MILLISECOND for day in _LEAP_DAYS])


class _LeapSerial(Serial):
    """Stata's %tC counts leap seconds. No other format has 23:59:60, so that is read as 23:59:59."""

    def decode(self, counts: np.ndarray, as_days: bool) -> pa.Array | None:
        starts = _LEAPS + 1000 * np.arange(len(_LEAPS))
        return super().decode(counts - 1000 * np.searchsorted(starts, counts, "right"), as_days)

    def encode(self, array: pa.Array) -> np.ndarray:
        counts = super().encode(array)
        return counts + 1000 * np.searchsorted(_LEAPS, counts, "right")


class DateFormats(NamedTuple):
    pattern: str  # of the display formats
    serial: Serial
    usual: str = ""  # the one for a new variable
    shows_days: bool = False


_WIDTH = r"\d*(?:\.\d*)?"
_SAS_DATES = (
    "(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(?:B|E|IS)8601DA|DATE|JULIAN|MONYY|YYMON|NLDATE"
    "|WEEKDAT[EX]|WORDDAT[EX]|EURDFD[DE]"
)
_SAS = (
    DateFormats(f"(?:{_SAS_DATES}){_WIDTH}", Serial(DAY, _1960), shows_days=True),
    DateFormats(
        f"(?:(?:B|E|IS)8601D[TN]|DATETIME|DTDATE|(?:DATE|MDY)AMPM|NLDATM){_WIDTH}", Serial(SECOND, _1960)
    ),
    DateFormats(f"(?:(?:B|E|IS)8601TM|TIME(?:AMPM)?|TOD|HHMM|MMSS){_WIDTH}", Serial(SECOND)),
)
# Each package's start with dates, datetimes and times. Stata's weeks, months and quarters stay integers.
_FORMATS = {
    ".dta": (
        DateFormats("%-?t?d.*", Serial(DAY, _1960), "%td", shows_days=True),
        DateFormats("%-?tc(?![Hh][^DdNnYy]*$).*", Serial(MILLISECOND, _1960), "%tc"),
        DateFormats("%-?tc.*", Serial(MILLISECOND), "%tcHH:MM:SS"),
        DateFormats("%-?tC(?![Hh][^DdNnYy]*$).*", _LeapSerial(MILLISECOND, _1960)),
        DateFormats("%-?tC.*", _LeapSerial(MILLISECOND)),
    ),
    ".sav": (
        DateFormats(f"(?:[AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH}", Serial(SECOND, _1582), "SDATE10", True),
        DateFormats(f"(?:DATETIME|YMDHMS){_WIDTH}", Serial(SECOND, _1582), "DATETIME20"),
        DateFormats(f"[DM]?TIME{_WIDTH}", Serial(SECOND), "TIME8"),
    ),
    ".sas7bdat": _SAS,
    ".xpt": _SAS,
}


def named_by(format: str, suffix: str) -> DateFormats | None:
    format = format if suffix == ".dta" else format.upper()
    return next((each for each in _FORMATS[suffix] if re.fullmatch(each.pattern, format)), None)


def suited_to(type: pa.DataType, suffix: str) -> DateFormats:
    dates, datetimes, times = _FORMATS[suffix][:3]
    return dates if pa.types.is_date(type) else datetimes if pa.types.is_timestamp(type) else times
