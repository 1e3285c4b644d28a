"""Decides what kind of column each one of a frame is."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..notices import terms
from ..schema import CATEGORICAL, LEAST_ROWS, MOST_CATEGORIES, Column, Name, categorical_column
from ..subsample import have_fractions
from . import cells, dates
from .codes import are_unordered, find_codes

_MOST_INFERRED_CATEGORIES = 100
_ONLY_PREDICTS = ", so it only helps to predict the others, and the model stores averages for each"
_ID_WORDS = {"id", "uid", "uuid", "guid"}
_PEOPLE_WORDS = {"patient", "person", "subject", "participant", "respondent", "email", "mrn", "ssn"}
_SAVED_INDEX = r"Unnamed: 0|__index_level_\d+__"  # what pandas calls its index in a CSV or Arrow file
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
    if kind in CATEGORICAL:
        found = cells.distinct(array)
        column, reason = categorical_column(column, len(found), lambda: cells.labels_of(found))
        if column.kind in CATEGORICAL and pa.types.is_dictionary(array.type):
            column = replace(column, levels=cells.labels_of(array.dictionary))
    elif reason.endswith(_ONLY_PREDICTS):
        column = replace(column, categories=cells.labels_of(cells.repeated(array, LEAST_ROWS)))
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
        column = replace(column, codes=find_codes(np.rint(_finite(array)), _words(str(name))))
    return column, reason


def holds_labels(column: Column) -> bool:
    """Whether a column of integers is better modelled as categories."""
    few = len(column.codes) <= _MOST_INFERRED_CATEGORIES
    return few and are_unordered(column.codes, _words(str(column.name)))


def _infer(name: Name, array: pa.Array, positions: range | np.ndarray) -> tuple[str, str]:
    family, observed = cells.family(array.type), len(array) - array.null_count
    if family == "other":
        return "passthrough", "not numbers, text or dates"
    if family == "boolean":
        return "boolean", ""
    if pa.types.is_dictionary(array.type) or family in ("text", "empty"):
        reason = _why_not_categories(name, array, observed, positions) if observed else ""
        return "passthrough" if reason else "category", reason
    if family in cells.TEMPORAL:
        return "date", ""
    if not (pa.types.is_integer(array.type) or (observed and _is_whole(array))):
        return "number", ""
    return ("passthrough", "named as an identifier") if names_identifier(str(name)) else ("integer", "")


def _words(name: str) -> list[str]:
    """They end at anything but a letter, and where the case changes: user_id, PassengerId, IDNumber."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]


def names_identifier(name: str) -> bool:
    words = _words(name)
    return bool(_ID_WORDS.intersection(words[:1] + words[-1:]) or re.fullmatch(_SAVED_INDEX, name))


def _names_people(name: str) -> bool:
    return names_identifier(name) or bool(_PEOPLE_WORDS.intersection(_words(name)))


def _is_whole(array: pa.Array) -> bool:
    values = array.drop_null().cast(pa.float64(), safe=False).to_numpy()
    return bool(not have_fractions(values).any() and np.abs(values).max() < 2.0**64)


def _finite(array: pa.Array) -> np.ndarray:
    values = cells.as_floats(cells.plain(array))
    return values[np.isfinite(values)]


def _why_not_categories(name: Name, array: pa.Array, observed: int, positions: range | np.ndarray) -> str:
    declared = pa.types.is_dictionary(array.type)
    found = pc.unique(array.indices if declared else array).drop_null()
    count, reason = len(found), ""
    if not declared and count > observed / 2 + 2:  # the 2 lets a table of a few rows have categories
        reason = f"{count:,} different values in {observed:,} cells"
    elif count > _MOST_INFERRED_CATEGORIES:
        reason = f"{count:,} categories, over {_MOST_INFERRED_CATEGORIES}"
        reason += _ONLY_PREDICTS * (count <= MOST_CATEGORIES and not _names_people(str(name)))
    if declared:
        return reason
    words = int(cells.words(found).sum())
    if 0 < words < count / 2:
        # Words are stray if they are rare, or are a few marks such as "?" among many numbers.
        rows = np.flatnonzero(cells.words(array))
        if len(rows) <= max(1, observed / 20) or (words <= 3 and count > 20):
            return f"numbers, but row {positions[rows[0]]} is {array[rows[0]].as_py()!r}"
    if reason and words == 0:
        return "numbers held as text"
    if reason and pc.all(pc.match_substring_regex(found[:100], _DATE)).as_py():
        return "dates held as text"
    return reason
