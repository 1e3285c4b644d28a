"""Finds rows that were repeated, as by a join or by frequency weights."""

import math

import numpy as np
from torch import Tensor

from ...model.bank import hash_rows

_CHANCE = 1e-3  # of a second such row, were the columns independent
_MOST_SHARE = 0.05  # a row that makes up more of the table is a common answer
_CHUNK_ROWS, _SAMPLE_ROWS = 16_384, 8192


def with_copies(x: Tensor, chosen: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The `chosen` rows and their copies, in order, and for each the place among them of its first copy.

    If that more than doubles the rows, some are left out, together with their copies.
    """
    hashes = np.concatenate([hash_rows(part.double()).cpu().numpy() for part in x.split(_CHUNK_ROWS)])
    rows = np.flatnonzero(np.isin(hashes, hashes[chosen]))
    _, first, group, counts = np.unique(
        hashes[rows], return_index=True, return_inverse=True, return_counts=True
    )
    repeated = (counts > 1) & (counts <= _MOST_SHARE * len(x))
    if repeated.any():
        repeated[repeated] = _too_rare_for_chance(x, rows[first[repeated]])
    original = np.where(repeated[group], rows[first[group]], rows)
    wanted = repeated[group] | np.isin(rows, chosen)
    rows, original = rows[wanted], original[wanted]
    if len(rows) > 2 * len(chosen):
        originals = np.unique(original)
        kept = np.isin(
            original, random.permutation(originals)[: len(originals) * 2 * len(chosen) // len(rows) + 1]
        )
        rows, original = rows[kept], original[kept]
    return rows, np.searchsorted(rows, original)


def _too_rare_for_chance(x: Tensor, rows: np.ndarray) -> np.ndarray:
    sample = np.sort(x[:: math.ceil(len(x) / _SAMPLE_ROWS)].cpu().numpy(), axis=0)
    log_chance = np.full(len(rows), math.log(len(x)))
    for column, cells in zip(sample.T, x[rows].cpu().numpy().T, strict=True):
        ties = column.searchsorted(cells, "right") - column.searchsorted(cells)
        log_chance += np.log(ties.clip(min=1) / len(sample))
    return log_chance < math.log(_CHANCE)
