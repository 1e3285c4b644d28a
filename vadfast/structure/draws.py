"""A chunk's draws under the model's rules, groups, time and analyses.

Lasting categories, contexts and censored cells are drawn first, and the ensemble completes the rows. Some
cells are then set: one value for each group, what a rule has moved, and a departure from missing at random.
In each row that this changes, the other gaps are drawn anew, given those cells.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..analysis.gibbs import Rows, redraw
from ..kernels.host import product
from ..kernels.philox import derive_key
from . import censored
from .chunk import Chunk, completed_anew
from .departures import Departure
from .states.model import StateModel
from .structure import with_gaps_from


class Draw(NamedTuple):
    number: int
    rows: np.ndarray  # raw, with a value even where the question was not asked
    given: np.ndarray  # the known rows, with the cells that were drawn first
    context: np.ndarray | None
    states: StateModel | None


def draws(
    chunk: Chunk, n: int, seed: int, departure: Departure | None = None, whole: np.ndarray | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """`whole` is as in `Ensemble.draws`. Such rows' gaps tell nothing of whether they were asked."""
    freed = chunk.freed(departure.columns) if departure else chunk
    for number, rows, given, context, states in raw_draws(chunk, n, seed, whole):
        if chunk.structure.analysis:
            rows = _analysed(chunk, rows, given, context, number, seed)
        if departure:
            rows = rows if freed is chunk else chunk.settled(rows, context, is_draw=True)
            wanted, is_set = departure.applied(freed, rows, context, states, number, seed)
            is_set[:, chunk.constant_columns] = True
            key, rates = derive_key(seed, "departure"), chunk.structure.unanswered
            complete = partial(freed.redrawn, context, number, key, rates)
            rows = completed_anew(freed.known, rows, wanted, is_set, complete)
        yield number, freed.finished(rows, context, is_draw=True)


def raw_draws(chunk: Chunk, n: int, seed: int, whole: np.ndarray | None = None) -> Iterator[Draw]:
    """Under missing at random, and without the analyses."""
    rates = chunk.structure.unanswered if whole is None else ()
    for draw, is_set in _first_draws(chunk, n, seed, rates, whole):
        drawn = draw.rows
        if chunk.is_stated.any():
            drawn = chunk.solved(drawn, draw.context, is_draw=True)
            is_set = (is_set | (np.abs(drawn - draw.rows) > 0)) & ~np.isnan(chunk.applied(drawn))
        is_set &= chunk.is_stated
        before, wanted = np.where(is_set, math.inf, drawn), drawn.copy()  # a moved cell counts as changed
        for level, columns in chunk.constant:
            wanted[:, columns], is_set[:, columns] = level.first_in_group(wanted[:, columns]), True
        complete = partial(chunk.redrawn, draw.context, draw.number, seed, rates)
        yield draw._replace(rows=completed_anew(draw.given, before, wanted, is_set, complete))


def _first_draws(
    chunk: Chunk, n: int, seed: int, rates: tuple[float, ...], whole: np.ndarray | None
) -> Iterator[tuple[Draw, np.ndarray]]:
    """Each with the cells that had to be moved."""
    known, layout, states = chunk.known, chunk.layout, chunk.structure.states
    if not (chunk.detection_limits or (layout and (states or chunk.paths))):
        for number, drawn, moved in chunk.drawn(known, None, range(n), seed, rates, whole):
            yield Draw(number, drawn, known, None, None), moved
        return
    for number in range(n):
        sample, given, context = number + derive_key(seed, "parameters") % 2**31, known.copy(), None
        for column, paths in chunk.paths.items():
            chance = chunk.noise(seed, f"chain {column}", number, 1)[:, 0]
            given[:, column] = paths.completed(known[:, column], sample, chance)
        if (own := states and states.sampled(sample)) and layout:
            size = len(own.lifetimes)
            noise = chunk.noise(seed, "states", number, max(size, 1), is_uniform=False)[None, :, :size]
            signal = own.signals(given, layout, noise)[0]
            given, context = _with_group_numbers(chunk, given, own, signal), product(signal, own.axes)
        given = censored.with_quantiles(chunk, given, context, partial(_shares, chunk, seed, number))
        [(_, drawn, moved)] = chunk.drawn(given, context, range(number, number + 1), seed, rates, whole)
        yield Draw(number, drawn, given, context, own), moved


def _with_group_numbers(
    chunk: Chunk, given: np.ndarray, states: StateModel, signal: np.ndarray
) -> np.ndarray:
    """A number that a whole group lacks is part of its state.

    The ensemble would take the group's rows for so many cases, and be too sure of its regression on them.
    """
    features, rows = states.features, given.copy()
    uncensored = sorted({*chunk.constant_columns} - {*chunk.detection_limits})
    columns = features.linear.column
    is_own = np.isin(columns, uncensored) & ~features.linear.is_class
    if not np.isnan(given[:, columns := columns[is_own]]).any():
        return given
    rows[:, columns] = features.in_user_units(signal)[:, is_own]
    for level, own in chunk.constant:
        rows[:, own] = level.first_in_group(rows[:, own])
    rows = np.where(np.isnan(rows), math.nan, chunk.allowed(np.nan_to_num(rows), given))
    for column in chunk.problem.domains.ends.keys() & columns.tolist():
        rows[:, column] = rows[:, column].clip(*chunk.problem.domains.ends[column])
    return with_gaps_from(given, rows)


def analysis_rows(chunk: Chunk, raw: np.ndarray, given: np.ndarray, context: np.ndarray | None) -> Rows:
    """Cells that belong to a whole group or path are not one row's to draw."""
    is_free, problem = np.isnan(given) | chunk.is_censored, chunk.problem
    is_free[:, chunk.constant_columns] = False
    context = np.zeros((len(raw), chunk.structure.context_columns)) if context is None else context
    values = np.hstack([raw, context])
    return Rows(values, problem.observed, is_free, problem.domains.ends, chunk.is_censored)


def _analysed(
    chunk: Chunk, raw: np.ndarray, given: np.ndarray, context: np.ndarray | None, number: int, seed: int
) -> np.ndarray:
    assert chunk.structure.analysis
    rows, random = (
        analysis_rows(chunk, raw, given, context),
        np.random.default_rng(derive_key(seed, "analysis", number)),
    )
    redraw(
        chunk.structure.analysis,
        rows,
        random,
        lambda use, count: chunk.noise(seed, f"analysis {use}", number, count),
    )
    return chunk.allowed(rows.values[:, : raw.shape[1]], given)


def _shares(chunk: Chunk, seed: int, number: int, sweep: int, column: int) -> np.ndarray:
    return chunk.noise(seed, f"censored {sweep} {column}", number, 1).T


def sampled(chunk: Chunk, drawn: np.ndarray, seed: int) -> np.ndarray:
    """New rows under the rules, from a chunk of gaps. One that breaks a rule is drawn anew."""
    is_broken = chunk.problem.unmet(drawn, allows_rounding=False).sum(0) > 0
    drawn = chunk.redrawn(None, 0, seed, (), np.where(is_broken[:, None], chunk.known, drawn), is_broken)
    drawn[:, chunk.structure.schema.keys] = math.nan
    return chunk.finished(drawn, None, is_draw=True)
