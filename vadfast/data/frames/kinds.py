"""Decides what kind of column each one of a frame is."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..identifiers import LEAST_PEOPLE, names_a_person, names_identifier, names_people, words_of
from ..notices import terms
from ..schema import CATEGORICAL, MOST_CATEGORIES, Column, Name, categorical_column, key_column
from ..subsample import have_fractions
from ..values.codes import are_unordered, find_codes
from . import cells, dates

_MOST_INFERRED_CATEGORIES = 100  # text with more is a key, since the latent model pays for every class
_FEW_FRACTIONS, _FEW_BANDS = 3, 11  # different numbers beside limits, from which they are measurements
_DIFFERENT = " different values in "
_DATE = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([ T]|$)"


def describe(
    name: Name, array: pa.Array, dtype: str, kind: str | None, positions: range | np.ndarray
) -> tuple[Column, str]:
    """A column of the given kind or an inferred one, and why if it is passed through unasked."""
    reason = ""
    if kind is None:
        kind, reason = _infer(name, array, positions)
    elif kind != "passthrough" and cells.family(array.type) == "other":
        raise TypeError(
            f"{terms().kinds} makes column {name!r} {kind!r}, but its type can only be 'passthrough'"
        )
    column = Column(name, kind, storage=str(array.type), dtype=dtype)
    found = cells.distinct(array) if kind in CATEGORICAL else ()
    if kind == "key" or (kind == "category" and len(found) > MOST_CATEGORIES):
        values, counts = cells.counted(array)
        column, reason = key_column(column, counts, lambda places: cells.labels_of(values.take(places)))
    elif kind in CATEGORICAL:
        column, reason = categorical_column(column, len(found), lambda: cells.labels_of(found))
        if column.kind in CATEGORICAL and pa.types.is_dictionary(array.type):
            column = replace(column, levels=cells.labels_of(array.dictionary))
    elif kind == "date":
        if cells.family(array.type) not in cells.TEMPORAL:
            raise TypeError(
                f"{terms().kinds} makes column {name!r} 'date', but it holds {array.type}; "
                "convert it to dates first"
            )
        column = replace(column, step=dates.find_step(cells.plain(array)))
    elif kind != "passthrough" and pa.types.is_null(array.type):
        column = replace(column, storage="double")
    elif kind == "integer" and cells.family(array.type) == "number":
        column = replace(column, codes=find_codes(np.rint(_finite(array)), words_of(str(name))))
    return column, reason


def is_free_text(reason: str) -> bool:
    """Whether that is the `reason` for which a column is passed through."""
    return _DIFFERENT in reason


def holds_labels(column: Column) -> bool:
    """Whether a column of integers is better modelled as categories."""
    few = len(column.codes) <= _MOST_INFERRED_CATEGORIES
    return few and are_unordered(column.codes, words_of(str(column.name)))


def _infer(name: Name, array: pa.Array, positions: range | np.ndarray) -> tuple[str, str]:
    family, observed = cells.family(array.type), len(array) - array.null_count
    if family == "other":
        return "passthrough", "not numbers, text or dates"
    if family == "boolean":
        return "boolean", ""
    if pa.types.is_dictionary(array.type) or family in ("text", "empty"):
        if family == "text" and observed and (kind := _with_limits(cells.plain(array))):
            return kind, ""
        return _of_text(name, array, observed, positions) if observed else ("category", "")
    if family in cells.TEMPORAL:
        return "date", ""
    if not (pa.types.is_integer(array.type) or (observed and _is_whole(array))):
        return "number", ""
    return ("passthrough", "named as an identifier") if names_identifier(str(name)) else ("integer", "")


def _with_limits(text: pa.Array) -> str | None:
    """The kind of a column of numbers and detection limits. Bands such as 0, 1, 2 and >2 are a category."""
    found = pc.unique(text).drop_null()
    if not (is_limit := cells.are_limits(found)).any() or (cells.words(found) != is_limit).any():
        return None
    limits, numbers = cells.limits_of(found.filter(is_limit)), cells.as_floats(found.filter(~is_limit))
    has_fractions = have_fractions(numbers).any()
    if len(numbers) < (_FEW_FRACTIONS if has_fractions else _FEW_BANDS):
        return None
    return "number" if has_fractions or (limits[1] <= 1).any() else "integer"


def _is_whole(array: pa.Array) -> bool:
    values = array.drop_null().cast(pa.float64(), safe=False).to_numpy()
    return bool(not have_fractions(values).any() and np.abs(values).max() < 2.0**64)


def _finite(array: pa.Array) -> np.ndarray:
    values = cells.as_floats(cells.plain(array))
    return values[np.isfinite(values)]


def _of_text(name: Name, array: pa.Array, observed: int, positions: range | np.ndarray) -> tuple[str, str]:
    declared = pa.types.is_dictionary(array.type)
    found = pc.unique(array.indices if declared else array).drop_null()
    count = len(found)
    hardly_repeats = not declared and count > observed / 2 + 2  # the 2 lets a few rows have categories
    has_many = hardly_repeats or count > _MOST_INFERRED_CATEGORIES
    if not declared and (other := _other_type(array, found, observed, has_many, positions)):
        return "passthrough", other
    if _identifies(str(name), count) and not hardly_repeats:
        return "passthrough", "named as an identifier"
    if hardly_repeats:
        return "passthrough", f"{count:,}{_DIFFERENT}{observed:,} cells"
    return "key" if has_many else "category", ""


def _identifies(name: str, count: int) -> bool:
    """The plainer its name, the fewer different values a column of text needs to be taken for people."""
    if names_a_person(name):
        return count >= LEAST_PEOPLE or names_identifier(name)
    return count > _MOST_INFERRED_CATEGORIES and names_people(name)


def _other_type(
    array: pa.Array, found: pa.Array, observed: int, has_many: bool, positions: range | np.ndarray
) -> str:
    """What the text really holds, if not labels. `found` has its different values."""
    words = int(cells.words(found).sum())
    if 0 < words < len(found) / 2:
        # Words are stray if they are rare, or are a few marks such as "?" among many numbers.
        rows = np.flatnonzero(cells.words(array))
        if len(rows) <= max(1, observed / 20) or (words <= 3 and len(found) > 20):
            return f"numbers, but row {positions[rows[0]]} is {array[rows[0]].as_py()!r}"
    if has_many and words == 0:
        return "numbers held as text"
    if has_many and pc.all(pc.match_substring_regex(found[:100], _DATE)).as_py():
        return "dates held as text"
    return ""
