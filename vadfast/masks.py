"""Ways to hide the cells of a table, to test an imputer on it.

Each takes a table as `fit` does and returns a `mask` for it: a boolean array, true where a cell stays
observed. Gaps that X already has are false. Columns that `fit` would pass through are not hidden.
"""

import numbers
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from .checks import whole_number
from .data.arrays import to_numpy
from .data.notices import PassthroughWarning
from .data.schema import Schema
from .kernels.randomness import generator
from .sources.inputs import open_source
from .sources.schema_inference import with_inferred_schema

__all__ = ["at_random", "by_columns", "by_group", "by_value"]

Seed = int | np.random.Generator


def at_random(
    X: Any, ratio: float, *, groups: Iterable[Hashable] | None = None, seed: Seed = 0
) -> np.ndarray:
    """Hides each cell with probability `ratio`, so that it is missing completely at random.

    `groups` gives each column a label. The cells of a row that share a label are then hidden together.

    Example:
        >>> import numpy as np
        >>> from vadfast import masks
        >>> X = np.random.default_rng(0).normal(size=(2000, 4))
        >>> mask = masks.at_random(X, 0.3)
        >>> print(f"{mask.mean():.1f} of the cells stay observed")
        0.7 of the cells stay observed
    """
    cells = _Cells(X, ratio, seed)
    group = np.arange(len(cells.places)) if groups is None else cells.number(groups)
    return cells.without((cells.random.random((cells.rows, group.max() + 1)) < ratio)[:, group])


def by_columns(X: Any, ratio: float, *, columns: Iterable[Any] | None = None, seed: Seed = 0) -> np.ndarray:
    """Hides cells at random given other columns, which stay whole.

    A random mix of the ranks in `columns` sets each other cell's probability, and `ratio` is the share of
    those cells that is hidden. By default a random third of the columns stay whole.

    Example:
        >>> import numpy as np
        >>> from vadfast import masks
        >>> X = np.random.default_rng(0).normal(size=(2000, 4))
        >>> masks.by_columns(X, 0.3, columns=[0]).mean(axis=0).round(1).tolist()
        [1.0, 0.7, 0.7, 0.7]
    """
    cells = _Cells(X, ratio, seed)
    count = len(cells.places)
    whole = cells.random.permutation(count)[: max(1, count // 3)] if columns is None else cells.find(columns)
    if not 0 < len(whole) < count:
        raise ValueError("by_columns needs at least one column to stay whole, and another to hide")
    mix = cells.random.standard_normal((len(whole), count))
    hidden = cells.favouring(_ranks(cells.values[:, whole]) @ mix)
    hidden[:, whole] = False
    return cells.without(hidden)


def by_value(X: Any, ratio: float, *, seed: Seed = 0) -> np.ndarray:
    """Hides cells not at random: the higher a cell's rank in its column, the likelier it is hidden.

    Example:
        >>> import numpy as np
        >>> from vadfast import masks
        >>> X = np.random.default_rng(0).normal(size=(2000, 4))
        >>> mask = masks.by_value(X, 0.3)
        >>> bool(X[~mask].mean() > X[mask].mean())
        True
    """
    cells = _Cells(X, ratio, seed)
    return cells.without(cells.favouring(cells.values))


def by_group(X: Any, ratio: float, *, groups: Iterable[Hashable], seed: Seed = 0) -> np.ndarray:
    """Hides some of a row's groups of columns, but never all of them, with probability `ratio`.

    `groups` gives each column a label. Every such subset of the groups is equally likely.

    Example:
        >>> import numpy as np
        >>> from vadfast import masks
        >>> X = np.random.default_rng(0).normal(size=(2000, 4))
        >>> mask = masks.by_group(X, 0.5, groups=["text", "text", "audio", "audio"])
        >>> np.unique(mask, axis=0).astype(int).tolist()
        [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]]
    """
    cells = _Cells(X, ratio, seed)
    group = cells.number(groups)
    if group.max() < 1:
        raise ValueError("by_group needs at least two different labels in groups")
    dropped = np.zeros((cells.rows, group.max() + 1), bool)
    rows = np.flatnonzero(cells.random.random(cells.rows) < ratio)
    while len(rows):
        dropped[rows] = cells.random.random((len(rows), dropped.shape[1])) < 0.5
        rows = rows[dropped[rows].all(1) | ~dropped[rows].any(1)]
    return cells.without(dropped[:, group])


class _Cells:
    """The modelled columns, in the table's own order."""

    def __init__(self, X: Any, ratio: object, seed: Seed) -> None:
        if isinstance(ratio, bool) or not isinstance(ratio, numbers.Real):
            raise TypeError(f"ratio must be a number, not {ratio!r}")
        self._ratio = float(ratio)
        if not 0 <= self._ratio <= 1:
            raise ValueError(f"ratio must be from 0 to 1, not {ratio}")
        # Not NumPy's stream for that seed, from which X itself may have been drawn.
        own = isinstance(seed, np.random.Generator)
        self.random = (
            np.random.default_rng(seed) if own else generator(whole_number("seed", seed, 0), "masks")
        )
        with warnings.catch_warnings(action="ignore", category=PassthroughWarning):
            table = with_inferred_schema(open_source(X).whole())
        schema = Schema(
            tuple(
                replace(each, kind="passthrough", categories=()) if each.is_key else each
                for each in table.schema.columns
            ),
            table.named,
        )
        table = table.under(schema) if table.schema.keys else table
        self.rows, self._schema, self.places = table.rows, table.schema, sorted(table.schema.modelled)
        self.values = to_numpy(table.read(slice(None)))[:, np.argsort(table.schema.modelled)]
        self._observed = ~np.stack([table.gaps(place) for place in range(len(table.names))], axis=1)

    def find(self, columns: Iterable[Any]) -> np.ndarray:
        if isinstance(columns, str) or not np.iterable(columns):
            raise TypeError(f"columns must be a list, such as [{columns!r}]")
        places = [self._schema.place(column, "columns") for column in columns]
        return np.flatnonzero(np.isin(self.places, places))

    def number(self, groups: Iterable[Hashable]) -> np.ndarray:
        labels = list(groups) if np.iterable(groups) else []
        if len(labels) != len(self._schema.columns) or not all(isinstance(g, Hashable) for g in labels):
            raise ValueError(
                f"groups must have one label for each of X's {len(self._schema.columns)} columns"
            )
        known: dict[Hashable, int] = {}
        return np.array([known.setdefault(labels[place], len(known)) for place in self.places])

    def favouring(self, drive: np.ndarray) -> np.ndarray:
        """True with a chance that is linear in `drive`'s rank, and as steep as a mean of `ratio` allows."""
        chance = self._ratio + min(self._ratio, 1 - self._ratio) * _ranks(drive)
        return self.random.random(drive.shape) < chance

    def without(self, hidden: np.ndarray) -> np.ndarray:
        self._observed[:, self.places] &= ~hidden
        return self._observed


def _ranks(values: np.ndarray) -> np.ndarray:
    """Within each column, from -1 to 1. Ties share their mean rank, and a gap gets 0."""
    from scipy.stats import rankdata  # slow to import

    count = (~np.isnan(values)).sum(0).clip(min=1)
    return np.nan_to_num((2 * rankdata(values, axis=0, nan_policy="omit") - 1) / count - 1)
