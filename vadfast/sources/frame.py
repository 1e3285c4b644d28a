"""A pandas, Polars or Arrow data frame, which is converted a column at a time."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.arrays import Array, to_numpy
from ..data.frames import cells, dates, objects
from ..data.frames.kinds import describe
from ..data.frames.libraries import open_frame
from ..data.frames.records import Records
from ..data.limits import Limits, joined
from ..data.memory import check_fits
from ..data.schema import CATEGORICAL, NUMERIC, Column, Label, Name, Schema
from ..data.subsample import ForcedRows, Sampler
from ..data.table import Filling, Table, is_frame, refuse_cell
from .array import check_mask


class FrameTable(Table):
    """Under a schema, it holds the modelled columns as one float64 array."""

    schema: Schema
    _values: np.ndarray  # [rows, modelled]
    _modelled: list[tuple[int, Column]]  # each one's place in the frame, and the schema's entry for it
    _floats: dict[int, np.ndarray]  # by place, the columns whose cells are the model's numbers
    _read_as_objects: set[int]  # the places of those that are spelled just as the schema has them
    _censored: dict[int, np.ndarray]  # by place, the rows whose cell is a detection limit

    def __init__(self, X: Any, mask: Any = None, positions: range | np.ndarray | None = None) -> None:
        self.frame, self.names = (X, X.names) if isinstance(X, Records) else open_frame("X", X)
        self.rows, self.container, self._hidden = len(X), self.frame.container, None
        self.positions = range(self.rows) if positions is None else positions
        if mask is not None:
            mask = mask_array(mask, self.names) if is_frame(mask) else mask
            hidden = check_mask(mask, (self.rows, len(self.names))) == 0
            self._hidden = np.asfortranarray(to_numpy(hidden))
        self._arrays: dict[int, pa.Array] = {}
        self._gaps: dict[int, np.ndarray] = {}

    def take(self, rows: range | np.ndarray) -> Self:
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        mask = None if self._hidden is None else ~self._hidden[index]
        return type(self)(self.frame.take(index), mask, rows)

    def subsample(self, sampler: Sampler) -> Self:
        self.scan(sampler)
        return self.take(sampler.picks(range(self.rows)))

    def scan(self, sampler: Sampler) -> None:
        """Shows every column to the sampler, and keeps none."""
        for place, forced in sampler.forced.items():
            hidden = None if self._hidden is None else self._hidden[:, place]
            _scan_column(forced, self.positions[0], self.frame.read(place, hidden), hidden)

    def array(self, place: int) -> pa.Array:
        """A column with null in its gaps. Each is converted once, and only if it is asked for."""
        if place not in self._arrays:
            hidden = None if self._hidden is None else self._hidden[:, place]
            self._arrays[place] = self.frame.read(place, hidden)
        return self._arrays[place]

    def gaps(self, place: int) -> np.ndarray:
        if place in self._gaps:
            return self._gaps[place]
        gaps = self.array(place).is_null().to_numpy(zero_copy_only=False)
        if self._hidden is not None and (wrong := gaps & ~self._hidden[:, place]).any():
            refuse_cell(np.nan, self.positions[int(wrong.argmax())], self.names[place])
        return self._gaps.setdefault(place, gaps)

    def codes(self, place: int) -> np.ndarray:
        return cells.codes_of(self.array(place), self.names[place])

    def hashes(self, place: int) -> np.ndarray:
        return cells.hashes_of(self.array(place))

    def clock_offsets(self, place: int, column: Column) -> np.ndarray:
        array = cells.plain(self.array(place))
        if not getattr(array.type, "tz", None):
            return np.zeros(self.rows)
        instants = dates.to_seconds(array.cast(pa.timestamp(array.type.unit)), pa.null())
        return np.nan_to_num(
            cells.to_numbers(array, column, self.names[place], self.positions) - instants
        ).round()

    def describe(self, place: int, kind: str | None) -> tuple[Column, str]:
        name, array, dtype = self.names[place], self.array(place), self.frame.dtype(place)
        if kind is None and self.frame.is_index(name):
            return describe(name, array, dtype, "passthrough", self.positions)[0], "a pandas index"
        column, reason = describe(name, array, dtype, kind, self.positions)
        if column.kind != "passthrough" or array.null_count == len(array):
            self.gaps(place)  # a flipped mask would otherwise be reported as columns with nothing observed
        return column, reason

    def under(self, schema: Schema) -> Self:
        table = copy.copy(self)
        table.schema, table._modelled = schema, list(schema.match(self.names).items())
        table._floats, table._read_as_objects, table._censored = {}, set(), {}
        table._values = np.empty((self.rows, table.columns), order="F")
        table._values[:, schema.keys] = np.nan  # for those that the frame lacks
        for numbers, place, column in table._columns_of(table._values):
            numbers[:] = table._numbers(place, column)
            if len(infinite := np.flatnonzero(np.isinf(numbers))):
                refuse_cell(numbers[infinite[0]], self.positions[infinite[0]], self.names[place])
        for index in schema.cosines:
            table._values[:, index + 1] = table._values[:, index]
        schema.encoded(table._values)
        return table

    def _numbers(self, place: int, column: Column) -> Any:
        """By the quickest way that suits the column, which it notes."""
        is_amount = column.kind in ("number", "integer") and not column.sentinels
        if self._hidden is None and is_amount and (floats := self.frame.floats(place)) is not None:
            self._floats[place], self._gaps[place] = floats, np.isnan(floats)
            return floats
        few = self.frame.objects(place) if self._hidden is None and self.rows <= objects.MOST_ROWS else None
        if few is not None and (numbers := objects.to_numbers(few, column)):
            self._gaps[place] = np.isnan(numbers)
            self._read_as_objects.add(place)
            return numbers
        self.gaps(place)  # refuses a gap that the mask calls observed
        if column.kind in NUMERIC and (is_limit := cells.are_limits(self.array(place))).any():
            self._censored[place] = np.flatnonzero(is_limit)
        return cells.to_numbers(self.array(place), column, self.names[place], self.positions)

    def limits(self) -> Limits:
        parts = []
        for place, column in self._modelled:
            if place in self._censored and not column.period:
                rows = self._censored[place]
                columns = np.full(len(rows), self.schema.index_of[column.name])
                parts.append(Limits(rows, columns, *cells.limits_of(self.array(place).take(rows))))
        return joined(parts)

    def with_columns(self, columns: Mapping[int, np.ndarray]) -> Self:
        table = copy.copy(self)
        table._values = np.array(self._values, order="F")
        for index, values in columns.items():
            table._values[:, index] = values
        return table

    def _columns_of(self, values: np.ndarray) -> list[tuple[np.ndarray, int, Column]]:
        """Of `values` [rows, modelled], each with its place in the frame and the schema's entry for it."""
        return [(values[:, self.schema.index_of[each.name]], place, each) for place, each in self._modelled]

    def unseen(self) -> dict[Name, list[Label]]:
        unseen = {}
        for numbers, place, column in self._columns_of(self._values):
            if column.kind in CATEGORICAL and (rows := np.isnan(numbers) & ~self.gaps(place)).any():
                found = cells.distinct(self.array(place).filter(rows))
                unseen[self.names[place]] = list(cells.labels_of(found))
        return unseen

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        return np.array(self._values[rows, columns], order="C")

    def _view(self, rows: slice) -> np.ndarray:
        return self._values[rows]

    def save(self, paths: Sequence[Path], filling: Filling) -> NoReturn:
        raise TypeError(
            "out= is for an array or a path. For a data frame, leave it out and write the "
            "result, as with to_parquet"
        )

    def _copies(self, n: int) -> list[Array]:
        check_fits(n * self._values.nbytes, "the result", "Pass fewer rows at a time, or ask for fewer draws")
        return [np.empty_like(self._values) for _ in range(n)]

    def _write(self, target: Array, rows: slice, values: Array, filling: Filling) -> None:
        target[rows] = to_numpy(values)

    def _finish(self, result: Array, filling: Filling) -> Any:
        columns, every_cell = {}, filling.every_cell
        for numbers, place, column in self._columns_of(self.schema.decoded(result)):
            if (column.is_key and every_cell) or not filling.fills(column):
                continue
            # A column that is all gaps may have a type that its library guessed.
            is_guessed = self.gaps(place).all() and not cells.suits(pa.float64(), column)
            if place in self._floats and not (is_guessed or np.isnan(numbers).any()):
                if (is_written := self.gaps(place) | every_cell).any():
                    written = np.where(is_written, numbers, self._floats[place])
                    columns[place] = self.frame.of_floats(place, written)
                continue
            rows = np.arange(self.rows) if every_cell else np.flatnonzero(self.gaps(place))
            if (censored := self._censored.get(place)) is not None:  # a limit that gets no value stays
                rows = np.union1d(rows, censored[~np.isnan(numbers[censored])])
            values = numbers[rows]
            # A dict gets the key of a gap that stays, as it would if another row's were filled.
            is_unchanged = self._hidden is None and not every_cell and not isinstance(self.frame, Records)
            if not len(rows) or (is_unchanged and np.isnan(values).all()):
                continue
            as_objects = place in self._read_as_objects or isinstance(self.frame, Records)
            if as_objects and (quick := self.frame.put(place, rows, values, column)) is not None:
                columns[place] = quick
                continue
            array = self.array(place)
            no_levels = pa.types.is_dictionary(array.type) and not len(array.dictionary)
            if place in self._censored and self.frame.mixes_types(place):  # so the fills are numbers
                columns[place] = self.frame.restore(place, pa.array(numbers.copy(), from_pandas=True), rows)
            elif array.null_count == self.rows and (no_levels or not cells.suits(array.type, column)):
                columns[place] = self.frame.make(cells.new(values, column), column)
            else:
                columns[place] = self.frame.restore(place, cells.fill(array, rows, values, column), rows)
        return self.frame.replace(columns)


def mask_array(mask: Any, names: Sequence[Name] = ()) -> np.ndarray:
    """A frame of flags as an array. It is in the order of `names` if it has just those columns."""
    frame, own = open_frame("mask", mask)
    places = {name: place for place, name in enumerate(own)}
    order = names if set(names) == set(own) else own
    columns = [cells.plain(frame.read(places[name])).to_numpy(zero_copy_only=False) for name in order]
    return np.array(columns).T


def _scan_column(forced: ForcedRows, start: int, array: pa.Array, hidden: np.ndarray | None) -> None:
    """A bad cell's row is forced too, so that the subsample refuses it as the whole table would."""
    family, kind = cells.family(array.type), forced.kind
    if family == "other":
        return
    observed = array.is_valid().to_numpy(zero_copy_only=False)
    forced.count(start, observed)
    if hidden is not None:
        forced.first("flipped", start, lambda: ~(observed | hidden))
    if not observed.any():
        return
    labelled = pa.types.is_dictionary(array.type) or family in ("text", "boolean")
    if forced.wants_categories and (kind in CATEGORICAL or (kind is None and labelled)):
        encoded = cells.encoded(array)
        forced.categories(
            start,
            cells.as_floats(encoded.indices),
            lambda codes: cells.labels_of(encoded.dictionary.take(codes.astype(int))),
        )
    if family in cells.TEMPORAL:
        array = cells.plain(array)
        forced.numbers(start, dates.to_seconds(array, array.type))
        step = dates.find_step(array)
        forced.first(step, start, lambda: dates.need_step(array, step))
    elif family != "text":
        forced.numbers(start, cells.as_floats(cells.plain(array)))
    else:
        # Without a limit, the subsample's column would be numbers held as text, and be passed through.
        is_limit = cells.are_limits(array := cells.plain(array))
        forced.first("limit", start, lambda: is_limit)
        if kind in NUMERIC or is_limit.any():
            words = cells.words(array)
            forced.first("word", start, lambda: words & ~is_limit)
            forced.numbers(start, cells.as_floats(pc.if_else(words, pa.scalar(None, array.type), array)))
