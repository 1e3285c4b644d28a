"""The format of a column of numbers: decimal mark, thousands, sign, currency or unit, and precision.

A format is learned from the shapes of the cells, which are few and are much the same in every column.
"""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.cells import family
from ..strings import LETTER, TEXT, join, matches, replaced, shapes_of, weightiest, without

MARKS = ".,"
_SPACES, _MINUSES = " \u00a0\u202f", "-\u2212"
_SPACE, _SIGN = f"[{_SPACES}]", f"[{_MINUSES}+]"
_CURRENCY = (
    "[$\u00a2-\u00a5\u058f\u060b\u09f2\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6]"
)
_PREFIX = rf"(?:[A-Z]{{0,2}}{_CURRENCY}|USD|EUR|GBP|CHF|JPY){_SPACE}*"
# A unit has to stand apart or be a common one, since 1st and 12A are not amounts.
_SUFFIX = rf"(?:{_SPACE}?(?:%|{_CURRENCY}|°[CF]?)|[kcm]?[gm]|m[ls]|lbs?|{_SPACE}(?:{LETTER}|[/²³])+)"
# Accounts put a negative amount in parentheses, or its sign last, on either side of the unit.
_OPEN, _CLOSE = rf"(?:{_SIGN}|\( ?)?", rf"(?: ?[{_MINUSES})])?"
_SIGNS = {"": "+", "+": "+", "-": "-", "(_)": "()", "_-": "_-"}  # by what stands around the digits
RELATION = f"(?:[<>]=?|[\u2264\u2265]){_SPACE}*"  # makes a number a detection limit
_MOST_DIGITS = 18  # of a 64-bit integer


def _digits(mark: str) -> str:
    group = f"[{MARKS.replace(mark, '')}'\u2019{_SPACES}]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"  # the last is India's
    if mark == ",":
        whole = whole.rpartition("|")[0]
    return rf"(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)"


def _pattern(mark: str) -> str:
    return (
        rf"^(?P<before>{_OPEN}(?P<prefix>(?:{_PREFIX})?){_OPEN})(?P<digits>{_digits(mark)})"
        rf"(?P<exponent>(?:[eE][-+]?\d{{1,3}})?)(?P<after>{_CLOSE}(?P<suffix>{_SUFFIX}?){_CLOSE})$"
    )


def fits(cells: pa.Array, mark: str) -> pa.Array:
    """Which cells are numbers or limits under this decimal mark. 1.234 and 1,234 are numbers under both."""
    return matches(replaced(cells, f"^{RELATION}", ""), _pattern(mark))


def looks_limited(cells: pa.Array) -> pa.Array:
    """Which cells are detection limits, such as <0.5, or the open ends of bands."""
    return pc.and_(matches(cells, f"^{RELATION}"), looks_numeric(cells))


def looks_numeric(cells: pa.Array) -> pa.Array:
    """Which cells a person would take for numbers, whether or not they can be read."""
    digits = rf"(?:{_digits('.')}|{_digits(',')})(?:[eE][-+]?\d+)?"
    amount = rf"{_OPEN}(?:{_PREFIX})?{_OPEN}{digits}{_CLOSE}{_SUFFIX}?{_CLOSE}"
    return matches(cells, rf"^(?:[(~]|{RELATION})?{amount}$")


def are_codes(cells: pa.Array) -> pa.Array:
    """Leading zeros, or more digits than an integer holds: arithmetic would spoil them."""
    return matches(cells, rf"^(?:0\d+|\d{{{_MOST_DIGITS + 1},}})$")


class _Parts(NamedTuple):
    unit: tuple[str, str]  # before and after the digits, without spaces
    sign: str  # one of the values of _SIGNS
    around: tuple[str, str]  # all the text before and after the digits
    group: str
    places: int | None  # None with no decimal mark
    exponent: bool
    long: bool  # for an integer


_COMPILED = {mark: re.compile(_pattern(mark), re.ASCII) for mark in MARKS}


@functools.lru_cache(4096)
def _parts(shape: str, mark: str) -> _Parts | None:
    if not (found := _COMPILED[mark].fullmatch(shape)):
        return None
    before, prefix, digits, exponent, after, suffix = found.groups()
    opening, closing = before.replace(prefix, "").replace(" ", ""), after.replace(suffix, "").replace(" ", "")
    if not (sign := _SIGNS.get((opening + "_" * bool(closing) + closing).replace("\u2212", "-"))):
        return None
    whole, has_mark, decimals = digits.partition(mark)
    groups = re.sub(r"\d", "", whole)
    return _Parts(
        (prefix.strip(_SPACES), suffix.strip(_SPACES)),
        sign,
        (before.removeprefix("+"), after),
        groups[:1],
        len(decimals) if has_mark else None,
        bool(exponent),
        len(whole) - len(groups) > _MOST_DIGITS,
    )


@dataclass(frozen=True)
class NumberStyle:
    """How a filled cell is written."""

    positive: tuple[str, str] = ("", "")  # the text before and after the digits
    negative: tuple[str, str] = ("-", "")
    group: str = ""
    scientific: bool = False
    least_places: int = 0
    most_places: int = 0
    spread: float | None = None


@dataclass(frozen=True)
class NumberFormat:
    mark: str = "."
    unit: tuple[str, str] = ("", "")
    minus: str = "-"  # a column has one way to show it, so (3) beside -5 is something else
    whole: bool = False
    style: NumberStyle = NumberStyle()

    @classmethod
    def infer(cls, shapes: Mapping[str, int], mark: str) -> Self:
        """Enough to read the cells as floats. `shapes` has the number of cells of each."""
        cells = _counted_parts(shapes, mark)
        unit = weightiest(((each.unit, count) for each, count in cells), ("", ""))
        return cls(mark, unit, weightiest(((each.sign, n) for each, n in cells if each.sign != "+"), "-"))

    def styled(self, shapes: Mapping[str, int], values: np.ndarray, may_be_whole: bool) -> Self:
        """From the shapes and the distinct values of the observed cells."""
        cells = _counted_parts(shapes, self.mark)
        unit = self.unit
        negative = weightiest(((each.around, n) for each, n in cells if each.sign != "+"), None)
        if negative:
            unit = (re.sub(rf"{_SIGN}|\( ?", "", negative[0]), re.sub(rf" ?[{_MINUSES})]", "", negative[1]))
        before, after = weightiest(((each.around, n) for each, n in cells if each.sign == "+"), unit)
        before = re.sub(rf"\+|(?<={_SPACE}){_SPACE}+", "", before)
        places = [each.places or 0 for each, _ in cells] or [0]
        exponents = sum(count for each, count in cells if each.exponent)
        with np.errstate(all="ignore"):
            spread = float(values.std()) if len(values) else 0.0
        style = NumberStyle(
            (before, after),
            negative or (f"-{before}", after),
            weightiest(((each.group, count) for each, count in cells if each.group), ""),
            2 * exponents > sum(count for _, count in cells),
            min(places),
            max(places),
            spread if 0 < spread < math.inf else None,
        )
        fractional = exponents or any(each.places is not None or each.long for each, _ in cells)
        return replace(self, whole=may_be_whole and not fractional, style=style)

    def unstyled(self) -> Self:
        """Reads the same cells, and equals the formats of more columns."""
        return type(self)(self.mark, self.unit, self.minus, self.whole)

    def numbers(self, cells: pa.Array) -> pa.Array:
        return self.parse(cells)

    def parse(self, cells: pa.Array) -> pa.Array:
        type = pa.int64() if self.whole else pa.float64()
        integer = rf"^-?\d{{1,{_MOST_DIGITS}}}$"
        bare = integer if self.whole else rf"^-?\d+(?:[{self.mark}]\d+)?(?:[eE][-+]?\d{{1,3}})?$"
        if any(self.unit) or self.minus != "-" or matches(cells, bare).false_count:
            cells = self._bare(cells)
            if self.whole:
                cells = replaced(cells, rf"[{self.mark}]0*$", "")
                cells = without(cells, pc.invert(matches(cells, integer)))
        return (cells if self.mark == "." else pc.replace_substring(cells, ",", ".")).cast(type)

    def _bare(self, cells: pa.Array) -> pa.Array:
        """With only a minus sign, digits, the decimal mark and an exponent, or null if it is no number."""
        shapes = shapes_of(cells).dictionary_encode()
        signs = pa.array(map(self._sign, shapes.dictionary.to_pylist()), TEXT).take(shapes.indices)
        for unit in filter(None, self.unit):  # it may hold an e
            cells = pc.replace_substring(cells, unit, "")
        digits = pc.ascii_trim(replaced(cells, rf"[^-+\deE{self.mark}]+", ""), "-+")
        return join(signs, digits)

    def _sign(self, shape: str) -> str | None:
        parts = _parts(shape, self.mark)
        if parts and parts.unit == self.unit and parts.sign in ("+", self.minus):
            return "" if parts.sign == "+" else "-"
        return None

    def render(self, values: pa.Array) -> pa.Array:
        numbers = as_numbers(values).to_pylist()
        return pa.array([None if value is None else self._spelled(value) for value in numbers], TEXT)

    def rounding(self, value: float) -> float:
        """The step between the numbers that `render` can give near this one."""
        step = 10.0 ** -self._places(abs(value))
        return step * abs(value) if self.style.scientific else step

    def _spelled(self, value: float, more_places: int = 0) -> str:
        style, digits = self.style, self._digits(abs(value), more_places)
        before, after = style.negative if value < 0 and digits.strip("0.") else style.positive
        return before + digits.translate({ord("."): self.mark, ord(","): style.group}) + after

    def _digits(self, value: float, more_places: int) -> str:
        style = self.style
        if isinstance(value, int) or not math.isfinite(value):
            return f"{value:,}"
        places = self._places(value) + more_places
        if style.scientific:
            return f"{value:.{places}e}"
        whole, _, decimals = f"{value:,.{places}f}".partition(".")
        return f"{whole}.{decimals.rstrip('0').ljust(style.least_places, '0')}".removesuffix(".")

    def _places(self, size: float) -> int:
        """The column's decimals, or more where those are coarser than a hundredth of its spread."""
        style = self.style
        if style.scientific:
            return max(style.most_places, 4)
        step = style.spread / 100 if style.spread else size / 1e4
        return max(style.most_places, math.ceil(-math.log10(step or 1)))


def as_numbers(values: pa.Array) -> pa.Array:
    """The values of a column of numbers. They are text if it has limits, or if the model's column had."""
    if family(values.type) != "text":
        return values
    return without(values, matches(values, f"^{RELATION}")).cast(pa.float64())


def _counted_parts(shapes: Mapping[str, int], mark: str) -> list[tuple[_Parts, int]]:
    return [(parts, count) for shape, count in shapes.items() if (parts := _parts(shape, mark))]
