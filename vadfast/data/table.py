"""A user's array or tensor with its mask: checked, read a chunk at a time, and given back in kind."""

import copy
import math
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from .memory import check_disk, check_fits, is_roomy, large_zeros
from .notices import terms
from .schema import MOST_COLUMNS, Label, Name, Schema
from .stream import batch_rows

Array = np.ndarray | Tensor
FRAME_CONTAINERS = ("pandas", "polars", "pyarrow")
CONTAINERS = (
    *(f"{library}.float{bits}" for library in ("numpy", "torch") for bits in (16, 32, 64)),
    "torch.bfloat16",
    *FRAME_CONTAINERS,
)

# Cells read at once: few enough that the float64 working copies stay in cache.
_CHUNK_CELLS = 1 << 17
# A chunk costs a GPU hundreds of launches whatever its size. A row's latents and activations take memory
# however few its columns, so the rows have a limit too.
_GPU_CHUNK_CELLS, _GPU_CHUNK_ROWS = 1 << 23, 1 << 18
_FLIPPED = "mask is true where a cell is observed"
NOTHING_OBSERVED = "X has no observed cell. If you gave a mask, it must be true where a cell is observed"
_OR_FRAME = "or a data frame if it has text or dates"


class Table:
    """Holds the user's own memory, and never writes to it.

    Attributes:
        columns: How many are modelled. `read` and `write` have them in the order of `schema.modelled`.
        unseen: By column, the categories that the schema lacks, which are read as gaps.
        first_row: Where it starts in the user's table, of which it may be a stretch.
    """

    def __init__(self, X: Any, mask: Any = None) -> None:
        self._masked = np.ma.getmaskarray(X) if np.ma.isMaskedArray(X) else None
        self._values = _numbers("X", X)
        shape = tuple(self._values.shape)
        if len(shape) != 2:
            cure = "; use X.reshape(-1, 1) for one column or X.reshape(1, -1) for one row" * (len(shape) == 1)
            raise ValueError(f"X must be 2-D, [rows, columns], but has shape {shape}{cure}")
        check_shape(shape)
        self.rows, self.columns = shape
        self.device = self._values.device if isinstance(self._values, Tensor) else torch.device("cpu")
        self._mask = None if mask is None else check_mask(mask, shape)
        self.schema = Schema.of_numbers(self.columns)
        self.unseen: dict[Name, list[Label]] = {}
        self.first_row = 0

    @classmethod
    def blank(cls, rows: int, columns: int, container: str, device: torch.device) -> Self:
        """Gaps that take no memory until they are copied."""
        library, dtype = container.split(".")
        if library == "numpy":
            return cls(np.broadcast_to(np.full((), np.nan, dtype), (rows, columns)))
        gap = torch.full((), torch.nan, dtype=getattr(torch, dtype), device=device)
        return cls(gap.expand(rows, columns))

    @property
    def container(self) -> str:
        """The one of CONTAINERS that results come in."""
        library = "torch" if isinstance(self._values, Tensor) else "numpy"
        name = f"{library}.{str(self._values.dtype).removeprefix('torch.')}"
        return name if name in CONTAINERS else f"{library}.float64"

    def read(self, rows: slice | np.ndarray, columns: slice = slice(None)) -> Tensor:
        """A float64 copy with NaN in the gaps."""
        return self.read_places(rows, columns)

    def read_places(self, rows: slice | np.ndarray, places: slice | list[int]) -> Tensor:
        """As `read`, but in the user's own order and values."""
        values = _to_tensor(self._values[rows][:, places], np.float64)
        if self._masked is not None:
            values.masked_fill_(_to_tensor(self._masked[rows][:, places], np.bool_), torch.nan)
        # Arithmetic does the masking and the quick test, since torch's selections are not vectorised.
        if self._mask is None:
            observed, sound = None, values.nansum().isfinite()
        else:
            observed = _to_tensor(self._mask[rows][:, places], np.bool_).to(self.device)
            if self._masked is not None:
                observed &= ~_to_tensor(self._masked[rows][:, places], np.bool_)
            seen = observed.view(torch.uint8).double()
            values *= seen / seen  # 1, or NaN in a gap
            sound = (values * 0).add_(1).nansum() == seen.sum()
        if not sound and (bad := values.isinf() if observed is None else observed & ~values.isfinite()).any():
            row, column = bad.nonzero()[0].tolist()
            place = int(np.arange(self._values.shape[1])[places][column])
            row_number = (range(self.rows)[rows] if isinstance(rows, slice) else rows)[row]
            refuse_cell(values[row, column].item(), self.first_row + row_number, place)
        return values

    def find_unseen(self) -> None:
        """Fill in `unseen`, where that takes a pass of its own."""

    def slices(
        self, least_rows: int = 1, step: int | None = None, worker: torch.device | None = None
    ) -> list[slice]:
        """Of `step` rows, or sized for the device that will work on them, by default the table's own."""
        on_gpu = (worker or self.device).type == "cuda"
        usual = (
            min(_GPU_CHUNK_CELLS // self.columns, _GPU_CHUNK_ROWS) if on_gpu else _CHUNK_CELLS // self.columns
        )
        step = step or max(least_rows, usual)
        return [slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]

    def chunks(
        self, least_rows: int = 1, worker: torch.device | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, self.read(rows)) for rows in self.slices(least_rows, worker=worker))

    def take(self, rows: slice | np.ndarray) -> Self:
        """Some rows of an array or tensor, as a table of their own."""
        part = copy.copy(self)
        part._values = self._values[rows]
        part._masked = None if self._masked is None else self._masked[rows]
        part._mask = None if self._mask is None else self._mask[rows]
        part.rows, part.first_row = len(part._values), rows.start if isinstance(rows, slice) else 0
        return part

    def copy(self) -> Array:
        return self.copies(1)[0]

    def copies(self, n: int) -> list[Array]:
        """The values in the type that results have: the input's own if it is a float, else float64.

        NumPy arrays that would crowd memory are mapped from temporary files.
        """
        values, cells = self._values, math.prod(self._values.shape)
        if isinstance(values, Tensor):
            kind = values.dtype if values.is_floating_point() else torch.float64
            cure = "Pass a NumPy array, whose results can lie on disk, or fewer rows at a time"
            check_fits(n * cells * kind.itemsize, "the result", cure, self.device)
            return [values.to(kind, copy=True) for _ in range(n)]
        dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
        nbytes = cells * dtype.itemsize
        if is_roomy(n * nbytes, self.device):
            return [np.array(values, dtype, order="C") for _ in range(n)]
        check_disk(n * nbytes)
        results: list[Array] = []
        for _ in range(n):
            result = large_zeros((nbytes,), self.device, np.uint8, on_disk=True).numpy()
            result = result.view(dtype).reshape(values.shape)
            result[:] = values
            results.append(result)
        return results

    def write(self, target: Array, rows: slice, values: Tensor, where: Tensor | None = None) -> None:
        """Put float64 values into a `copy()`, in all cells or only `where`; a narrow type saturates."""
        if isinstance(target, Tensor):
            most = torch.finfo(target.dtype).max
            values = values.clamp(-most, most).to(target.device, target.dtype)
            target[rows] = values if where is None else values.where(where.to(target.device), target[rows])
        else:
            most = float(min(np.finfo(target.dtype).max, np.finfo(np.float64).max))
            cells = True if where is None else where.cpu().numpy()
            np.copyto(target[rows], values.clamp(-most, most).cpu().numpy(), where=cells)

    def finish(self, result: Array, every_cell: bool = False) -> Any:
        """A `copy()` in the user's container. Unless `every_cell` is the model's, only the gaps are."""
        # A masked array comes back as one, masked only where it is still missing.
        return result if self._masked is None else np.ma.masked_invalid(result, copy=False)

    def like(self, result: Tensor) -> Array:
        """Any other result, in the input's library and on its device."""
        return result.to(self.device) if isinstance(self._values, Tensor) else result.cpu().numpy()


def is_frame(data: Any) -> bool:
    return hasattr(type(data), "columns")  # of the type, since a lazy frame would compute them


def check_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"{terms().table} has shape {shape}; pass at least one row and one column")
    if shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"{terms().table} has {shape[1]:,} columns, and the limit is {MOST_COLUMNS:,}. Transpose it if "
            "its columns are the cases; otherwise model groups of related columns apart"
        )


def is_gap(value: Any) -> bool:
    """Whether one object is any library's mark of a missing value."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def refuse_cell(value: float, row: int, column: Name) -> NoReturn:
    place = f"row {row}, column {column!r}"
    if np.isnan(value):
        raise ValueError(f"X is NaN at {place}, where mask is true. Is the mask flipped? {_FLIPPED}")
    raise ValueError(f"{terms().table} is {value} at {place}; {terms().mark_gap} if it is missing")


def _numbers(name: str, data: Any) -> Array:
    sparse = data.layout != torch.strided if isinstance(data, Tensor) else hasattr(data, "toarray")
    if sparse:
        raise TypeError(
            f"{name} is sparse; pass a dense array, such as {name}.toarray() or {name}.to_dense()"
        )
    if type(data).__name__ == "Series":
        raise TypeError(f"{name} is a Series; pass a data frame, such as {name}.to_frame()")
    if is_frame(data):
        raise TypeError(
            f"{name} is a data frame; pass an array, such as {name}.to_numpy(float, na_value=np.nan)"
        )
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
                raise ValueError(f"mask holds {held}; pass only true/false or 1/0 ({_FLIPPED})")
    return mask


def _to_tensor(array: Array, dtype: type) -> Tensor:
    if isinstance(array, Tensor):
        kind = torch.bool if dtype is np.bool_ else torch.float64
        return array.to(kind, copy=True, memory_format=torch.contiguous_format)
    return torch.from_numpy(np.array(array, dtype=dtype, order="C"))
