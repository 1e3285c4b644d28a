"""A chunk's fills under the model's rules, groups and time."""

from functools import partial

import numpy as np

from ..data.arrays import Array
from . import censored
from .chunk import Chunk, completed_anew


def means(chunk: Chunk, hashes: Array | None = None) -> np.ndarray:
    """`hashes` are those of training rows that these were made from, which are then left out."""
    structure, layout, known = chunk.structure, chunk.layout, chunk.known.copy()
    for column, paths in chunk.paths.items():
        known[:, column] = paths.completed(known[:, column])
    context = structure.states.contexts(known, layout)[0] if structure.states and layout else None
    complete = partial(chunk.filled, context, hashes)
    known = censored.with_means(chunk, known, context)
    filled = complete(known, incomplete := np.isnan(known).any(1))
    if layout and (states := structure.states) and states.is_smooth:
        alone = chunk.filled(None, hashes, known, incomplete)
        filled[:, states.features.linear.column[states.smooth].tolist()] = states.smoothed(
            known, layout, alone
        )
        filled = chunk.allowed(filled, known)
    solved = chunk.solved(filled, context, is_draw=False)
    is_set = (solved != filled) & chunk.is_stated
    for level, columns in chunk.constant:
        solved, is_set[:, columns] = (
            level.typical_in_group(solved, columns, len(structure.schema.numeric)),
            True,
        )
    return chunk.finished(completed_anew(known, filled, solved, is_set, complete), context, is_draw=False)
