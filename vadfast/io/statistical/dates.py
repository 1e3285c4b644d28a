"""A statistical package stores a date as a number. Only the variable's display format says that it is one."""

import re
from datetime import date
from typing import NamedTuple

import pyarrow as pa

from ..serial_dates import DAY, MILLISECOND, SECOND, Serial

_1582, _1960 = date(1582, 10, 14), date(1960, 1, 1)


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
# Each package's are in the order: dates, datetimes, times. Stata's weeks, months and quarters stay integers.
_FORMATS = {
    ".dta": (
        DateFormats("%-?t?d.*", Serial(DAY, _1960), "%td", shows_days=True),
        DateFormats("%-?t[cC](?![Hh][^DdNnYy]*$).*", Serial(MILLISECOND, _1960), "%tc"),
        DateFormats("%-?t[cC].*", Serial(MILLISECOND), "%tcHH:MM:SS"),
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
    dates, datetimes, times = _FORMATS[suffix]
    return dates if pa.types.is_date(type) else datetimes if pa.types.is_timestamp(type) else times
