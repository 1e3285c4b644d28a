"""The formats of columns of booleans and of text, and the answers to select-all questions."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from ..strings import TEXT, among, matches, weightiest, without

_PAIRS = {"true": "false", "yes": "no", "t": "f", "y": "n", "on": "off", "1": "0", "1.0": "0.0"}
_OPPOSITES = _PAIRS | {no: yes for yes, no in _PAIRS.items()}
_CODE = r"(?:0|[1-9]\d{0,2})"
_MOST_CHOICES, _SEVERAL_ANSWERS = 30, 30


def are_booleans(cells: pa.Array) -> pa.Array:
    """Only true and false count unasked: yes and no do as well as categories."""
    return among(pc.utf8_lower(cells), ["true", "false"])


@dataclass(frozen=True)
class BooleanFormat:
    true: str = "true"
    false: str = "false"

    @classmethod
    def infer(cls, words: Mapping[str, int]) -> Self:
        """`words` has the number of cells of each."""
        true, false = (
            weightiest(((word, count) for word, count in words.items() if word.lower() in side), None)
            for side in (_PAIRS.keys(), _PAIRS.values())
        )
        return cls(true or _opposite(false or "false"), false or _opposite(true or "true"))

    def parse(self, cells: pa.Array) -> pa.Array:
        words = pc.utf8_lower(cells)
        return without(among(words, _PAIRS.keys()), pc.invert(among(words, _OPPOSITES.keys())))

    def render(self, values: pa.Array) -> pa.Array:
        return pc.if_else(values, self.true, self.false).cast(TEXT)


@dataclass(frozen=True)
class TextFormat:
    def parse(self, cells: pa.Array) -> pa.Array:
        return cells

    def render(self, values: pa.Array) -> pa.Array:
        return pc.utf8_trim_whitespace(values.cast(TEXT))  # `quoted` adds the column's own padding


def _opposite(word: str) -> str:
    other = _OPPOSITES[word.lower()]
    return other.upper() if word.isupper() else other.title() if word.istitle() else other


def are_lists(cells: pa.Array) -> pa.Array:
    """Which cells hold one small code or more, as 3 and 1,2 and 1;2;10 do, or a marker such as -9."""
    return matches(cells, rf"^(?:-{_CODE}|{_CODE}(?:(?:[,;|] ?| ){_CODE})*[;|]?)$")


def select_all(lists: Iterable[str], halves: bool) -> Literal["no", "possible", "likely"]:
    """Whether distinct cells that `are_lists` are answers to a select-all question, or decimals.

    An answer names a code once, and usually in rising order. Its later codes also come first in other
    answers. `halves` says that a column such as 1,5 and 2,5 and 5 is sure to be decimals.
    """
    answers = []
    for cell in lists:
        answers.append(codes := [int(code) for code in re.findall(r"-?\d+", cell)])
        if len(set(codes)) < len(codes):
            return "no"
    firsts, later = {codes[0] for codes in answers}, {code for codes in answers for code in codes[1:]}
    listed = {code for codes in answers if len(codes) > 1 for code in codes}
    if not later or (halves and later == {5}) or min(listed) < 100 <= max(listed):  # the last are thousands
        return "no"
    shared, rising = len(later & firsts) / len(later), all(each == sorted(each) for each in answers)
    if (rising and shared > 0.5) or (shared == 1 and len(answers) >= _SEVERAL_ANSWERS):
        return "likely"
    if shared >= 0.5 and 0 not in later:
        return "possible"
    few = min(listed) > 0 and max(listed) <= _MOST_CHOICES
    return "possible" if rising and few and any(len(each) != 2 for each in answers) else "no"
