"""Gives a cell the value that was proposed, or else another that the rules allow."""

import triton
import triton.language as tl

from ..prediction import CELLS
from ..tables import INF, clamp
from .domains import fix
from .network import Axis, Network, any_of, axis_of, count_below, inside, nearest, only_value, span, step_of
from .state import Domains, ends_of, pair_in, put_pair

_MOST_CONSTANTS, _NEIGHBOURS = tl.constexpr(32), tl.constexpr(8)  # as in vadfast/rules/search.py
_REACHES = tl.constexpr(16)  # on each side, from 2^-6 to 2^9 spreads


@triton.jit
def choose(
    domains: Domains,
    column: tl.tensor,
    proposed: tl.tensor,
    chance: tl.tensor,  # [CELLS] uniforms that pick among the other values, or None for the heaviest
    lanes: tl.tensor,
    context: tl.tuple,
    OFFER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[CELLS] the value, which it fixes, and whether that is the proposed one. It is NaN if none will do.

    `OFFER(domains, column, context, lanes)` sets `domains.candidates`. It returns their number, and the lanes
    that have them.

    Each turn of the loop tries one value: the proposed one, and then a pick of the candidates. An interval
    can have holes, so there follow each candidate, some further values, and the pick of those that passed.
    There is only one call of `fix`, since each is inlined, and the time to compile grows steeply with them.
    """
    axis = axis_of(domains.network, column)
    low, high = ends_of(domains, column, lanes)
    only, proposed = only_value(domains.network, axis, low, high), nearest(axis, proposed)
    wanted = tl.where(only == only, only, proposed)
    value, previous, heaviest = wanted, wanted, tl.zeros((CELLS,), tl.float64)
    lanes &= (low != high) & (wanted == wanted)
    turn, count = tl.full((), -2, tl.int32), tl.zeros((), tl.int32)  # the candidates' turns count from 0
    further = _further_count(domains.network, column)
    while any_of(lanes):
        if turn == -1:
            count, have_others = OFFER(domains, column, context, lanes)
            value, lanes = tl.where(lanes & ~have_others, float("nan"), value), have_others
            _weigh_within(domains, axis, low, high, count, lanes)
        if (turn == -1) | (turn == count):
            picked = _picked(domains, count, chance, lanes)
            heaviest = tl.where(picked == picked, INF, tl.zeros_like(picked))  # no further value beats a pick
            picked = tl.where((picked != picked) & (turn == -1), inside(axis, wanted, low, high), picked)
            value = tl.where(lanes, picked, value)

        is_last = turn == count + further
        keeps = (turn < 0) | is_last
        trial, weight, passes = value, heaviest, lanes
        if not keeps:
            if turn < count:
                trial, weight = pair_in(domains.candidates, turn, lanes)
                passes = weight > 0
            else:
                trial = nearest(axis, _further(domains.network, column, wanted, low, high, turn - count))
                weight = 1 / (tl.abs(trial - wanted) + step_of(axis))
                passes = lanes & (weight > heaviest) & (trial != previous) & (low <= trial) & (trial <= high)
        previous = trial
        if any_of(passes):
            passes = fix(domains, column, trial, passes, keeps)

        if keeps:
            value = tl.where(lanes & ~passes & is_last, float("nan"), value)
            lanes &= ~passes & (turn < 0)
        elif turn < count:
            put_pair(domains.candidates, turn, trial, tl.where(passes, weight, 0.0), lanes)
        else:
            value, heaviest = tl.where(passes, trial, value), tl.where(passes, weight, heaviest)
        turn += 1
    return value, value == proposed


@triton.jit
def _weigh_within(
    domains: Domains, axis: Axis, low: tl.tensor, high: tl.tensor, count: tl.tensor, lanes: tl.tensor
) -> None:
    """Puts the candidates on the column's values. Those outside the interval lose their weight."""
    for each in range(count):
        value, weight = pair_in(domains.candidates, each, lanes)
        value = nearest(axis, value)
        weight = tl.where((low <= value) & (value <= high), weight, 0.0)
        put_pair(domains.candidates, each, value, weight, lanes)


@triton.jit
def _picked(domains: Domains, count: tl.tensor, chance: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """NaN where no candidate has any weight."""
    picked, zeros = tl.full((CELLS,), float("nan"), tl.float64), tl.zeros((CELLS,), tl.float64)
    total, heaviest, passed = zeros, zeros, zeros
    for each in range(count):
        value, weight = pair_in(domains.candidates, each, lanes)
        picked = tl.where(weight > heaviest, value, picked)
        total, heaviest = total + weight, tl.maximum(weight, heaviest)
    if chance is not None:
        for each in range(count):
            value, weight = pair_in(domains.candidates, each, lanes)
            picked = tl.where((total > 0) & (passed <= chance * total), value, picked)
            passed += weight
    return picked


@triton.jit
def _further_count(network: Network, column: tl.tensor) -> tl.tensor:
    first, stop = span(network.constant_starts, column)
    return 3 * tl.minimum(stop - first, _MOST_CONSTANTS) + 2 * (_REACHES + _NEIGHBOURS + 1)


@triton.jit
def _further(
    network: Network, column: tl.tensor, wanted: tl.tensor, low: tl.tensor, high: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """[CELLS] as in `_nearest_allowed`: values ever further away, the rules' constants, and neighbours."""
    axis = axis_of(network, column)
    first, stop = span(network.constant_starts, column)
    count, later = tl.minimum(stop - first, _MOST_CONSTANTS), index - (2 * _REACHES + 1)
    if later < 0:
        side = index - _REACHES
        reach = (tl.full((), 1, tl.int32) << tl.abs(side)) * clamp(side, -1, 1)
        value = clamp(wanted + axis.spread * (reach.to(tl.float64) / 128), low, high)
    elif later < 3 * count:
        near = count_below(network.constants + first, stop - first, wanted, False) - _MOST_CONSTANTS // 2
        near = first + clamp(near, 0, stop - first - count) + later % count
        value = tl.load(network.constants + near) + step_of(axis) * (later // count - 1)
    else:
        value = clamp(wanted, low, high) + step_of(axis) * (later - 3 * count - _NEIGHBOURS)
    return value
