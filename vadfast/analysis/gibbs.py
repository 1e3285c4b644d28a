"""Draws each gap of an analysis's columns anew, given the rest of its row.

A predictor's chance is that of its own model, times the likelihood of each outcome that it bears on.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..kernels.interrupts import stop_if_asked
from ..rules.expressions import Node
from .models import Analysis, Array, Cells, Conditional

_ROUNDS = 3  # which matter only to a row with several gaps
_ROWS_AT_ONCE = 8192
Noise = Callable[[int, int], Array]  # from the number of a use, and a count, to uniform [rows, count]


class Rows(NamedTuple):
    values: Array  # [rows, columns and context] with a value in every gap
    observed: Array  # bool [rows, columns]
    is_free: Array  # bool [rows, columns] the gaps that may be drawn
    ends: dict[int, Array]  # by column, [2, rows] what the rules allow
    is_censored: Array  # bool [rows, columns] the gaps that lie beyond a detection limit

    def have(self, columns: list[int]) -> Array:
        """bool [rows] in which all of these were observed."""
        return np.logical_and.reduce(self.observed[:, columns], axis=1)

    def cells(self, rows: Array, column: int = -1, candidates: Array | None = None) -> Cells:
        def of_leaf(leaf: Node) -> Array:
            if leaf.is_flag:
                return 1.0 * self.observed[rows, leaf.column]
            return (
                candidates
                if candidates is not None and leaf.column == column
                else self.values[rows, leaf.column]
            )

        return of_leaf


def redraw(analysis: Analysis, rows: Rows, random: "np.random.Generator", noise: Noise) -> None:
    """In place, with parameters of its own."""
    parameters = [each.drawn_parameters(random) for each in analysis.conditionals]
    for use in range(_ROUNDS):
        sweep(analysis.conditionals, parameters, rows, noise(use, 2 * len(parameters)), only_several=use > 0)


@np.errstate(all="ignore")
def sweep(
    models: Sequence[Conditional],
    parameters: Sequence[Array],
    rows: Rows,
    chances: Array,
    only_several: bool = False,
) -> None:
    """In place. `chances` is uniform [rows, 2 x models]."""
    drawn = [each.column for each in models if each.kind != "cox"]
    is_wanted = rows.is_free[:, drawn].sum(1) > only_several
    for index, model in enumerate(models):
        gaps = np.flatnonzero(rows.is_free[:, model.column] & is_wanted & (model.kind != "cox"))
        for part in (gaps[start : start + _ROWS_AT_ONCE] for start in range(0, len(gaps), _ROWS_AT_ONCE)):
            stop_if_asked()
            offset, chance = chances[part, 2 * index], chances[part, 2 * index + 1]
            whole = np.repeat([[-np.inf], [np.inf]], len(part), axis=1)
            ends = rows.ends[model.column][:, part] if model.column in rows.ends else whole
            candidates, logits = model.candidates(rows.cells(part), parameters[index], ends, offset)
            for reader, own in zip(models, parameters, strict=True):
                if reader.is_outcome and model.column in reader.design.columns:
                    cells = rows.cells(part, model.column, candidates)
                    likelihood = reader.log_likelihood(cells, rows.values[part, reader.column], own)
                    tells = _tells(reader, models, rows)[part] & np.isfinite(likelihood).any(0)
                    logits = logits + np.where(tells, likelihood, 0)
            logits = np.where(np.isnan(logits), -np.inf, logits)
            totals = np.exp(logits - logits.max(0)).cumsum(0)
            picked = candidates[(totals[:-1] <= chance * totals[-1]).sum(0), np.arange(len(part))]
            is_found = (totals[-1] > 0) & np.isfinite(picked)
            rows.values[part[is_found], model.column] = picked[is_found]


def _tells(outcome: Conditional, models: Sequence[Conditional], rows: Rows) -> Array:
    """bool [rows]. A missing outcome tells nothing, unless a later one was drawn towards it."""
    if outcome.kind == "cox":
        return rows.have([outcome.column, *outcome.design.nodes[outcome.event].columns])
    is_read = any(each.is_outcome and outcome.column in each.design.columns for each in models)
    return ~rows.is_free[:, outcome.column] | rows.is_censored[:, outcome.column] | is_read
