"""Finds rows that were repeated, as by a join or by frequency weights."""

import math

import numpy as np
from torch import Tensor

from ...kernels.threads import in_parallel
from ...model.bank import hash_rows

_CHANCE = 1e-3  # of a second such row, were the columns independent
_MOST_SHARE = 0.05  # a row that makes up more of the table is a common answer
_CHUNK_CELLS, _SAMPLE_ROWS = 1 << 16, 8192


def with_copies(x: Tensor, chosen: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The `chosen` rows and their copies, in order, and for each the place among them of its first copy.

    If that more than doubles the rows, some are left out, together with their copies.
    """
    hashes = _hashes(x)
    rows = np.flatnonzero(np.isin(hashes, hashes[chosen]))
    original, is_repeated = _originals(x, rows, hashes[rows])
    wanted = is_repeated | np.isin(rows, chosen)
    rows, original = rows[wanted], original[wanted]
    if len(rows) > 2 * len(chosen):
        originals = np.unique(original)
        kept = np.isin(
            original, random.permutation(originals)[: len(originals) * 2 * len(chosen) // len(rows) + 1]
        )
        rows, original = rows[kept], original[kept]
    return rows, np.searchsorted(rows, original)


def are_copies(x: Tensor) -> np.ndarray:
    """bool [rows] that repeat an earlier one."""
    rows = np.arange(len(x))
    return _originals(x, rows, _hashes(x))[0] != rows


def _hashes(x: Tensor) -> np.ndarray:
    parts = x.split(max(1, _CHUNK_CELLS // x.shape[1]))
    return np.concatenate(in_parallel(lambda part: hash_rows(part.double()).cpu().numpy(), parts))


def _originals(x: Tensor, rows: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first copy of each of the `rows`, and whether it has any other."""
    _, first, group, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    repeated = (counts > 1) & (counts <= _MOST_SHARE * len(x))
    if repeated.any():
        repeated[repeated] = _too_rare_for_chance(x, rows[first[repeated]])
    return np.where(repeated[group], rows[first[group]], rows), repeated[group]


def _too_rare_for_chance(x: Tensor, rows: np.ndarray) -> np.ndarray:
    sample = np.sort(x[:: math.ceil(len(x) / _SAMPLE_ROWS)].cpu().numpy(), axis=0)
    log_chance = np.full(len(rows), math.log(len(x)))
    for column, cells in zip(sample.T, x[rows].cpu().numpy().T, strict=True):
        ties = column.searchsorted(cells, "right") - column.searchsorted(cells)
        log_chance += np.log(ties.clip(min=1) / len(sample))
    return log_chance < math.log(_CHANCE)
