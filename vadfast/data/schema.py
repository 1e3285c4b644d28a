"""What each column of the training table is, and where the model keeps it."""

import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np

from .arrays import Array, library_of, placed_as, to_numpy
from .notices import terms

NUMERIC = ("number", "integer", "date", "angle")
CATEGORICAL = ("category", "boolean")
KINDS = (*NUMERIC, *CATEGORICAL, "key", "passthrough")
MOST_COLUMNS, MOST_CATEGORIES, MOST_LEVELS = 1_000_000, 10_000, 1_000_000  # the last is a key's
LEAST_ROWS = 3  # of a level; what is learned from fewer would give those rows away

_LISTS = ("categories", "levels", "codes", "sentinels")  # among a column's fields

Name = str | int
Label = str | int | float | bool


@dataclass(frozen=True)
class Column:
    name: Name
    kind: str
    categories: tuple[Label, ...] = ()  # those seen in training, in the order of their codes
    step: float = 0.0  # a date's, in seconds, or that of an angle of whole numbers
    codes: tuple[float, ...] = ()  # in rising order, the only values of a column of codes, or of a scale
    sentinels: tuple[float, ...] = ()  # values that stand for no measurement, and are read as gaps
    period: float = 0.0  # of an angle or a time of day that wraps around; a row has its cosine and sine
    origin: float = 0.0  # the least value of such a column
    # The rest is what it takes to make a frame's column from nothing.
    storage: str = ""  # its Arrow type
    dtype: str = ""  # its pandas dtype
    levels: tuple[Label, ...] = ()  # the categories that its type declares, used or not

    @cached_property
    def code_of(self) -> dict[Label, int]:
        return {label: code for code, label in enumerate(self.categories)}

    @property
    def is_key(self) -> bool:
        """A category with too many classes for the latent model. A row has its code among the numbers."""
        return self.kind == "key"

    @cached_property
    def finder(self) -> "Finder":
        return Finder(self.categories)

    @property
    def spacing(self) -> float:
        """The values that the model gives are multiples of this, unless it is 0."""
        return 1.0 if self.kind == "integer" else 0.0 if self.period else self.step

    @property
    def zone(self) -> str:
        """That of a column of datetimes, if it has one."""
        return self.storage.partition("tz=")[2].partition("]")[0]

    @property
    def has_fractions(self) -> bool:
        return self.kind == "number" or (self.kind == "angle" and not self.step)


@dataclass(frozen=True)
class Schema:
    """The columns in the table's order. The model has them in the order of `modelled`."""

    columns: tuple[Column, ...]
    named: bool = False  # a frame's columns are matched by name, an array's by position

    @classmethod
    @lru_cache(maxsize=8)  # every call with an array asks for one
    def of_numbers(cls, n: int) -> "Schema":
        return cls(tuple(Column(place, "number") for place in range(n)))

    @cached_property
    def numeric(self) -> list[int]:
        """A column that wraps around is here twice."""
        return [
            place
            for place, column in enumerate(self.columns)
            if column.kind in NUMERIC or column.is_key
            for _ in range(2 if column.period else 1)
        ]

    @cached_property
    def cosines(self) -> list[int]:
        """Their places in a row. The sine is next."""
        return [self.index_of[column.name] for column in self.columns if column.period]

    @cached_property
    def is_recoded(self) -> bool:
        """Whether `encoded` changes anything."""
        return any(column.period or column.sentinels for column in self.columns)

    @cached_property
    def keys(self) -> list[int]:
        """Their places in a row. The latent model takes each for a constant."""
        return [index for index, place in enumerate(self.numeric) if self.columns[place].is_key]

    @cached_property
    def categorical(self) -> list[int]:
        return [place for place, column in enumerate(self.columns) if column.kind in CATEGORICAL]

    @cached_property
    def modelled(self) -> list[int]:
        return self.numeric + self.categorical

    @cached_property
    def index_of(self) -> dict[Name, int]:
        """Each modelled column's first place in a row."""
        return {self.columns[place].name: index for index, place in reversed([*enumerate(self.modelled)])}

    @cached_property
    def row_columns(self) -> list[Column]:
        """In the order of a row."""
        return [self.columns[place] for place in self.modelled]

    @cached_property
    def names(self) -> set[Name]:
        return {column.name for column in self.columns}

    def column_at(self, index: int) -> Column:
        """By its place in a row."""
        return self.row_columns[index]

    def encoded(self, cells: Array, columns: slice = slice(None)) -> Array:
        """In place, from the user's numbers [rows, those `columns` of a row] to the model's.

        A sentinel becomes a gap. An angle, which is in both its places, becomes a point on a circle whose
        length is the period, so that a small error is the same in both units.
        """
        for own, index in enumerate(range(len(self.modelled))[columns] if self.is_recoded else ()):
            column, values, library = self.column_at(index), cells[:, own], library_of(cells)
            for sentinel in column.sentinels:  # as float32 too, if that is how new rows come
                with np.errstate(over="ignore"):
                    values[(values == sentinel) | (values == float(np.float32(sentinel)))] = math.nan
            if column.period:
                radians = values % column.period * (math.tau / column.period)
                wave = library.cos if index in self.cosines else library.sin
                values[:] = wave(radians) * column.period / math.tau
        return cells

    def decoded(self, values: Array) -> Array:
        """Rows [..., modelled] with each angle in both its places."""
        values = 1 * values if self.cosines else values
        for index in self.cosines:
            column = self.column_at(index)
            radians = library_of(values).arctan2(values[..., index + 1], values[..., index])
            angle = radians * (column.period / math.tau)
            angle = (angle / column.step).round() * column.step if column.step else angle
            values[..., index] = values[..., index + 1] = (
                angle - column.origin
            ) % column.period + column.origin
        return values

    @cached_property
    def classes(self) -> tuple[int, ...]:
        return tuple(len(self.columns[place].categories) for place in self.categorical)

    @property
    def kinds(self) -> dict[Name, str]:
        return {column.name: column.kind for column in self.columns}

    @cached_property
    def spacings(self) -> np.ndarray:
        return np.array([column.spacing for column in self.row_columns])

    def codes_within(self, bounds: Array) -> dict[int, np.ndarray]:
        """By place in a row, the codes of each column that has any within `bounds` [2, numeric]."""
        codes = {index: np.array(each.codes) for index, each in enumerate(self.row_columns) if each.codes}
        lows, highs = bounds.tolist() if codes else ([], [])
        codes = {index: each[(lows[index] <= each) & (each <= highs[index])] for index, each in codes.items()}
        return {index: each for index, each in codes.items() if len(each)}

    def numeric_names(self, flags: Array) -> list[Name]:
        """The names of the numeric columns whose flag is true."""
        return list({self.column_at(index).name: None for index in np.flatnonzero(to_numpy(flags)).tolist()})

    def snap(self, values: Array, bounds: Array) -> Array:
        """A float64 tensor `[..., modelled]`, with integers made whole and dates put on their step.

        A column of codes gets the nearest one within `bounds`.
        """
        codes = self.codes_within(bounds)
        if not (self.spacings.any() or codes):
            return values
        spacing = placed_as(self.spacings, values)
        values = (values / spacing).round_().mul_(spacing).add_(0.0).where(spacing > 0, values)  # -0 + 0 is 0
        for index, own in codes.items():
            column, middles = values[..., index].contiguous(), placed_as((own[:-1] + own[1:]) / 2, values)
            nearest = placed_as(own, values)[library_of(values).searchsorted(middles, column)]
            values[..., index] = nearest + 0 * column  # NaN stays
        return values

    def place(self, key: Any, argument: str) -> int:
        """Where the column is that the user's `argument` names."""
        name, count = plain_name(key), len(self.columns)
        if not self.named and isinstance(name, int) and name < 0:
            name += count
        if self.named and name not in self._places and str(name) in self._places:  # a file's names are text
            name = str(name)
        if name not in self._places:
            known = f"only {listed(list(self._places))}" if self.named else f"columns 0 to {count - 1}"
            raise ValueError(f"{argument} names column {key!r}, but {terms().table} has {known}")
        return self._places[name]

    def match(self, names: Sequence[Name], named: bool = True) -> dict[int, Column]:
        """The modelled columns in order, keyed by their places in a frame, or in an array if not `named`.

        A frame may lack a key.
        """
        places = list(dict.fromkeys(self.modelled))
        columns = [self.columns[place] for place in places]
        if named and self.named:
            given = {str(name).strip() for name in names}
            columns = [each for each in columns if not each.is_key or str(each.name).strip() in given]
            return dict(zip(self._find(names, [column.name for column in columns]), columns, strict=True))
        if len(names) != len(self.columns):
            raise ValueError(
                f"{terms().table} has {len(names)} columns, but the model was fitted on {len(self.columns)}"
            )
        for column in columns:
            if not named and (column.kind == "date" or any(isinstance(c, str) for c in column.categories)):
                raise TypeError(
                    f"X is an array, but column {column.name!r} is not numbers; pass a data frame"
                )
        return dict(zip(places, columns, strict=True))

    def locate(self, place: int, names: Sequence[Name], named: bool) -> int:
        """Where one of the schema's columns is among those of a table."""
        return self._find(names, [self.columns[place].name])[0] if named and self.named else place

    def _find(self, names: Sequence[Name], wanted: list[Name]) -> list[int]:
        places = {name: place for place, name in enumerate(names)}
        # In a file, the name 0 becomes text, and a name loses its padding.
        spare = {str(name).strip(): places[name] for name in places.keys() - self._places.keys()}
        for name in wanted:
            if name not in places and (key := str(name).strip()) in spare:
                places[name] = spare.pop(key)
        if lacking := [name for name in wanted if name not in places]:
            raise ValueError(
                f"{terms().table} lacks column{'s' * (len(lacking) > 1)} {listed(lacking)}, which the model "
                "was fitted on; to have a column imputed, add it with every cell missing"
            )
        return [places[name] for name in wanted]

    @cached_property
    def _places(self) -> dict[Name, int]:
        return {column.name: place for place, column in enumerate(self.columns)}

    def to_json(self) -> dict[str, Any]:
        """Fields that have their default are left out."""
        fields = (
            {name: getattr(each, name) for name in Column.__dataclass_fields__} for each in self.columns
        )
        columns = [{key: value for key, value in each.items() if value or key == "name"} for each in fields]
        return {"named": self.named, "columns": columns}

    @classmethod
    def from_json(cls, obj: Any) -> Self:
        schema = cls(tuple(_read_column(**fields) for fields in obj["columns"]), obj["named"])
        names = list(schema.kinds)
        if not isinstance(schema.named, bool) or not (schema.named or names == list(range(len(names)))):
            raise ValueError("the schema's columns have neither names nor their places")
        if len(names) < len(schema.columns) or not schema.modelled:
            raise ValueError("the schema repeats a name, or models no column")
        return schema


def categorical_column(
    column: Column, count: int, labels: Callable[[], Sequence[Label]]
) -> tuple[Column, str]:
    """`column` with the `count` categories that it holds, or passed through, with the reason."""
    if count == 0:
        return replace(column, kind="passthrough"), "no observed cell"
    if count > MOST_CATEGORIES:
        raise ValueError(
            f"column {column.name!r} has {count:,} different values, and a category can have "
            f"{MOST_CATEGORIES:,}; give it the kind 'key'"
        )
    found = tuple({label_key(label): label for label in labels()}.values())
    if column.kind == "category":
        return replace(column, categories=found), ""
    if stray := [label for label in found if label_key(label) not in ("0", "1")]:
        raise ValueError(
            f"{terms().kinds} makes column {column.name!r} 'boolean', but it holds {listed(stray, 3)}; "
            "use 'category'"
        )
    return replace(column, categories=(False, True)), ""


def key_column(
    column: Column, counts: np.ndarray, labels: Callable[[np.ndarray], Sequence[Label]]
) -> tuple[Column, str]:
    """`column` as a key, or passed through with a reason. `labels` gives those at places in `counts`."""
    commonest = np.sort((-counts).argsort(kind="stable")[:MOST_LEVELS])
    if not len(kept := commonest[counts[commonest] >= LEAST_ROWS]):
        return replace(column, kind="passthrough", categories=()), f"no value is in {LEAST_ROWS} rows"
    found = {label_key(label): label for label in labels(kept)}
    return replace(column, kind="key", categories=tuple(found.values())), ""


def _read_column(**fields: Any) -> Column:
    lists: dict[str, Any] = {name: tuple(fields.pop(name, ())) for name in _LISTS}
    column, codes = Column(**fields, **lists), lists["codes"]
    count, labels = len(column.categories), column.categories + column.levels
    if not (
        isinstance(column.name, Name)
        and column.kind in KINDS
        and isinstance(column.storage, str)
        and isinstance(column.dtype, str)
        and all(map(_is_label, labels))
        and all(len(set(map(type, each))) <= 1 for each in (column.categories, column.levels))
        and len(set(map(label_key, column.categories)))
        == count
        <= (MOST_LEVELS if column.is_key else MOST_CATEGORIES)
        and (count > 0) == (column.kind in CATEGORICAL or column.is_key)
        and (column.kind != "boolean" or column.categories == (False, True))
        and all(isinstance(each, float) and math.isfinite(each) for each in (*codes, *column.sentinels))
        and all(math.isfinite(each) for each in (column.step, column.period, column.origin))
        and (column.step > 0 if column.kind == "date" else column.step == 0 or column.kind == "angle")
        and (
            column.period > 0
            if column.kind == "angle"
            else column.period in (0, 86400 * (column.kind == "date"))
        )
        and (column.kind == "number" or all(code.is_integer() for code in codes))
        and list(codes) == sorted(set(codes) if column.kind in ("integer", "number") else ())
    ):
        raise ValueError(f"the schema's column {column.name!r} is not valid")
    return column


def _is_label(label: Any) -> bool:
    """Labels come from Arrow, which has neither longer integers nor lone surrogates."""
    if isinstance(label, str):
        return not re.search("[\ud800-\udfff]", label)
    return isinstance(label, float) or (isinstance(label, int) and -(2**63) <= label < 2**64)


def plain_name(name: Any) -> Name:
    """pandas takes any object as a name; a file holds only text and whole numbers."""
    if isinstance(name, tuple):  # from a MultiIndex, which gives NumPy's integers or Python's
        return str(tuple(map(plain_name, name)))
    return int(name) if isinstance(name, numbers.Integral) and not isinstance(name, bool) else str(name)


def label_key(label: Any) -> str:
    """What categories are matched by: 1, 1.0, True and "1" are one, since a gap changes a column's type."""
    whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return str(int(label) if whole else label)


def bare_key(label: Any) -> str:
    """As `label_key`, less what a trip through a text file adds: "1.0", "TRUE" and " 1" are "1" too."""
    key = label_key(label).strip()
    return {"true": "1", "false": "0"}.get(key.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", key)


class Finder:
    """Says where labels are `among` some others. One that is not there may be there in another spelling."""

    def __init__(self, among: Sequence[Any]) -> None:
        self._among, self._exact = among, {label_key(each): place for place, each in enumerate(among)}

    @cached_property
    def _bare(self) -> dict[str, int]:
        return {bare_key(each): place for place, each in enumerate(self._among)}

    def __call__(self, wanted: Sequence[Any]) -> list[int | None]:
        exact = map(self._exact.get, map(label_key, wanted))
        return [
            self._bare.get(bare_key(each)) if place is None else place
            for each, place in zip(wanted, exact, strict=True)
        ]


def find(wanted: Sequence[Any], among: Sequence[Any]) -> list[int | None]:
    return Finder(among)(wanted)


def union(labels: list[Label]) -> tuple[Label, ...]:
    """In one type: a gap makes floats of a partition's whole numbers."""
    found = {label_key(label): label for label in labels}
    types = set(map(type, found.values()))
    if len(types) > 1:
        return tuple(found) if str in types else tuple(map(float, found.values()))
    return tuple(found.values())


def listed(items: list[Any], most: int = 10) -> str:
    return ", ".join(map(repr, items[:most])) + f" and {len(items) - most} more" * (len(items) > most)
