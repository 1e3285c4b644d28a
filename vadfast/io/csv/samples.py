"""The cells of a column that its format is inferred from, and what each of them looks like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from ..options import ReadOptions
from ..strings import matches, shapes_of, together
from .columns import are_gaps, normalised
from .dates import are_compact, looks_dated, may_be_compact
from .numbers import are_codes, fits, looks_limited, looks_numeric
from .words import are_booleans, are_lists

# The answers to these are the same for all cells of one shape.
_TESTS_OF_SHAPE: dict[str, Callable[[pa.Array], pa.Array]] = {
    "numeric": looks_numeric,
    "limit": looks_limited,
    "dated": looks_dated,
    "code": are_codes,
    ".": partial(fits, mark="."),
    ",": partial(fits, mark=","),
    "marked": partial(matches, pattern="[.,]"),
    "boolean": are_booleans,
    "list": are_lists,
    "separated": partial(matches, pattern="[,;| ]"),
    "long digits": partial(matches, pattern=r"^\d{5}"),
    "two capitals": partial(matches, pattern="^[A-Z]{2}$"),
    "question": partial(matches, pattern=r"\?$|\? - "),
}
_TESTS_OF_DIGITS = {"compact": are_compact, "maybe compact": may_be_compact}
_TRAITS = np.dtype([(name, bool) for name in ("gap", "value", *_TESTS_OF_SHAPE, *_TESTS_OF_DIGITS)])
_RECORD = f"V{_TRAITS.itemsize}"  # NumPy picks these many times faster than records with fields


@dataclass(frozen=True)
class Sample:
    """A column's sampled cells.

    Attributes:
        raw: The sampled cells with their quotes and padding, in the file's order. A few are gaps.
        cells: The same, normalised.
        rows: The row of each.
        observed: Which of them are no gaps.
        labels: The distinct observed cells.
        codes: The place among the labels of each observed cell.
        counts: The number of cells that have each label.
        traits: For each label, the answer to each test.
        label_shapes: The shape of each label.
    """

    raw: pa.Array
    cells: pa.Array
    rows: np.ndarray
    observed: np.ndarray
    labels: pa.Array
    codes: np.ndarray
    counts: np.ndarray
    traits: np.ndarray
    label_shapes: np.ndarray

    def share(self, flags: np.ndarray) -> float:
        """Of the observed cells, from a flag for each label."""
        return self.counts[flags].sum() / max(len(self.codes), 1)

    def shapes(self, flags: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """The number of cells of each shape."""
        shapes: dict[str, int] = {}
        for shape, count in zip(self.label_shapes[flags].tolist(), self.counts[flags].tolist(), strict=True):
            shapes[shape] = shapes.get(shape, 0) + count
        return shapes

    def first(self, flags: np.ndarray) -> str:
        """The first label that is flagged."""
        return self.labels[int(flags.argmax())].as_py()


def samples_of(columns: Sequence[tuple[np.ndarray, pa.Array]], options: ReadOptions) -> list[Sample]:
    """From each column's rows and raw cells."""
    cells = list(together(normalised, (raw for _, raw in columns)))
    encoded = [each.dictionary_encode() for each in cells]
    distinct = [each.dictionary for each in encoded]
    traits, shapes = together(partial(traits_of, options=options), distinct), together(_shapes, distinct)
    samples = []
    for place, (found, shaped) in enumerate(zip(traits, shapes, strict=True)):
        (rows, raw), kept, indices = columns[place], ~found["gap"], encoded[place].indices.to_numpy()
        observed = kept[indices]
        codes = (kept.cumsum() - 1)[indices[observed]]
        labels, found = distinct[place].filter(pa.array(kept)), found.view(_RECORD)[kept].view(_TRAITS)
        counts = np.bincount(codes)
        samples.append(Sample(raw, cells[place], rows, observed, labels, codes, counts, found, shaped[kept]))
    return samples


def traits_of(cells: pa.Array, options: ReadOptions) -> np.ndarray:
    """A record for each normalised cell. A value is a number, a date or a boolean. Other cells are words."""
    shapes = shapes_of(cells).dictionary_encode()
    traits = np.zeros(len(shapes.dictionary), _TRAITS)
    for name, test in _TESTS_OF_SHAPE.items():
        traits[name] = np.asarray(test(shapes.dictionary))
    traits = traits.view(_RECORD)[shapes.indices.to_numpy()].view(_TRAITS)
    if traits["long digits"].any():
        for name, test in _TESTS_OF_DIGITS.items():
            traits[name] = np.asarray(test(cells))
    traits["gap"] = np.asarray(are_gaps(cells, options, in_text=False))
    traits["value"] = traits["numeric"] | traits["dated"] | traits["compact"] | traits["boolean"]
    return traits


def _shapes(cells: pa.Array) -> np.ndarray:
    shapes = shapes_of(cells).dictionary_encode()
    return np.asarray(shapes.dictionary)[shapes.indices.to_numpy()]
