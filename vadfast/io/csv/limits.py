"""The format of a column of numbers with detection limits, such as <0,5 mg, among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.kinds import describe
from ...data.schema import NUMERIC
from ..strings import TEXT, extracted, join, replaced
from .numbers import RELATION, NumberFormat

_TOLERANCE = 0.05  # of a fill; the column's own decimals are often too coarse for what lies below its limit


@dataclass(frozen=True)
class LimitFormat(NumberFormat):
    """Its values are text as a frame has it, such as 1.25 and <0.5, since no type of number holds a limit."""

    @classmethod
    def infer(cls, shapes: Mapping[str, int], mark: str) -> Self:
        return super().infer(_without_relations(shapes), mark)

    def styled(self, shapes: Mapping[str, int], values: np.ndarray, may_be_whole: bool) -> Self:
        """A limit is often rounder than the measurements, so it sets the style only if there are none."""
        bare = _without_relations(shapes)
        measured = {shape: cells for shape, cells in shapes.items() if shape in bare}
        return super().styled(measured or bare, values, may_be_whole=False)

    def numbers(self, cells: pa.Array) -> pa.Array:
        """A limit gives the number that it names."""
        return super().parse(replaced(cells, f"^{RELATION}", ""))

    def parse(self, cells: pa.Array) -> pa.Array:
        relations = pc.utf8_rtrim_whitespace(extracted(cells, f"^{RELATION}").fill_null(""))
        return join(relations, self.numbers(cells).cast(TEXT))

    def are_bands(self, labels: pa.Array) -> bool:
        """As 0, 1, 2 and >2 are. A frame's rule decides, so that a file is read as its frame would be."""
        values = self.parse(labels).drop_null()
        column, _ = describe("", values, "", None, range(len(values)))
        return column.kind not in NUMERIC

    def render_beyond(self, values: pa.Array, limits: pa.Array) -> pa.Array:
        """The numbers that replace `limits`, which are as `parse` gives them."""
        ends = replaced(limits, f"^{RELATION}", "").cast(pa.float64())
        pairs = zip(values.cast(pa.float64()).to_pylist(), ends.to_pylist(), strict=True)
        return pa.array([self._spelled(value, self._more_places(value, end)) for value, end in pairs], TEXT)

    def _more_places(self, value: float, limit: float) -> int:
        """As many as keep the value from being rounded to 0, onto its limit or past it."""

        def are_enough(more: int) -> bool:
            rounded = np.sign(value) * float(self._digits(abs(value), more).replace(",", ""))
            is_within = np.sign(rounded - limit) == np.sign(value - limit)
            return is_within and abs(rounded - value) <= _TOLERANCE * abs(value)

        return next(filter(are_enough, count())) if np.isfinite(value) else 0


def _without_relations(shapes: Mapping[str, int]) -> dict[str, int]:
    bare: dict[str, int] = {}
    stripped = replaced(pa.array(shapes.keys(), TEXT), f"^{RELATION}", "")
    for shape, cells in zip(stripped.to_pylist(), shapes.values(), strict=True):
        bare[shape] = bare.get(shape, 0) + cells
    return bare
