"""A NumPy array or a tensor, which is converted a chunk at a time on its own device."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data.batches import LEAST_BATCH_ROWS, batch_rows
from ..data.memory import CPU, check_disk, check_fits, is_roomy, mapped_zeros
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
from ..data.table import CONTAINERS, MASK_SENSE, Array, Filling, Table, check_shape, refuse_cell
from .forced_rows_on_gpu import show_columns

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
        self._labels: dict[int, Tensor] = {}  # each categorical column's, in the order of their codes
        library, self.device = ("torch", X.device) if isinstance(X, Tensor) else ("numpy", CPU)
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
        if self.device.type == "cuda":
            batches = ((rows.start, self._raw(rows, places)) for rows in self.slices(LEAST_BATCH_ROWS))
            show_columns(batches, list(sampler.forced.values()))
        else:
            for rows in self.slices(batch_rows(len(self.names))):
                columns = self._raw(rows, places).T.contiguous().cpu().numpy()
                for forced, values in zip(sampler.forced.values(), columns, strict=True):
                    forced.count(rows.start, ~np.isnan(values))
                    forced.numbers(rows.start, values)
                    if forced.kind in CATEGORICAL and forced.wants_categories:
                        forced.categories(rows.start, values)
        return self.take(sampler.picks(range(self.rows)))

    def gaps(self, place: int) -> np.ndarray:
        return self._raw(slice(None), slice(place, place + 1))[:, 0].isnan().cpu().numpy()

    def codes(self, place: int) -> np.ndarray:
        values = self._raw(slice(None), slice(place, place + 1))[:, 0].cpu().numpy()
        return np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])

    def hashes(self, place: int) -> np.ndarray:
        return self._raw(slice(None), slice(place, place + 1))[:, 0].cpu().numpy()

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
            place: torch.tensor(schema.columns[place].categories, dtype=torch.float64, device=self.device)
            for place, column in enumerate(schema.columns)
            if column.categories
        }
        return table

    def unseen(self) -> dict[Name, list[Label]]:
        unseen = {}
        for place in self.schema.categorical:
            found, labels = self._distinct(place), self._labels[place]
            if len(strange := found[~torch.isin(found, labels)]):
                unseen[self.schema.columns[place].name] = _as_labels(strange)
        return unseen

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Tensor:
        if self._is_all_numeric():
            return self._raw(rows, columns)
        places = self.schema.modelled[columns]
        values = self._raw(rows, places)
        for index, place in enumerate(places):
            if place in self._labels:
                labels, codes = self._labels[place].sort()
                cells = values[:, index].contiguous()
                nearest = torch.searchsorted(labels, cells).clamp_(max=len(labels) - 1)
                values[:, index] = codes[nearest].double().where(labels[nearest] == cells, torch.nan)
        return self.schema.encoded(values, columns)

    @property
    def like(self) -> Callable[[Tensor], Array]:
        return methodcaller("to", self.device) if isinstance(self._values, Tensor) else super().like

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

    def _raw(self, rows: slice | np.ndarray, places: slice | list[int]) -> Tensor:
        """As `read`, but with the array's own columns and values."""
        values = _to_tensor(self._values[rows][:, places], np.float64)
        if self._masked is not None:
            masked = _to_tensor(self._masked[rows][:, places], np.bool_)
            values.masked_fill_(masked, torch.nan)
        # Arithmetic does the masking and the quick test, since torch's selections are not vectorised.
        if self._mask is None:
            observed, sound = None, values.nansum().isfinite()
        else:
            observed = _to_tensor(self._mask[rows][:, places], np.bool_).to(self.device)
            if self._masked is not None:
                observed &= ~masked
            seen = observed.view(torch.uint8).double()
            values *= seen / seen  # 1, or NaN in a gap
            sound = (values * 0).add_(1).nansum() == seen.sum()
        if not sound and (bad := values.isinf() if observed is None else observed & ~values.isfinite()).any():
            row, column = bad.nonzero()[0].tolist()
            place = int(np.arange(len(self.names))[places][column])
            own_row = (range(self.rows)[rows] if isinstance(rows, slice) else rows)[row]
            refuse_cell(values[row, column].item(), self.positions[own_row], place)
        return values

    def _distinct(self, place: int) -> Tensor:
        """A column's observed values, sorted."""
        parts = (self._raw(rows, slice(place, place + 1)) for rows in self.slices(batch_rows(1)))
        return torch.cat([values[~values.isnan()].unique() for values in parts]).unique()

    def _copies(self, n: int) -> list[Array]:
        """In the array's own type if it is a float, and otherwise in float64."""
        values, cells = self._values, math.prod(self._values.shape)
        if isinstance(values, Tensor):
            kind = values.dtype if values.is_floating_point() else torch.float64
            cure = "Pass a NumPy array, whose results can lie on disk, or fewer rows at a time"
            check_fits(n * cells * kind.itemsize, "the result", cure, self.device)
            return [values.to(kind, copy=True) for _ in range(n)]
        dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
        nbytes = cells * dtype.itemsize
        if is_roomy(n * nbytes, CPU):
            return [np.array(values, dtype, order="C") for _ in range(n)]
        # Results that would crowd memory are mapped from temporary files.
        check_disk(n * nbytes)
        return [_copy_on_disk(values, dtype) for _ in range(n)]

    def _write(self, target: Array, rows: slice, values: Tensor, where: Tensor | None) -> None:
        if not self._is_all_numeric():
            values, where = self._decoded(rows, self.schema.decoded(values.to(self.device)), where)
        put(target, rows, values, where)

    def _decoded(self, rows: slice, values: Tensor, where: Tensor | None) -> tuple[Tensor, Tensor]:
        """The inverse of `read`: the array's own columns and labels, and which cells are to be written."""
        places, cells = self.schema.modelled, values.new_zeros(len(values), len(self.names))
        wanted = torch.zeros_like(cells, dtype=torch.bool)
        # These gaps differ from `where` in that a cell with an unseen category or a sentinel is not one.
        cells[:, places], wanted[:, places] = values, where is None or self._raw(rows, places).isnan()
        for place, labels in self._labels.items():
            codes = cells[:, place]
            cells[:, place] = labels[codes.nan_to_num().long()].where(~codes.isnan(), torch.nan)
            wanted[:, place] &= where is not None or not self.schema.columns[place].is_key
        return cells, wanted

    def _finish(self, result: Array, every_cell: bool) -> Array:
        if self._masked is None:
            return result
        # A masked array comes back as one, masked only where it is still missing.
        passed = [column.kind == "passthrough" for column in self.schema.columns]
        return np.ma.array(result, mask=~np.isfinite(result) | (self._masked & passed))


def put(target: Array, rows: slice, values: Tensor, where: Tensor | None) -> None:
    """Writes float64 values to all cells of these rows, or only `where`. A narrow type saturates."""
    if isinstance(target, Tensor):
        most = torch.finfo(target.dtype).max
        values = values.clamp(-most, most).to(target.device, target.dtype)
        target[rows] = values if where is None else values.where(where.to(target.device), target[rows])
    else:
        most = float(min(np.finfo(target.dtype).max, np.finfo(np.float64).max))
        cells = True if where is None else where.cpu().numpy()
        np.copyto(target[rows], values.clamp(-most, most).cpu().numpy(), where=cells)


def _copy_on_disk(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = np.asarray(mapped_zeros(values.shape, dtype))
    result[:] = values
    return result


def _as_labels(values: Tensor) -> list[Label]:
    whole = bool(((values == values.round()) & (values.abs() <= 2**53)).all())
    return (values.long() if whole else values).tolist()


def _as_saved(result: Array) -> np.ndarray:
    if isinstance(result, Tensor):  # NumPy has no bfloat16
        return (result.float() if result.dtype == torch.bfloat16 else result).cpu().numpy()
    return np.ma.filled(result, np.nan)


def _numbers(name: str, data: Any) -> Array:
    sparse = data.layout != torch.strided if isinstance(data, Tensor) else hasattr(data, "toarray")
    if sparse:
        raise TypeError(
            f"{name} is sparse; pass a dense array, such as {name}.toarray() or {name}.to_dense()"
        )
    if type(data).__name__ == "Series":
        raise TypeError(f"{name} is a Series; pass a data frame, such as {name}.to_frame()")
    array = data.detach() if isinstance(data, Tensor) else _to_numpy(name, data)
    if array.is_complex() if isinstance(array, Tensor) else array.dtype.kind == "c":
        raise TypeError(f"{name} is complex; pass real numbers, with the two parts as separate columns")
    return array


def _to_numpy(name: str, data: Any) -> np.ndarray:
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
    if mask.dtype != (torch.bool if isinstance(mask, Tensor) else np.bool_):
        step = batch_rows(shape[1])
        for part in (mask[start : start + step] for start in range(0, shape[0], step)):
            if (stray := (part != 0) & (part != 1)).any():
                held = part[stray][0].item()
                raise ValueError(f"mask holds {held}; pass only true/false or 1/0 ({MASK_SENSE})")
    return mask


def _to_tensor(array: Array, dtype: type) -> Tensor:
    if isinstance(array, Tensor):
        kind = torch.bool if dtype is np.bool_ else torch.float64
        return array.to(kind, copy=True, memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))
