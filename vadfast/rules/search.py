"""Gives one column a value in each case: the one that was proposed, or else another that the rules allow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .domains import Axis, Domains
from .expressions import Node
from .formulas import Formula
from .operations import Array

_INSIDE = 1e-7  # of a column's spread, so that rounding cannot take a value back over its bound
_REACH = 2.0 ** np.arange(-6, 10)  # in spreads
_MOST_CONSTANTS, _NEIGHBOURS, _BISECTIONS = 32, 8, 64
_CANDIDATES_AT_ONCE = 1 << 19


class Proposal(NamedTuple):
    values: Array  # [cases]
    # From the places of some cases, and their intervals, to [candidates, cases] other values and chances.
    others: Callable[[Array, Array, Array], tuple[Array, Array]]
    # In a draw, from a use's number and those places to uniforms. A fill takes the likeliest value.
    noise: Callable[[int, Array], Array] | None = None
    weights: Callable[[Array, Array], Array] | None = None  # from 0 to 1, by those places and candidates


def choose(domains: Domains, column: int, cases: Array, proposal: Proposal) -> Array:
    """[cases] the values, which it also fixes. In a draw they follow the proposal, truncated."""
    axis, (low, high) = domains.network.axes[column], domains.ends[column][:, cases]
    only = axis.only_value(low, high)
    values = np.where(np.isnan(only), axis.nearest(proposal.values), only)
    is_done = (low <= values) & (values <= high)
    if proposal.weights and proposal.noise:
        at = np.flatnonzero(is_done & np.isnan(only))
        is_done[at] = proposal.noise(0, at) < proposal.weights(at, values[at])
    is_done[is_done] = domains.fix(cases[is_done], {column: values[is_done]})
    if not len(at := np.flatnonzero(~is_done & ~np.isnan(values))):
        return values

    candidates, weights = proposal.others(at, low[at], high[at])
    candidates = axis.nearest(candidates)
    weights = weights * ((low[at] <= candidates) & (candidates <= high[at]))
    if proposal.weights:
        weights = weights * proposal.weights(at, candidates)
    chance = proposal.noise(1, at) if proposal.noise else None
    wanted, picked = values[at], _picked(candidates, weights, chance)
    values[at] = np.where(np.isnan(picked), inside(axis, wanted, low[at], high[at]), picked)

    # An interval can have holes, and only a trial of each candidate finds those.
    left = np.flatnonzero(~domains.fix(cases[at], {column: values[at]}))
    step = _CANDIDATES_AT_ONCE // (len(candidates) + 4 * _MOST_CONSTANTS) + 1
    for part in (left[start : start + step] for start in range(0, len(left), step)):
        own = cases[at[part]]
        allowed = _are_allowed(domains, column, own, candidates[:, part])
        picked = _picked(
            candidates[:, part], weights[:, part] * allowed, chance if chance is None else chance[part]
        )
        if len(lost := np.flatnonzero(np.isnan(picked))):
            picked[lost] = _nearest_allowed(domains, column, own[lost], wanted[part[lost]])
        values[at[part]] = picked = np.where(np.isnan(picked), values[at[part]], picked)
        stuck = ~domains.fix(own, {column: picked})
        domains.ends[column][:, own[stuck]] = picked[stuck]
    return values


def inside(axis: Axis, values: Array, low: Array, high: Array) -> Array:
    """The nearest values within the intervals."""
    if axis.spacing or axis.levels is not None:
        return values.clip(low, high)
    margin = np.minimum(_INSIDE * axis.spread, (high - low) / 2)
    return np.where(values < low, low + margin, np.where(values > high, high - margin, values))


def _picked(candidates: Array, weights: Array, chance: Array | None) -> Array:
    """NaN where no candidate has any weight."""
    totals = weights.cumsum(0)
    which = weights.argmax(0) if chance is None else (totals[:-1] <= chance * totals[-1]).sum(0)
    return np.where(totals[-1] > 0, candidates[which, np.arange(len(which))], np.nan)


def _are_allowed(domains: Domains, column: int, cases: Array, candidates: Array) -> Array:
    """bool [candidates, cases]"""
    low, high = domains.ends[column][:, cases]
    allowed = (low <= candidates) & (candidates <= high) & np.isfinite(candidates)
    allowed[allowed] = ~domains.tried(cases[allowed.nonzero()[1]], {column: candidates[allowed]}).failed
    return allowed


def _nearest_allowed(domains: Domains, column: int, cases: Array, wanted: Array) -> Array:
    """Of the rules' own constants, the roots of their equations, and values ever further away. Or NaN."""
    network, axis = domains.network, domains.network.axes[column]
    constraints = [network.constraints[index] for index in network.readers[column]]
    low, high = domains.ends[column][:, cases]
    step = axis.spacing or _INSIDE * axis.spread
    grid = (wanted + axis.spread * np.r_[-_REACH[::-1], 0, _REACH][:, None]).clip(low, high)
    constants = np.unique([value for each in constraints for value in each.constants])
    constants = constants[np.isfinite(constants)]
    first = np.searchsorted(constants, wanted) - _MOST_CONSTANTS // 2
    near = (
        first.clip(0, max(len(constants) - _MOST_CONSTANTS, 0))
        + np.arange(_MOST_CONSTANTS)[: len(constants), None]
    )
    candidates = [grid, *(constants[near] + step * side for side in (-1, 0, 1))]
    candidates.append(wanted.clip(low, high) + step * np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)[:, None])
    for each in constraints:
        if isinstance(each, Formula) and each.difference:
            candidates.append(_roots(domains, column, cases, each.difference, grid))
    values = axis.nearest(np.concatenate(candidates))
    weights = np.where(_are_allowed(domains, column, cases, values), 1 / (np.abs(values - wanted) + step), 0)
    return _picked(values, weights, None)


def evaluated(domains: Domains, node: Node, column: int, cases: Array, candidates: Array) -> Array:
    """With the `candidates` [..., cases] in the column, and NaN in the cells that are not yet fixed."""

    def cells(leaf: Node) -> Array:
        assert leaf.column is not None
        if leaf.is_flag:
            return 1.0 * domains.observed[cases // domains.copies, leaf.column]
        if leaf.column == column:
            return candidates
        return domains.network.axes[leaf.column].only_value(*domains.ends[leaf.column][:, cases])

    return node.evaluate(cells) + np.zeros(candidates.shape)


def _roots(domains: Domains, column: int, cases: Array, difference: Node, grid: Array) -> Array:
    """[2, cases] the nearest on each side of the grid's middle, by bisection.

    Intervals cannot solve an equation in which a column stands twice, such as share = a / (a + b).
    """
    signs = np.sign(evaluated(domains, difference, column, cases, grid))
    crosses, middle = signs[1:] * signs[:-1] < 0, len(grid) // 2
    steps = np.stack([middle - 1 - crosses[:middle][::-1].argmax(0), middle + crosses[middle:].argmax(0)])
    low, high, sign = (np.take_along_axis(each, steps, 0) for each in (grid, grid[1:], signs))
    for _ in range(_BISECTIONS if crosses.any() else 0):
        half = low / 2 + high / 2
        is_before = np.sign(evaluated(domains, difference, column, cases, half)) == sign
        low, high = np.where(is_before, half, low), np.where(is_before, high, half)
    return high
