"""Finds the forced rows of a table that is on a GPU, without copying the table to the host.

`ForcedRows` works in NumPy. It gets one byte a cell, which says whether the cell is observed, and the values
of only those few cells that it would keep.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.schema import CATEGORICAL, MOST_CATEGORIES
from ..data.subsample import _SAS_ZERO, ForcedRows


def show_columns(batches: Iterable[tuple[int, Tensor]], columns: Sequence[ForcedRows]) -> None:
    """A batch is the number of its first row, and float64 [rows, columns] with NaN in the gaps."""
    rows, cells = [], []
    categories: dict[int, Tensor] = {}  # those seen so far, by column
    for start, values in batches:
        observed = (~values.isnan()).T.contiguous().cpu().numpy()
        for place, forced in enumerate(columns):
            forced.count(start, observed[place])
            if forced.kind in CATEGORICAL and forced.wants_categories:
                seen = categories.get(place, values.new_empty(0))
                firsts = _new_categories(values[:, place], seen)
                found = values[firsts, place]
                categories[place] = torch.cat([seen, found])
                for row, label in zip(firsts.tolist(), found.tolist(), strict=True):
                    forced.categories(start + row, np.array([label]))
        chosen = _extremes_and_first_fraction(values)
        rows.append(start + chosen)
        cells.append(values.gather(0, chosen))

    # Those of the whole table are among those of its batches.
    chosen = _extremes_and_first_fraction(torch.cat(cells))
    kept_rows, kept_cells = (torch.cat(each).gather(0, chosen).T.tolist() for each in (rows, cells))
    for forced, own_rows, own_cells in zip(columns, kept_rows, kept_cells, strict=True):
        for row, cell in zip(own_rows, own_cells, strict=True):
            forced.numbers(row, np.array([cell]))


def _extremes_and_first_fraction(values: Tensor) -> Tensor:
    """[3, columns] rows, in order. torch gives the first of equal extremes."""
    fractions = (values.floor() < values) & (values.abs() != _SAS_ZERO)
    least, greatest = values.nan_to_num(torch.inf).argmin(0), values.nan_to_num(-torch.inf).argmax(0)
    return torch.stack([least, greatest, fractions.byte().argmax(0)]).sort(0).values


def _new_categories(column: Tensor, seen: Tensor) -> Tensor:
    """The first row of each value that is not among `seen`, in order."""
    rows = (~column.isnan() & ~torch.isin(column, seen)).nonzero().flatten()
    labels, order = column[rows].sort(stable=True)
    first = torch.ones_like(labels, dtype=torch.bool)
    first[1:] = labels[1:] != labels[:-1]
    return rows[order[first]].sort().values[: MOST_CATEGORIES + 1]
