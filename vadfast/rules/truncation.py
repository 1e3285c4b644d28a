"""Keeps the regressions' sweep within the rules, so that a draw needs no second try.

Each cell is drawn from its distribution, cut to what the observed cells and earlier draws allow. That is
the sampler of Geweke, Hajivassiliou and Keane.
"""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..kernels.philox import derive_key
from ..regressions.sweep import Others
from .operations import Array
from .search import Proposal, choose, evaluated
from .solver import Problem

_FAR = 1.0  # spreads of a column


class Truncation:
    """For those `rows` of a problem, which the sweep is `given`.

    Attributes:
        columns: From those that it restricts, by their places in the sweep's rows, to the problem's.
    """

    def __init__(
        self,
        problem: Problem,
        given: Array,
        rows: slice,
        places: Sequence[int],  # of the problem's columns in the sweep's rows
        unanswered: Sequence[float],  # for each optional column, or for none
        seed: int,
        first_row: int,
    ) -> None:
        self.columns = {places[column]: column for column in problem.free}
        self._start, self._is_gap = problem.domains.take(rows), np.isnan(given[rows])
        problem.give(given[rows], self._start)
        self._seed, self._first_row, rules = seed, first_row + rows.start, problem.solver.rules
        self._informed = {*problem.limits, *rules.condition_columns}
        self._follow_ups, everywhere = [], np.arange(len(self._is_gap))
        for column, rate in zip(rules.optional, unanswered, strict=False):
            is_asked = rules.partial_columns[column][0]
            in_doubt = np.isnan(evaluated(self._start, is_asked, -1, everywhere, everywhere))
            self._follow_ups.append((is_asked, in_doubt, rate))

    def of_draws(self, draws: range) -> Self:
        """Makes ready for a sweep of these draws."""
        self._draws, self._domains = draws, self._start.take(slice(None), copies=len(draws))
        self._moved = np.zeros((len(draws), *self._is_gap.shape), bool)
        self._keys = np.array([derive_key(self._seed, "truncation", draw) for draw in draws], np.uint64)
        return self

    def moved(self, draw: int) -> Array:
        """bool [rows, columns] the cells of that draw that the row's earlier draws should have followed.

        The observed cells ruled their first values out. The model has learned a bound from the training rows,
        unless it missed by far. It knows nothing of what a detection limit or an answered question implies.
        """
        return self._moved[draw - self._draws.start]

    def __call__(self, place: int, /, rows: Tensor, drawn: Tensor, others: Others) -> tuple[Tensor, Tensor]:
        """As the sweep's `Restriction`."""
        column, count = self.columns[place], drawn.shape[1]
        values = drawn.cpu().numpy().astype(float).ravel()
        row = rows.cpu().numpy().repeat(count)
        cells = np.flatnonzero(
            self._is_gap[row, column]
        )  # the sweep also draws a wild cell that was observed
        row, draw = row[cells], cells % count
        cases, noise = row * count + draw, partial(self._uniform, row, draw, place)

        def other_values(at: Array, low: Array, high: Array) -> tuple[Array, Array]:
            given = cells[at], low, high, noise(2, at)
            candidates, chances = others(*(torch.from_numpy(each).to(drawn.device) for each in given))
            return candidates.cpu().numpy(), chances.cpu().numpy()

        is_filter = any(column in is_asked.columns for is_asked, *_ in self._follow_ups)
        weights = partial(self._weights, column, cases) if is_filter else None
        proposal = Proposal(values[cells], other_values, noise, weights)
        low, high = self._start.ends[column][:, row]
        first = self._domains.network.axes[column].nearest(proposal.values)
        distance = np.maximum(low - first, first - high) / self._domains.network.axes[column].spread
        self._moved[draw, row, column] = distance > (0 if column in self._informed else _FAR)
        with np.errstate(all="ignore"):
            values[cells] = choose(self._domains, column, cases, proposal)
        is_kept = np.ones(len(values), bool)
        is_kept[cells] = values[cells] == first
        chosen, kept = (
            torch.from_numpy(each).to(drawn.device).view(drawn.shape) for each in (values, is_kept)
        )
        return chosen, kept

    def _weights(self, column: int, cases: Array, at: Array, candidates: Array) -> Array:
        """The chance that the follow-ups would be empty. They go unanswered together, so one counts."""
        weights, cases = np.ones_like(candidates), cases[at]
        for is_asked, in_doubt, rate in self._follow_ups:
            if column in is_asked.columns:
                own = np.flatnonzero(in_doubt[cases // self._domains.copies])
                asked = evaluated(self._domains, is_asked, column, cases[own], candidates[..., own]) == 1
                weights[..., own] = np.minimum(weights[..., own], np.where(asked, rate, 1))
        return weights

    def _uniform(self, row: Array, draw: Array, place: int, use: int, at: Array) -> Array:
        """Keyed by the draw, the row's position, the column and the use, through SplitMix64's finaliser."""
        bits = self._keys[draw[at]]
        for part in (row[at] + self._first_row, np.array([3 * place + use])):
            bits = bits + part.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            bits ^= bits >> np.uint64(31)
        return ((bits >> np.uint64(12)) + 0.5) / 2**52
