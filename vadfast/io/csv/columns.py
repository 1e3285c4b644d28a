"""Decides what each column of text holds. A `CsvColumn` then converts any batch of its cells."""

import shlex
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..options import ReadOptions
from ..strings import among, by_distinct, matches, share, without
from .dates import DateFormat, looks_dated
from .grid import unquoted
from .numbers import MARKS, NumberFormat, are_codes, evident_mark, fits, looks_numeric
from .sql import select
from .words import BooleanFormat, TextFormat, are_booleans

# Text is matched in exactly this case, which spares Na the element and Nan the name.
_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "null", "NULL", "\\N", ".", "?")
_FEW_INVALID = 3
_FEW_LABELS = 100

Format = NumberFormat | DateFormat | BooleanFormat | TextFormat


class CellError(ValueError):
    """A cell that cannot be read without a flag. `DelimitedFile` adds its row and line to the message."""

    def __init__(self, column: str, value: str, problem: str) -> None:
        super().__init__(problem)
        self.column, self.value = column, value


@dataclass(frozen=True)
class CsvColumn:
    name: str
    format: Format
    options: ReadOptions

    def parse(self, cells: pa.Array) -> pa.Array:
        """The values of normalised cells, null in the gaps."""
        return by_distinct(self._parse, cells)

    def _parse(self, cells: pa.Array) -> pa.Array:
        observed = without(cells, are_gaps(cells, self.options, isinstance(self.format, TextFormat)))
        values = self.format.parse(observed)
        invalid = observed.filter(values.is_null()).drop_null()
        if len(invalid):
            raise self._error(invalid[0].as_py())
        if isinstance(self.format, NumberFormat):
            values = without(values, among(values.cast(pa.float64(), safe=False), self.options.na_numbers()))
        return values

    def _error(self, value: str) -> CellError:
        cure = f"--na {shlex.quote(value)} if it marks a gap"
        if isinstance(self.format, DateFormat):
            form = f"a date of the form {self.format.day}" if self.format.day else "a time of day"
            problem, cure = f"is not {form}", f"--date-format, or {cure}"
        elif isinstance(self.format, NumberFormat):
            problem = "is not a number like the column's others"
        else:
            problem = "is neither true nor false"
        cure += _or_as_text(self.name, self.options)
        return CellError(self.name, value, f"{problem}. Correct it, or pass {cure}")


def normalised(raw: pa.Array) -> pa.Array:
    """Without quotes or padding, and with one form of each accented letter."""
    cells = pc.utf8_trim_whitespace(unquoted(raw))
    if not pc.string_is_ascii(cells).false_count:
        return cells
    # Arrow's own utf8_normalize takes the letters apart instead, at least up to version 25.
    return by_distinct(partial(select, "nfc_normalize(x)"), cells)


def are_gaps(cells: pa.Array, options: ReadOptions, in_text: bool) -> pa.Array:
    if in_text:
        usual = among(cells, [gap for gap in _GAPS if gap not in options.not_na])
    else:
        usual = among(pc.utf8_lower(cells), [gap.lower() for gap in _GAPS])
    # A column of numbers also compares its values. Here, 1,000 might be a thousand.
    wholes = [f"{number:.0f}" for number in options.na_numbers() if number.is_integer()]
    spellings = [whole + end for whole in wholes for end in ("", ".0", ",0", ".00", ",00")]
    return pc.or_(usual, among(cells, [*map(str.strip, options.na), *spellings]))


def infer_columns(table: Mapping[str, pa.Array], options: ReadOptions, delimiter: str) -> list[CsvColumn]:
    """From normalised cells. Where a column can be read two ways, the file's other columns may settle it."""
    observed = {
        name: cells.filter(pc.invert(are_gaps(cells, options, False))) for name, cells in table.items()
    }
    kinds = dict(zip(table, options.kinds_of(list(table)), strict=True))
    dates = {name: _date_readings(name, cells, kinds[name], options) for name, cells in observed.items()}
    marks = {
        name: options.decimal or evident_mark(cells.unique())
        for name, cells in observed.items()
        if not dates[name] and _are_numbers(cells, kinds[name])
    }
    file_days = {readings[0].day for readings in dates.values() if len(readings) == 1}
    file_marks = {mark: name for name, mark in marks.items() if mark}
    if len(file_marks) > 1:
        warn(f"column {file_marks[',']!r} is read with decimal commas, but {file_marks['.']!r} with points")

    def format_of(name: str) -> Format:
        cells, kind = observed[name], kinds[name]
        if dates[name]:
            return _only_reading(name, cells, dates[name], file_days).styled(cells)
        if name in marks:
            mark = marks[name] or _only_mark(name, cells.unique(), file_marks, delimiter)
            may_be_whole = kind != "number" and len(cells) > 0
            return NumberFormat.infer(cells.unique(), mark, may_be_whole, options.na_numbers())
        if kind == "date":
            return DateFormat()
        if kind == "boolean" or (kind is None and are_booleans(cells)):
            return BooleanFormat.infer(cells)
        if kind is None:
            _warn_if_nearly_values(name, cells)
        if kind != "passthrough":
            _warn_of_lookalikes(name, cells.unique())
            if "NA" not in (*options.na, *options.not_na):
                _check_na_is_no_code(name, table[name], cells)
        return TextFormat()

    return [CsvColumn(name, format_of(name), options) for name in table]


def _mostly(cells: pa.Array, alike: pa.Array) -> bool:
    """Whether the cells that are not `alike` are slips, rather than signs of a column of text."""
    if share(alike) >= 0.9:
        return True
    invalid, others = len(cells.filter(pc.invert(alike)).unique()), len(cells.filter(alike).unique())
    return 0 < invalid <= _FEW_INVALID and (share(alike) > 0.5 or others > _FEW_INVALID * invalid)


def _are_numbers(cells: pa.Array, kind: str | None) -> bool:
    if kind is not None:
        return kind in ("number", "integer")
    if len(cells) == 0:
        return True
    return share(are_codes(cells.unique())) == 0 and _mostly(cells, by_distinct(looks_numeric, cells))


def _warn_if_nearly_values(name: str, cells: pa.Array) -> None:
    """Of a column that is read as text, though the user may take it for numbers or dates."""
    labels = cells.unique()
    for what, test in (("numbers", looks_numeric), ("dates", looks_dated)):
        alike = test(labels)
        invalid = labels.filter(pc.invert(alike))
        if what == "numbers" and not len(invalid) and len(pc.utf8_length(labels).unique()) > 1:
            invalid = labels.filter(are_codes(labels))  # of one width, they are plainly codes
        if len(invalid) and (share(alike) > 0.5 or share(among(cells, labels.filter(alike))) >= 0.5):
            example = invalid[0].as_py()
            return warn(f"column {name!r} mixes {what} with text such as {example!r}, so it is read as text")


def _only_mark(name: str, cells: pa.Array, file_marks: Collection[str], delimiter: str) -> str:
    """The decimal mark of a column that does not show its own."""
    readable = cells.filter(fits(cells, "."))
    marked = readable.filter(matches(readable, f"[{MARKS}]"))
    if len(marked) == 0:
        return next(iter(file_marks), ".")
    value = marked[0].as_py()
    # Where commas separate, points are seldom thousands.
    signs = [*file_marks, *(["."] if delimiter == "," and "." in value else [])]
    # Beside 968, 1,360 looks like a thousand and more, so one sign is not enough to make it a decimal.
    if len(set(signs)) == 1 and (signs[0] not in value or len(marked) == len(readable) or len(signs) > 1):
        return signs[0]
    problem = "could have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,"
    raise CellError(name, value, problem)


def _date_readings(name: str, cells: pa.Array, kind: str | None, options: ReadOptions) -> list[DateFormat]:
    if kind not in (None, "date") or len(cells) == 0:
        return []
    dated = kind == "date" or _mostly(cells, by_distinct(looks_dated, cells))
    if options.date_formats:
        given = DateFormat.readings(cells, options.date_formats)[:1]
        if given and (dated or _mostly(cells, given[0].parse(cells).is_valid())):
            return given
    readings = DateFormat.readings(cells) if dated else []
    if dated and not readings:
        problem = f"is not a date in a known form. Pass --date-format{_or_as_text(name, options)}"
        raise CellError(name, cells[0].as_py(), problem)
    return readings


def _only_reading(name: str, cells: pa.Array, readings: list[DateFormat], file_days: set[str]) -> DateFormat:
    first, *others = [reading for reading in readings if reading.day in file_days] or readings
    for other in others:
        differ = cells.filter(pc.not_equal(*(each.parse(cells).cast(pa.string()) for each in (first, other))))
        if len(differ):
            flags = " or ".join(f"--date-format {shlex.quote(each.day)}" for each in (first, *others))
            raise CellError(name, differ[0].as_py(), f"can be read in more than one way. Pass {flags}")
    return first


def _check_na_is_no_code(name: str, cells: pa.Array, observed: pa.Array) -> None:
    if pc.any(pc.equal(cells, "NA")).as_py() and share(matches(observed, "^[A-Z]{2}$")) > 0.5:
        problem = "could be a gap or one of the column's two-letter codes. Pass --na NA or --not-na NA"
        raise CellError(name, "NA", problem)


def _warn_of_lookalikes(name: str, labels: pa.Array) -> None:
    seen: dict[str, str] = {}
    for label in labels.to_pylist() if len(labels) <= _FEW_LABELS else ():
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            return warn(f"column {name!r} has both {other!r} and {label!r}, which count as different values")


def _or_as_text(name: str, options: ReadOptions) -> str:
    if options.schema is not None:  # a model's kinds are fixed
        return ""
    return f", or --kind {shlex.quote(f'{name}=category')} to read the column as text"
