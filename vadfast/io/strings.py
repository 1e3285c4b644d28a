"""Shorthands over Arrow arrays of text."""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
# Latin, Greek and Cyrillic. The class of all letters takes milliseconds to compile, on every call.
LETTER = "[A-Za-z\u00b5\u00c0-\u04ff]"

matches = pc.match_substring_regex
replaced = pc.replace_substring_regex


def by_distinct(convert: Callable[[pa.Array], pa.Array], cells: pa.Array) -> pa.Array:
    """`convert(cells)`, with the work done once for each distinct value."""
    encoded = cells.dictionary_encode()
    return convert(encoded.dictionary).take(encoded.indices)


def extracted(cells: pa.Array, pattern: str) -> pa.Array:
    """The first match in each cell, or null."""
    return pc.extract_regex(cells, f"(?P<match>{pattern})").flatten()[0]


def among(cells: pa.Array, values: Iterable[Any]) -> pa.Array:
    return pc.is_in(cells, pa.array(values, cells.type))


def without(cells: pa.Array, flags: pa.Array) -> pa.Array:
    """Null where `flags` is true."""
    return pc.if_else(flags, pa.scalar(None, cells.type), cells)


def join(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Cell by cell. A null in any part gives null."""
    return pc.binary_join_element_wise(
        *(pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, separator))
    )


def share(flags: pa.Array) -> float:
    """The share that is true, nulls aside."""
    return pc.mean(flags).as_py() or 0.0


def ranked(cells: pa.Array) -> list[Any]:
    """The distinct values, commonest first."""
    values, counts = pc.value_counts(cells.drop_null()).flatten()
    return values.take(pc.array_sort_indices(counts, "descending")).to_pylist()


def commonest(cells: pa.Array, default: Any = None) -> Any:
    return next(iter(ranked(cells)), default)
