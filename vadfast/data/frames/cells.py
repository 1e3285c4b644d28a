"""One column, as an Arrow array, to the model's numbers and back."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..schema import CATEGORICAL, Column, Label, Name, bare_key, find, label_key
from . import dates

_FAMILIES = {
    "empty": ("null",),
    "boolean": ("boolean",),
    "number": ("integer", "floating", "decimal"),
    "text": ("string", "large_string", "string_view"),
    "date": ("date", "timestamp"),
    "time": ("time",),
    "duration": ("duration",),
}
TEMPORAL = ("date", "time", "duration")
_DIGITS = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = rf"^\s*{_DIGITS}\s*$"
_LIMIT = rf"^\s*(?P<sign>[<>]=?|\x{{2264}}|\x{{2265}})\s*(?P<number>{_DIGITS})\s*$"
_STRICT = 1e-6  # of a limit's size, so that a fill differs from it even in float32


def value_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if pa.types.is_dictionary(type) else type


def family(type: pa.DataType) -> str:
    """One of _FAMILIES, or "other"."""
    for name, tests in _FAMILIES.items():
        if any(getattr(pa.types, f"is_{test}")(value_type(type)) for test in tests):
            return name
    return "other"


def parse_type(text: str) -> pa.DataType:
    """The inverse of `str` for the types that can be modelled. Any other gives the null type."""
    if match := re.fullmatch(r"dictionary<values=(.+), indices=(u?int\d+), ordered=([01])>", text):
        return pa.dictionary(parse_type(match[2]), parse_type(match[1]), match[3] == "1")
    if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", text):
        return pa.timestamp(match[1], match[2])
    if match := re.fullmatch(r"(decimal(?:32|64|128|256))\((\d+), (-?\d+)\)", text):
        return getattr(pa, match[1])(int(match[2]), int(match[3]))
    try:
        return pa.type_for_alias(text)
    except ValueError:
        return pa.null()


def plain(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def encoded(array: pa.Array) -> pa.Array:
    return array if pa.types.is_dictionary(array.type) else _hashable(array).dictionary_encode()


def codes_of(array: pa.Array, name: Name) -> np.ndarray:
    """A number for each distinct value, and -1 in the gaps."""
    if family(array.type) == "other":
        raise TypeError(f"column {name!r} holds {array.type}; to name groups, convert it to text or numbers")
    return encoded(array).indices.cast(pa.int64()).fill_null(-1).to_numpy()


def hashes_of(array: pa.Array) -> np.ndarray:
    """As `Table.hashes`."""
    found = encoded(array)
    hashes = pa.array([hash(str(each)) >> 11 for each in found.dictionary.to_pylist()], pa.float64())
    return hashes.take(found.indices).to_numpy(zero_copy_only=False)


def labels_of(values: pa.Array) -> tuple[Label, ...]:
    return tuple(each if isinstance(each, Label) else str(each) for each in values.to_pylist())


def distinct(array: pa.Array) -> pa.Array:
    """The values that occur: sorted, unless their type gives them an order."""
    if pa.types.is_dictionary(array.type):
        used = array.dictionary.take(pc.unique(array.indices).drop_null().sort())
        return used if array.type.ordered else distinct(used)
    values = pc.unique(_hashable(array)).drop_null()
    return values.sort() if len(values) else values


def counted(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values that occur, sorted, and how often each does."""
    values, counts = pc.value_counts(_hashable(plain(array)).drop_null()).flatten()
    order = pc.sort_indices(values)
    return values.take(order), counts.take(order).to_numpy()


def words(text: pa.Array) -> np.ndarray:
    """True where a cell holds something other than a number."""
    return ~pc.match_substring_regex(text, _NUMBER).fill_null(True).to_numpy(zero_copy_only=False)


def are_limits(array: pa.Array) -> np.ndarray:
    """True where a cell is a detection limit, such as <0.5."""
    if family(array.type) != "text":
        return np.zeros(len(array), bool)
    return pc.match_substring_regex(plain(array), _LIMIT).fill_null(False).to_numpy(zero_copy_only=False)


def limits_of(text: pa.Array) -> np.ndarray:
    """[2, cells] the least and greatest values that such cells allow."""
    signs, numbers = pc.extract_regex(plain(text), _LIMIT).flatten()
    signs, numbers = np.array(signs.to_pylist(), str), as_floats(numbers)
    is_upper = np.isin(signs, ["<", "<=", "\u2264"])
    margin = np.isin(signs, ["<", ">"]) * (_STRICT * np.abs(numbers) + 1e-30)
    return np.stack(
        [np.where(is_upper, -np.inf, numbers + margin), np.where(is_upper, numbers - margin, np.inf)]
    )


def to_numbers(array: pa.Array, column: Column, name: Name, positions: range | np.ndarray) -> np.ndarray:
    """float64, with NaN for gaps, for detection limits and for categories that the model does not know."""
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    found, trained = family(array.type), value_type(parse_type(column.storage))
    if column.categories and found != "other":
        is_short = pa.types.is_dictionary(array.type) and len(array) < len(array.dictionary)
        array = encoded(plain(array) if is_short else array)
        labels = labels_of(array.dictionary)
        codes = [
            label if label in (np.inf, -np.inf) else code  # to be refused, as in numbers
            for label, code in zip(labels, column.finder(labels), strict=True)
        ]
        return pa.array(codes, pa.float64()).take(array.indices).to_numpy(zero_copy_only=False)
    array = plain(array)
    if column.kind == "date" and found == family(trained):
        return dates.to_seconds(array, trained)
    if column.kind == "date" or found not in ("number", "boolean", "text"):
        wanted = trained if column.kind == "date" else f"the kind {column.kind!r}"
        raise TypeError(f"column {name!r} holds {array.type}, but the model needs {wanted}; convert it first")
    if found == "text" and (is_limit := are_limits(array)).any():
        array = pc.if_else(is_limit, pa.scalar(None, array.type), array)
    if found == "text" and len(stray := np.flatnonzero(words(array))):
        raise ValueError(
            f"column {name!r} must hold numbers, but row {positions[stray[0]]} is "
            f"{array[stray[0]].as_py()!r}; correct it or make it a gap"
        )
    return as_floats(array)


def as_floats(array: pa.Array) -> np.ndarray:
    if family(array.type) == "text":
        array = pc.utf8_trim_whitespace(array)
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def fill(array: pa.Array, rows: np.ndarray, values: np.ndarray, column: Column) -> pa.Array:
    """`array` with the model's values in `rows`. Its type is kept if it can hold them."""
    if column.is_key:  # it may have a million classes, so only those in use are converted
        used = np.unique(np.nan_to_num(values))
        labels = tuple(column.categories[int(code)] for code in used)
        few = replace(column, kind="category", categories=labels)
        return fill(array, rows, np.searchsorted(used, np.nan_to_num(values)) + 0 * values, few)
    if column.kind in CATEGORICAL:
        codes = pa.array(np.nan_to_num(values).astype(np.int64), mask=np.isnan(values))
        if pa.types.is_dictionary(array.type):
            return _fill_dictionary(array, rows, codes, column)
        array, labels = with_labels(array, column.categories)
        return _put(array, rows, labels.take(codes))
    array = plain(array)
    if column.kind == "date":
        trained = value_type(parse_type(column.storage))
        return _put(array, rows, dates.from_seconds(values, column.step, array.type, trained))
    if pa.types.is_boolean(array.type) or (column.has_fractions and pa.types.is_integer(array.type)):
        array = array.cast(pa.float64(), safe=False)
    return _put(array, rows, _saturated(values, array.type))


def blank(rows: int, column: Column) -> pa.Array:
    """All gaps, in the training column's type."""
    type = parse_type(column.storage or "double")
    if not pa.types.is_dictionary(type):
        return pa.nulls(rows, type)
    _, levels = with_labels(pa.array([], type.value_type), column.levels)
    return pa.DictionaryArray.from_arrays(pa.nulls(rows, type.index_type), levels, ordered=type.ordered)


def new(values: np.ndarray, column: Column) -> pa.Array:
    """The model's values alone, in the training column's type."""
    return fill(blank(len(values), column), np.arange(len(values)), values, column)


def suits(type: pa.DataType, column: Column) -> bool:
    """Whether a column of nothing but gaps has a type for its values, and not one that a library guessed."""
    return family(type) == family(parse_type(column.storage or "double"))


def _put(array: pa.Array, rows: np.ndarray, values: pa.Array) -> pa.Array:
    if len(rows) == len(array):
        return values
    source = np.arange(len(array))
    source[rows] = np.arange(len(array), len(array) + len(rows))
    return pa.concat_arrays([array, values]).take(source)


def _saturated(values: np.ndarray, type: pa.DataType) -> pa.Array:
    gaps = np.isnan(values)
    if family(type) == "text":
        return pa.array(values, mask=gaps).cast(type)
    if pa.types.is_decimal(type):
        most = 10.0 ** (type.precision - type.scale)
        most -= max(10.0**-type.scale, most * 1e-14)
        return pa.array(values.clip(-most, most), mask=gaps).cast(type)
    dtype = type.to_pandas_dtype()
    limits: Any = np.iinfo(dtype) if pa.types.is_integer(type) else np.finfo(dtype)
    # The greatest 64-bit integers round up as floats, and would wrap.
    most = float(limits.max) if float(limits.max) <= limits.max else np.nextafter(float(limits.max), 0)
    return pa.array(np.nan_to_num(values).clip(float(limits.min), most).astype(dtype), mask=gaps)


def with_labels(array: pa.Array, labels: Sequence[Label]) -> tuple[pa.Array, pa.Array]:
    """A column and the model's labels in one type: the column's own, unless that would change a label."""
    own, given, bare = distinct(array), pa.array(labels), list(map(bare_key, labels))
    # A label that the column has already is spelled as it is there.
    spelled = own.take(pa.array(find(labels, labels_of(own)), pa.int64())).cast(array.type)
    if not spelled.null_count:
        return array, spelled
    for candidates in (given, pa.array(bare)):
        with contextlib.suppress(pa.ArrowException):
            cast = candidates.cast(array.type)
            if list(map(bare_key, labels_of(cast))) == bare:
                return array, pc.coalesce(spelled, cast)
    if family(array.type) in ("number", "boolean") and family(given.type) == "number":
        return array.cast(pa.float64(), safe=False), given.cast(pa.float64(), safe=False)
    return array.cast(pa.large_string()), pa.array(map(label_key, labels), pa.large_string())


def _fill_dictionary(array: pa.Array, rows: np.ndarray, codes: pa.Array, column: Column) -> pa.Array:
    levels, indices, keys = array.dictionary, array.indices, _keys(array.dictionary)
    widened, labels = with_labels(levels, column.categories)
    known = _keys(labels)
    if {known[code] for code in distinct(codes).to_pylist()} - set(keys):
        # It gains all that the model knows, and in training's order if that covers its own.
        own = _keys(widened)
        sources = {key: place for place, key in enumerate(own + known)}
        trained = [key for key in map(label_key, column.levels) if key in sources]
        keys = trained if len(trained) == len(sources) else list(sources)
        levels = pa.concat_arrays([widened, labels]).take([sources[key] for key in keys])
        indices = _places(own, keys).take(indices)
    index_type = array.type.index_type
    if len(keys) > np.iinfo(index_type.to_pandas_dtype()).max + 1:
        index_type = pa.int32()
    indices = _put(indices.cast(index_type), rows, _places(known, keys).take(codes).cast(index_type))
    return pa.DictionaryArray.from_arrays(indices, levels, ordered=array.type.ordered)


def _places(keys: list[str], among: list[str]) -> pa.Array:
    return pc.index_in(pa.array(keys, pa.string()), pa.array(among, pa.string()))


def _keys(values: pa.Array) -> list[str]:
    return list(map(label_key, labels_of(values)))


def _hashable(array: pa.Array) -> pa.Array:
    """Floats as float64 with no -0, which Arrow would count as a value of its own."""
    return pc.add(array.cast(pa.float64()), 0.0) if pa.types.is_floating(array.type) else array
