"""A column of text whose format is known. It converts any batch of its cells."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ..options import ReadOptions
from ..strings import among, by_distinct, together_by, without
from .dates import DateFormat
from .grid import unquoted
from .numbers import NumberFormat, as_numbers
from .sql import select
from .words import BooleanFormat, TextFormat

# Text is matched in exactly this case, which spares Na the element and Nan the name.
_GAPS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "null", "NULL", "\\N", ".", "?")

Format = NumberFormat | DateFormat | BooleanFormat | TextFormat


class CellError(ValueError):
    """A cell that cannot be read without a flag. `DelimitedFile` adds its row and line to the message."""

    def __init__(self, column: str, value: str, problem: str, is_stray: bool = False) -> None:
        super().__init__(problem)
        self.column, self.value, self.is_stray = column, value, is_stray


@dataclass(frozen=True)
class CsvColumn:
    name: str
    format: Format


def parsed(columns: Sequence[CsvColumn], raw: Sequence[pa.Array], options: ReadOptions) -> list[pa.Array]:
    """The values of each column's cells, null in the gaps."""

    def parse(format: Format, raw: pa.Array, name: str = "") -> pa.Array:
        return by_distinct(lambda cells: _values(CsvColumn(name, format), normalised(cells), options), raw)

    formats = [each.format for each in columns]
    keys = [each.unstyled() if isinstance(each, NumberFormat | DateFormat) else each for each in formats]
    try:
        return together_by(parse, keys, raw)
    except CellError:  # only a column on its own can say that the cell is its
        return [parse(each.format, cells, each.name) for each, cells in zip(columns, raw, strict=True)]


def _values(column: CsvColumn, cells: pa.Array, options: ReadOptions) -> pa.Array:
    observed = without(cells, are_gaps(cells, options, isinstance(column.format, TextFormat)))
    values = column.format.parse(observed)
    if values.null_count > observed.null_count:
        raise _stray(column, observed.filter(values.is_null()).drop_null()[0].as_py(), options)
    if isinstance(column.format, NumberFormat) and options.na:
        numbers = as_numbers(values).cast(pa.float64(), safe=False)
        values = without(values, among(numbers, options.na_numbers()))
    return values


def _stray(column: CsvColumn, value: str, options: ReadOptions) -> CellError:
    cure, kind = f"--na {shlex.quote(value)} if it marks a gap", "category"
    if isinstance(format := column.format, DateFormat):
        form = f"a date of the form {format.day}" if format.day else "a time of day"
        problem, cure = f"is not {form}", f"--date-format, or {cure}"
        kind = "number" if format.day == "%Y%m%d" else kind
    elif isinstance(format, NumberFormat):
        problem = "is not a number like the column's others"
    else:
        problem = "is neither true nor false"
    cure += or_as(column.name, options, kind)
    return CellError(column.name, value, f"{problem}. Correct it, or pass {cure}", is_stray=True)


def or_as(name: str, options: ReadOptions, kind: str = "category") -> str:
    """The end of a message, with the cure of another kind."""
    if options.schema is not None:  # a model's kinds are fixed
        return ""
    what = "text" if kind == "category" else "numbers"
    return f", or --kind {shlex.quote(f'{name}={kind}')} to read the column as {what}"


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
