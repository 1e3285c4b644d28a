"""Shorthands over Arrow arrays of text."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
# Latin, Greek and Cyrillic. The class of all letters takes milliseconds to compile, on every call.
LETTER = "[A-Za-z\u00b5\u00c0-\u04ff]"
CELLS_A_CALL = 1 << 16

Key = TypeVar("Key", bound=Hashable)

matches = pc.match_substring_regex
replaced = pc.replace_substring_regex


def by_distinct(convert: Callable[[pa.Array], pa.Array], cells: pa.Array) -> pa.Array:
    """`convert(cells)`, with the work done once for each distinct value."""
    encoded = cells.dictionary_encode()
    return convert(encoded.dictionary).take(encoded.indices)


def together(convert: Callable[[pa.Array], Any], columns: Iterable[pa.Array]) -> Iterator[Any]:
    """`map(convert, columns)` for a function that goes cell by cell, with short columns joined for one call.

    Arrow compiles a pattern at every call, and DuckDB plans a query, which costs more than a short column.
    """
    group, cells = [], 0
    for column in columns:
        group.append(column)
        if (cells := cells + len(column)) >= CELLS_A_CALL:
            yield from _in_one_call(convert, group)
            group, cells = [], 0
    if group:
        yield from _in_one_call(convert, group)


def _in_one_call(convert: Callable[[pa.Array], Any], group: list[pa.Array]) -> Iterator[Any]:
    result, start = convert(pa.concat_arrays(group) if len(group) > 1 else group[0]), 0
    for column in group:
        yield result[start : start + len(column)]
        start += len(column)


def together_by(
    convert: Callable[[Key, pa.Array], Any], keys: Sequence[Key], columns: Sequence[pa.Array]
) -> list[Any]:
    """`map(convert, keys, columns)`, where the columns with one key are converted `together`."""
    places, results = defaultdict(list), dict[int, Any]()
    for place, (key, column) in enumerate(zip(keys, columns, strict=True)):
        places[key, column.type].append(place)
    for (key, _), group in places.items():
        converted = together(partial(convert, key), (columns[place] for place in group))
        results.update(zip(group, converted, strict=True))
    return [results[place] for place in range(len(keys))]


def shapes_of(cells: pa.Array) -> pa.Array:
    """Every digit becomes 1, except a 0 that leads a run of them. Nulls become empty."""
    cells = cells.fill_null("") if cells.null_count else cells
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    text, starts = np.frombuffer(data or b"", np.uint8)[starts[0] : starts[-1]], starts - starts[0]
    digit = text - np.uint8(ord("0")) < 10
    follows = np.append(False, digit)
    follows[starts] = False
    shapes = np.where(digit & (follows[:-1] | (text != ord("0"))), np.uint8(ord("1")), text)
    return pa.LargeStringArray.from_buffers(len(cells), pa.py_buffer(starts), pa.py_buffer(shapes))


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


def weightiest(counted: Iterable[tuple[Any, int]], default: Any) -> Any:
    """The value whose counts add up to most, or the first of those."""
    totals: dict[Any, int] = defaultdict(int)
    for value, count in counted:
        totals[value] += count
    return max(totals, key=totals.__getitem__, default=default)
