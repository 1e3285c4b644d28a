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
import torch
from torch import Tensor

from ..analysis.gibbs import Rows, redraw
from ..data.memory import CPU
from ..kernels.backends import select
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from . import censored
from .chunk import Chunk, completed_anew
from .departures import Departure
from .states.model import StateModel


class Draw(NamedTuple):
    number: int
    rows: Tensor  # raw, with a value even where the question was not asked
    given: Tensor  # the known rows, with the cells that were drawn first
    context: Tensor | None
    states: StateModel | None


def draws(
    chunk: Chunk, n: int, seed: int, departure: Departure | None = None, whole: Tensor | None = None
) -> Iterator[tuple[int, Tensor]]:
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


def raw_draws(chunk: Chunk, n: int, seed: int, whole: Tensor | None = None) -> Iterator[Draw]:
    """Under missing at random, and without the analyses."""
    rates = chunk.structure.unanswered if whole is None else ()
    for draw, is_set in _first_draws(chunk, n, seed, rates, whole):
        drawn = draw.rows
        if chunk.is_stated.any():
            drawn = chunk.solved(drawn, draw.context, is_draw=True)
            is_set = (is_set | ((drawn - draw.rows).abs() > 0)) & ~chunk.applied(drawn).isnan()
        is_set &= chunk.is_stated
        before, wanted = drawn.masked_fill(is_set, math.inf), drawn.clone()  # a moved cell counts as changed
        for level, columns in chunk.constant:
            wanted[:, columns], is_set[:, columns] = level.first_in_group(wanted[:, columns]), True
        complete = partial(chunk.redrawn, draw.context, draw.number, seed, rates)
        yield draw._replace(rows=completed_anew(draw.given, before, wanted, is_set, complete))


def _first_draws(
    chunk: Chunk, n: int, seed: int, rates: tuple[float, ...], whole: Tensor | None
) -> Iterator[tuple[Draw, Tensor]]:
    """Each with the cells that had to be moved."""
    known, layout, states = chunk.known, chunk.layout, chunk.structure.states
    if not (chunk.detection_limits or (layout and (states or chunk.paths))):
        for number, drawn, moved in chunk.drawn(known, None, range(n), seed, rates, whole):
            yield Draw(number, drawn, known, None, None), moved
        return
    for number in range(n):
        sample, given, context = number + derive_key(seed, "parameters") % 2**31, known.clone(), None
        for column, paths in chunk.paths.items():
            chance = _uniforms(chunk, seed, f"chain {column}", number, 1)[:, 0]
            given[:, column] = torch.from_numpy(paths.completed(known[:, column].numpy(), sample, chance))
        if (own := states and states.sampled(sample)) and layout:
            stream, size = Stream(derive_key(seed, "states", number), chunk.first_row), len(own.lifetimes)
            noise = normal(select("auto", CPU), stream, len(known), max(size, 1), CPU)[None, :, :size]
            signal = own.signals(given, layout, noise)[0]
            given, context = _with_group_numbers(chunk, given, own, signal), signal @ own.axes
        given = censored.with_quantiles(chunk, given, context, partial(_shares, chunk, seed, number))
        [(_, drawn, moved)] = chunk.drawn(given, context, range(number, number + 1), seed, rates, whole)
        yield Draw(number, drawn, given, context, own), moved


def _with_group_numbers(chunk: Chunk, given: Tensor, states: StateModel, signal: Tensor) -> Tensor:
    """A number that a whole group lacks is part of its state.

    The ensemble would take the group's rows for so many cases, and be too sure of its regression on them.
    """
    features, rows = states.features.linear, given.clone()
    uncensored = sorted({*chunk.constant_columns} - {*chunk.detection_limits})
    is_own = torch.isin(features.column, torch.tensor(uncensored, dtype=torch.int64)) & ~features.is_class
    if not given[:, (columns := features.column[is_own])].isnan().any():
        return given
    rows[:, columns] = states.features.decode(signal)[:, is_own]
    for level, own in chunk.constant:
        rows[:, own] = level.first_in_group(rows[:, own])
    rows = chunk.allowed(rows.nan_to_num(), given).where(~rows.isnan(), math.nan)
    for column in chunk.problem.domains.ends.keys() & columns.tolist():
        rows[:, column].clamp_(*torch.from_numpy(chunk.problem.domains.ends[column]))
    return rows.where(given.isnan(), given)


def analysis_rows(chunk: Chunk, raw: Tensor, given: Tensor, context: Tensor | None) -> Rows:
    """Cells that belong to a whole group or path are not one row's to draw."""
    is_free, problem = (given.isnan() | chunk.is_censored).numpy(), chunk.problem
    is_free[:, chunk.constant_columns] = False
    context = raw.new_zeros(len(raw), chunk.structure.context_columns) if context is None else context
    values = torch.cat([raw, context], dim=1).numpy()
    return Rows(values, problem.observed, is_free, problem.domains.ends, chunk.is_censored.numpy())


def _analysed(
    chunk: Chunk, raw: Tensor, given: Tensor, context: Tensor | None, number: int, seed: int
) -> Tensor:
    assert chunk.structure.analysis
    rows, random = (
        analysis_rows(chunk, raw, given, context),
        np.random.default_rng(derive_key(seed, "analysis", number)),
    )
    redraw(
        chunk.structure.analysis,
        rows,
        random,
        lambda use, count: _uniforms(chunk, seed, f"analysis {use}", number, count),
    )
    return chunk.allowed(torch.from_numpy(rows.values[:, : raw.shape[1]]), given)


def _uniforms(chunk: Chunk, seed: int, purpose: str, number: int, count: int) -> np.ndarray:
    stream = Stream(derive_key(seed, purpose, number), chunk.first_row)
    return uniform(select("auto", CPU), stream, len(chunk.known), count, CPU).double().numpy()


def _shares(chunk: Chunk, seed: int, number: int, sweep: int, column: int) -> Tensor:
    return torch.from_numpy(_uniforms(chunk, seed, f"censored {sweep} {column}", number, 1)).T


def sampled(chunk: Chunk, drawn: Tensor, seed: int) -> Tensor:
    """New rows under the rules, from a chunk of gaps. One that breaks a rule is drawn anew."""
    is_broken = torch.from_numpy(chunk.problem.unmet(drawn.numpy(), allows_rounding=False).any(0))
    drawn = chunk.redrawn(None, 0, seed, (), chunk.known.where(is_broken[:, None], drawn), is_broken)
    drawn[:, chunk.structure.schema.keys] = math.nan
    return chunk.finished(drawn, None, is_draw=True)
