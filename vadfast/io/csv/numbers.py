"""The format of a column of numbers: decimal mark, thousands, currency or unit, and precision."""

from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ..strings import LETTER, among, commonest, extracted, join, matches, replaced, share, without
from .sql import select

MARKS = ".,"
_SPACE = "[ \u00a0\u202f]"
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
_PREFIX = rf"(?:(?:[A-Z]{{0,2}}\p{{Sc}}|USD|EUR|GBP|CHF|JPY){_SPACE}?)?"
# A unit has to stand apart or be a common one, since 1st and 12A are not amounts.
_SUFFIX = rf"(?:{_SPACE}?(?:[%\p{{Sc}}]|°[CF]?)|[kcm]?[gm]|m[ls]|lbs?|{_SPACE}(?:{LETTER}|[/²³])+)?"


def _digits(mark: str) -> str:
    group = f"[{MARKS.replace(mark, '')}'\u2019{_SPACE[1:]}"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"  # the last is India's
    return rf"(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)"


def _pattern(mark: str) -> str:
    return (
        rf"^(?P<sign>{_SIGN})(?P<prefix>{_PREFIX})(?P<late_sign>{_SIGN})(?P<digits>{_digits(mark)})"
        rf"(?P<exponent>(?:[eE][-+]?\d{{1,3}})?)(?P<suffix>{_SUFFIX})$"
    )


def _parts(cells: pa.Array, mark: str) -> list[pa.Array]:
    return pc.extract_regex(cells, _pattern(mark)).flatten()


def fits(cells: pa.Array, mark: str) -> pa.Array:
    """Which cells are numbers under this decimal mark."""
    return matches(cells, _pattern(mark))


def looks_numeric(cells: pa.Array) -> pa.Array:
    """Which cells a person would take for numbers, whether or not they can be read."""
    digits = rf"(?:{_digits('.')}|{_digits(',')})(?:[eE][-+]?\d+)?"
    return matches(cells, rf"^[(<>~]?{_SIGN}{_PREFIX}\(?{_SIGN}{digits}{_SUFFIX}[-)]?$")


def evident_mark(cells: pa.Array) -> str | None:
    """The decimal mark under which more cells are numbers. 1.234 and 1,234 are numbers under both."""
    point, comma = (share(fits(cells, mark)) for mark in MARKS)
    return None if point == comma else "." if point > comma else ","


def are_codes(cells: pa.Array) -> pa.Array:
    """Leading zeros, or more digits than an integer holds: arithmetic would spoil them."""
    return matches(cells, r"^(?:0\d+|\d{19,})$")


@dataclass(frozen=True)
class NumberFormat:
    mark: str = "."
    prefix: str = ""
    suffix: str = ""
    group: str = ""
    whole: bool = False
    scientific: bool = False
    least_places: int = 0
    most_places: int = 0
    spread: float | None = None

    @classmethod
    def infer(cls, cells: pa.Array, mark: str, may_be_whole: bool, gaps: list[float]) -> Self:
        _, prefix, _, _, _, suffix = _parts(cells, mark)
        plain = cls(mark, commonest(prefix, ""), commonest(suffix, ""))
        values = plain.parse(cells)
        observed = pc.and_not(values.is_valid(), among(values, gaps))
        _, _, _, digits, exponent, _ = _parts(cells.filter(observed), mark)
        places = pc.min_max(pc.binary_length(replaced(digits, f"^[^{mark}]*[{mark}]?", ""))).as_py()
        exponents = share(pc.not_equal(exponent, ""))
        return replace(
            plain,
            group=commonest(extracted(digits, rf"[^\d{mark}]"), ""),
            whole=may_be_whole and not exponents and share(matches(digits, f"[{mark}]|.{{19}}")) == 0,
            scientific=exponents > 0.5,
            least_places=places["min"] or 0,
            most_places=places["max"] or 0,
            spread=pc.stddev(values.filter(observed)).as_py() or None,
        )

    def parse(self, cells: pa.Array) -> pa.Array:
        type = pa.int64() if self.whole else pa.float64()
        bare = r"^-?\d{1,18}$" if self.whole else rf"^-?\d+(?:[{self.mark}]\d+)?(?:[eE][-+]?\d{{1,3}})?$"
        if not (self.prefix or self.suffix or matches(cells, bare).false_count):  # spares taking them apart
            return (cells if self.mark == "." else pc.replace_substring(cells, ",", ".")).cast(type)
        sign, prefix, late_sign, digits, exponent, suffix = _parts(cells, self.mark)
        sign = replaced(replaced(join(sign, late_sign), _MINUS, "-"), r"^\+$", "")
        digits = replaced(replaced(digits, rf"[^\d{self.mark}]", ""), ",", ".")
        same_unit = pc.and_(pc.equal(prefix, self.prefix), pc.equal(suffix, self.suffix))
        text = join(sign, digits, exponent)
        if self.whole:
            text = replaced(text, r"\.0*$", "")
        readable = pc.and_(same_unit, matches(text, r"^-?\d{1,18}$" if self.whole else r"^-?[\d.]"))
        return without(text, pc.invert(readable)).cast(type)

    def render(self, values: pa.Array) -> pa.Array:
        """With the column's decimals, or more where those are coarser than a hundredth of its spread."""
        if pa.types.is_integer(values.type):
            text = select("printf('%,d', x)", values)
        elif self.scientific:
            text = select("printf('%.*e', $places::INT, x)", values, places=max(self.most_places, 4))
        else:
            step = "coalesce($spread::DOUBLE / 100, nullif(abs(x), 0) / 1e4, 1)"
            places = f"greatest($places, ceil(-log10({step})))::INT"
            text = select(
                f"printf('%,.*f', {places}, x)", values, places=self.most_places, spread=self.spread
            )
            text = replaced(replaced(text, rf"(\.\d{{{self.least_places}}}\d*?)0*$", r"\1"), r"\.$", "")
        text = replaced(text, r"^-([0.]+)$", r"\1")
        text = select("translate(x, '.,', $marks)", text, marks=self.mark + self.group)
        return join(replaced(text, "^(-?)", rf"\1{self.prefix}"), self.suffix)
