"""A NumPy array or a tensor, which is converted a chunk at a time on its own device."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..data.arrays import Array, copy_as, is_tensor, library_of, placed_as, to_numpy
from ..data.batches import LEAST_BATCH_ROWS, batch_rows
from ..data.memory import check_disk, check_fits, is_roomy, mapped_zeros
from ..data.schema import (
    CATEGORICAL,
    MOST_CATEGORIES,
    Column,
    Label,
    Name,
    Schema,
    categorical_column,
    key_column,
)
from ..data.subsample import Sampler
from ..data.table import CONTAINERS, MASK_SENSE, Filling, Table, check_shape, refuse_cell
from ..data.transfers import is_on_card, read_later

_OR_FRAME = "or a data frame if it has text or dates"


class ArrayTable(Table):
    """Until it is given another schema, every column is a number."""

    named = False

    def __init__(self, X: Any, mask: Any = None) -> None:
        self._masked = np.ma.getmaskarray(X) if np.ma.isMaskedArray(X) else None
        self._values = _numbers("X", X)
        shape = tuple(self._values.shape)
        if len(shape) != 2:
            cure = "; use X.reshape(-1, 1) for one column or X.reshape(1, -1) for one row" * (len(shape) == 1)
            raise ValueError(f"X must be 2-D, [rows, columns], but has shape {shape}{cure}")
        check_shape(shape)
        self._mask = None if mask is None else check_mask(mask, shape)
        self.rows, self.names, self.schema = shape[0], range(shape[1]), Schema.of_numbers(shape[1])
        self.positions: range | np.ndarray = range(self.rows)
        self._labels: dict[int, np.ndarray] = {}  # each categorical column's, in the order of their codes
        library, self.device = ("torch", X.device) if is_tensor(X) else ("numpy", "cpu")
        container = f"{library}.{str(self._values.dtype).removeprefix('torch.')}"
        self.container = container if container in CONTAINERS else f"{library}.float64"

    def take(self, rows: range | np.ndarray) -> Self:
        part, index = copy.copy(self), slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        part.rows, part.positions, part._values = len(rows), rows, self._values[index]
        part._masked = None if self._masked is None else self._masked[index]
        part._mask = None if self._mask is None else self._mask[index]
        return part

    def subsample(self, sampler: Sampler) -> Self:
        places = list(sampler.forced) if len(sampler.forced) < len(self.names) else slice(None)
        if str(self.device) != "cpu":
            from .forced_rows_on_gpu import show_columns

            batches = ((rows.start, self._raw(rows, places)) for rows in self.slices(LEAST_BATCH_ROWS))
            show_columns(batches, list(sampler.forced.values()))
        else:
            for rows in self.slices(batch_rows(len(self.names))):
                columns = np.ascontiguousarray(to_numpy(self._raw(rows, places)).T)
                for forced, values in zip(sampler.forced.values(), columns, strict=True):
                    forced.count(rows.start, ~np.isnan(values))
                    forced.numbers(rows.start, values)
                    if forced.kind in CATEGORICAL and forced.wants_categories:
                        forced.categories(rows.start, values)
        return self.take(sampler.picks(range(self.rows)))

    def gaps(self, place: int) -> np.ndarray:
        return np.isnan(self.hashes(place))

    def codes(self, place: int) -> np.ndarray:
        values = self.hashes(place)
        return np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])

    def hashes(self, place: int) -> np.ndarray:
        return to_numpy(self._raw(slice(None), slice(place, place + 1))[:, 0])

    def describe(self, place: int, kind: str | None) -> tuple[Column, str]:
        if kind == "date":
            raise TypeError(
                f"kinds makes column {place} 'date', but an array holds no dates; pass a data frame"
            )
        column = Column(place, kind or "number")
        if kind not in (*CATEGORICAL, "key"):
            return column, ""
        found = self._distinct(place)
        if kind == "key" or (kind == "category" and len(found) > MOST_CATEGORIES):
            codes = self.codes(place)
            return key_column(column, np.bincount(codes[codes >= 0]), lambda kept: _as_labels(found[kept]))
        return categorical_column(column, len(found), lambda: _as_labels(found))

    def under(self, schema: Schema) -> Self:
        schema.match(self.names, named=False)
        table = copy.copy(self)
        table.schema = schema
        table._labels = {
            place: np.array(column.categories, np.float64)
            for place, column in enumerate(schema.columns)
            if column.categories
        }
        return table

    def unseen(self) -> dict[Name, list[Label]]:
        unseen = {}
        for place in self.schema.categorical:
            found, labels = self._distinct(place), self._labels[place]
            if len(strange := found[~np.isin(found, labels)]):
                unseen[self.schema.columns[place].name] = _as_labels(strange)
        return unseen

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Array:
        return self._encoded(self._raw(rows, self._places(columns)), columns)

    @property
    def like(self) -> Callable[[Array], Array]:
        return methodcaller("to", self.device) if is_tensor(self._values) else super().like

    def save(self, paths: Sequence[Path], filling: Filling) -> None:
        from ..io.npy import NpyWriter
        from ..io.outputs import check_outputs, replacing

        [path] = paths
        if path.suffix.lower() != ".npy":
            raise ValueError(f"out must end in .npy when X is an array, but is {path}")
        check_outputs(paths)
        with replacing(path) as new, new.open("w+b") as file, contextlib.closing(NpyWriter(file)) as writer:
            for batch in self.batches():  # an array's batches keep its schema
                writer.write(_as_saved(*batch.filled(filling)))

    def _is_all_numeric(self) -> bool:
        """If so, the model has the same columns as the array, in the same order."""
        schema = self.schema
        return len(schema.numeric) == len(self.names) and not (schema.keys or schema.is_recoded)

    def _places(self, columns: slice = slice(None)) -> slice | list[int]:
        """In the array, of some of the modelled columns."""
        return columns if self._is_all_numeric() else self.schema.modelled[columns]

    def _encoded(self, values: Array, columns: slice = slice(None)) -> Array:
        """In place, from the array's own values in those of the modelled columns to the model's."""
        if self._is_all_numeric():
            return values
        for index, place in enumerate(self.schema.modelled[columns]):
            if place in self._labels:
                values[:, index] = _codes_of(values[:, index], self._labels[place])
        return self.schema.encoded(values, columns)

    def _raw(self, rows: slice | np.ndarray, places: slice | list[int]) -> Array:
        """As `read`, but with the array's own columns and values."""
        values, observed = self._unchecked(rows, places)
        if (bad := _are_refused(values, observed)).any():
            row, column = library_of(values).argwhere(bad)[0].tolist()
            place = int(np.arange(len(self.names))[places][column])
            own_row = (range(self.rows)[rows] if isinstance(rows, slice) else rows)[row]
            refuse_cell(values[row, column].item(), self.positions[own_row], place)
        return values

    def _unchecked(self, rows: slice | np.ndarray, places: slice | list[int]) -> tuple[Array, Array]:
        """The values for `_raw`, and where the mask says that they are observed, or None."""
        values = copy_as(self._values[rows][:, places], "float64")
        library, observed = library_of(values), None
        if self._mask is not None:
            observed = placed_as(copy_as(self._mask[rows][:, places], "bool"), values)
        if self._masked is not None:
            values[masked := self._masked[rows][:, places]] = math.nan
            observed = None if observed is None else observed & ~masked
        return values if observed is None else library.where(observed, values, math.nan), observed

    def _results(self, rows: slice, filling: Filling) -> Iterable[tuple[int, Array]]:
        if is_on_card(self._values):
            return self._results_on_card(rows, filling)
        return super()._results(rows, filling)

    def _results_on_card(self, rows: slice, filling: Filling) -> Iterator[tuple[int, Array]]:
        """The check of the cells shares the model's own wait."""
        values, observed = self._unchecked(rows, self._places())
        is_refused = _are_refused(values, observed).any()
        was_refused = read_later(is_refused)
        values.masked_fill_(is_refused, math.nan)  # the model then finds nothing to warn of, or to fail on
        yield from filling.cells(self._encoded(values), self.positions[rows.start])
        if was_refused():
            self.read(rows)  # which names the cell

    def _distinct(self, place: int) -> np.ndarray:
        """A column's observed values, sorted."""
        library = library_of(self._values)
        parts = (self._raw(rows, slice(place, place + 1)) for rows in self.slices(batch_rows(1)))
        found = [to_numpy(library.unique(values[~library.isnan(values)])) for values in parts]
        return np.unique(np.concatenate(found))

    def _copies(self, n: int) -> list[Array]:
        """In the array's own type if it is a float, and otherwise in float64."""
        values, cells = self._values, math.prod(self._values.shape)
        if is_tensor(values):
            kind = values.dtype if values.is_floating_point() else library_of(values).float64
            cure = "Pass a NumPy array, whose results can lie on disk, or fewer rows at a time"
            check_fits(n * cells * kind.itemsize, "the result", cure, self.device)
            return [values.to(kind, copy=True) for _ in range(n)]
        dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
        nbytes = cells * dtype.itemsize
        if is_roomy(n * nbytes):
            return [np.array(values, dtype, order="C") for _ in range(n)]
        # Results that would crowd memory are mapped from temporary files.
        check_disk(n * nbytes)
        return [_copy_on_disk(values, dtype) for _ in range(n)]

    def _write(self, target: Array, rows: slice, values: Array, filling: Filling) -> None:
        """A narrow type saturates."""
        values, library = placed_as(values, target), library_of(target)
        if not self._is_all_numeric():
            values = self._decoded(self.schema.decoded(values))
        most = float(min(library.finfo(target.dtype).max, np.finfo(np.float64).max))
        values = values.clip(-most, most) if target.dtype != values.dtype else values
        if filling.every_cell:
            columns = [place for place in self.schema.modelled if not self.schema.columns[place].is_key]
            target[rows][:, columns] = _cast(values[:, columns], target)
            return
        # A cell with an unseen category or a sentinel is a gap to the model, but not here.
        gaps = library.isnan(
            target[rows] if self._mask is None and self._masked is None else self._gaps(rows)
        )
        if kept := [place for place, each in enumerate(self.schema.columns) if not _is_filled(each, filling)]:
            gaps[:, kept] = False
        target[rows] = library.where(gaps, _cast(values, target), target[rows])

    def _gaps(self, rows: slice) -> Array:
        """The array's own columns, with NaN in the gaps of those that are modelled."""
        if self._is_all_numeric():
            return self._unchecked(rows, slice(None))[0]
        cells = copy_as(self._values[rows], "float64")
        cells[:, self.schema.modelled] = self._unchecked(rows, self.schema.modelled)[0]
        return cells

    def _decoded(self, values: Array) -> Array:
        """The inverse of `read`: the array's own columns and labels."""
        library = library_of(values)
        cells = values[:, [self.schema.index_of.get(column.name, 0) for column in self.schema.columns]]
        for place, labels in self._labels.items():
            codes = copy_as(library.nan_to_num(cells[:, place]), "int64")
            cells[:, place] = placed_as(labels, cells)[codes] + 0 * cells[:, place]  # NaN stays
        return cells

    def _finish(self, result: Array, filling: Filling) -> Array:
        if self._masked is None:
            return result
        # A masked array comes back as one, masked only where it is still missing.
        passed = [not _is_filled(column, filling) for column in self.schema.columns]
        return np.ma.array(result, mask=~np.isfinite(result) | (self._masked & passed))


def _are_refused(values: Array, observed: Array | None) -> Array:
    library = library_of(values)
    return library.isinf(values) if observed is None else observed & ~library.isfinite(values)


def _is_filled(column: Column, filling: Filling) -> bool:
    return column.kind != "passthrough" and filling.fills(column)


def _cast(values: Array, target: Array) -> Array:
    return values.to(target.dtype) if is_tensor(values) else values.astype(target.dtype, copy=False)


def _codes_of(cells: Array, labels: np.ndarray) -> Array:
    """The places of the `cells` among the `labels`, and NaN for those that are not there."""
    library, order = library_of(cells), labels.argsort()
    rising, codes = placed_as(labels[order], cells), placed_as(order.astype(np.float64), cells)
    nearest = library.searchsorted(rising, copy_as(cells, "float64")).clip(0, len(labels) - 1)
    return library.where(rising[nearest] == cells, codes[nearest], math.nan)


def _copy_on_disk(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = np.asarray(mapped_zeros(values.shape, dtype))
    result[:] = values
    return result


def _as_labels(values: np.ndarray) -> list[Label]:
    whole = ((values == values.round()) & (np.abs(values) <= 2**53)).all()
    return (values.astype(np.int64) if whole else values).tolist()


def _as_saved(result: Array) -> np.ndarray:
    if is_tensor(result):  # NumPy has no bfloat16
        return to_numpy(result.float() if result.dtype == library_of(result).bfloat16 else result)
    return np.ma.filled(result, np.nan)


def _numbers(name: str, data: Any) -> Array:
    sparse = data.layout != library_of(data).strided if is_tensor(data) else hasattr(data, "toarray")
    if sparse:
        raise TypeError(
            f"{name} is sparse; pass a dense array, such as {name}.toarray() or {name}.to_dense()"
        )
    if type(data).__name__ == "Series":
        raise TypeError(f"{name} is a Series; pass a data frame, such as {name}.to_frame()")
    array: Array = data.detach() if is_tensor(data) else _as_array(name, data)
    if array.is_complex() if is_tensor(array) else array.dtype.kind == "c":
        raise TypeError(f"{name} is complex; pass real numbers, with the two parts as separate columns")
    return array


def _as_array(name: str, data: Any) -> np.ndarray:
    try:
        array = np.asarray(data)
        if array.dtype == object:
            if pandas := sys.modules.get("pandas"):  # without it there can be no pd.NA
                array = np.where(pandas.isna(array), np.nan, array)
            array = array.astype(np.float64)  # None becomes NaN
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, {_OR_FRAME} ({error})"
        ) from error
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers, {_OR_FRAME}")
    return array


def check_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    mask = _numbers("mask", mask)
    if tuple(mask.shape) != shape:
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but X has shape {shape}; they must be equal")
    if mask.dtype != (library_of(mask).bool if is_tensor(mask) else np.bool_):
        step = batch_rows(shape[1])
        for part in (mask[start : start + step] for start in range(0, shape[0], step)):
            if (stray := (part != 0) & (part != 1)).any():
                held = part[stray][0].item()
                raise ValueError(f"mask holds {held}; pass only true/false or 1/0 ({MASK_SENSE})")
    return mask
