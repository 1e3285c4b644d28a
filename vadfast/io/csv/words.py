"""The formats of columns of booleans and of text."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ..strings import TEXT, among, commonest, without

_PAIRS = {"true": "false", "yes": "no", "t": "f", "y": "n", "on": "off", "1": "0", "1.0": "0.0"}
_OPPOSITES = _PAIRS | {no: yes for yes, no in _PAIRS.items()}


def are_booleans(cells: pa.Array) -> bool:
    """Only true and false count unasked: yes and no do as well as categories."""
    return bool(pc.all(among(pc.utf8_lower(cells), ["true", "false"])).as_py())


@dataclass(frozen=True)
class BooleanFormat:
    true: str = "true"
    false: str = "false"

    @classmethod
    def infer(cls, cells: pa.Array) -> Self:
        values = cls().parse(cells)
        true, false = commonest(cells.filter(values)), commonest(cells.filter(pc.invert(values)))
        return cls(true or _opposite(false or "false"), false or _opposite(true or "true"))

    def parse(self, cells: pa.Array) -> pa.Array:
        words = pc.utf8_lower(cells)
        return without(among(words, _PAIRS.keys()), pc.invert(among(words, _OPPOSITES.keys())))

    def render(self, values: pa.Array) -> pa.Array:
        return pc.if_else(values, self.true, self.false).cast(TEXT)


class TextFormat:
    def parse(self, cells: pa.Array) -> pa.Array:
        return cells

    def render(self, values: pa.Array) -> pa.Array:
        return pc.utf8_trim_whitespace(values.cast(TEXT))  # `quoted` adds the column's own padding


def _opposite(word: str) -> str:
    other = _OPPOSITES[word.lower()]
    return other.upper() if word.isupper() else other.title() if word.istitle() else other
