"""Lets the rules narrow each other's intervals in turn, and tries whether they allow a value."""

import triton
import triton.language as tl

from ..prediction import CELLS
from ..tables import INF, is_finite
from .constraints import ask
from .network import any_of, axis_of, inward, span
from .state import (
    IDLE,
    OFF,
    WAITING,
    Domains,
    ends_of,
    pair_in,
    put_pair,
    restore,
    save,
    set_ends,
    set_status,
    status_of,
)

_ROUNDS, _PROGRESS = tl.constexpr(64), tl.constexpr(0.01)  # as in vadfast/rules/domains.py


@triton.jit
def fix(
    domains: Domains, column: tl.tensor, value: tl.tensor, lanes: tl.tensor, keeps: tl.tensor
) -> tl.tensor:
    """Returns the lanes in which the rules allow the value. Unless it `keeps` that, it is only a trial."""
    save(domains, lanes)
    is_within = assign(domains, column, value, lanes)
    is_allowed = is_within & ~propagate(domains, is_within, False)
    restore(domains, is_within & ~(is_allowed & keeps))
    return is_allowed


@triton.jit
def assign(domains: Domains, column: tl.tensor, value: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Only in the lanes whose intervals hold the value, which it returns."""
    low, high = ends_of(domains, column, lanes)
    is_within = lanes & (low <= value) & (value <= high)
    _update(domains, column, value, value, -1, is_within)
    return is_within


@triton.jit
def propagate(domains: Domains, lanes: tl.tensor, GIVES_WAY: tl.constexpr) -> tl.tensor:
    """Returns where a rule could not hold. If it `GIVES_WAY`, that rule is off there, and the rest go on."""
    failed, rounds = tl.zeros((CELLS,), tl.int1), tl.full((), _ROUNDS, tl.int32)
    while rounds > 0:
        revised = tl.zeros((), tl.int32)
        for rule in range(domains.rules):
            waits = status_of(domains, rule, lanes if GIVES_WAY else lanes & ~failed) == WAITING
            if any_of(waits):
                set_status(domains, rule, IDLE, waits)
                fails = _revise(domains, rule, waits)
                if GIVES_WAY:
                    set_status(domains, rule, OFF, fails)
                failed, revised = failed | fails, revised + 1
        rounds = tl.where(revised > 0, rounds - 1, 0)
    return failed


@triton.jit
def _revise(domains: Domains, rule: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Returns where the rule cannot hold. It narrows nothing there."""
    network, fails = domains.network, ask(domains, rule, lanes)
    first, stop = span(network.term_starts, rule)
    for term in range(first, stop):
        column = tl.load(network.terms + term)
        least, most = ends_of(domains, column, lanes)
        low, high = pair_in(domains.asked, column, lanes)
        # What is asked may miss an interval by a rounding error, so it only moves the ends within that.
        low = tl.where(low > least, tl.minimum(low, most), least)
        high = tl.where(high < most, tl.maximum(high, low), most)
        is_cut = (low > least) | (high < most)
        low, high = inward(axis_of(network, column), low, high)
        fails |= is_cut & ((low > high) | (low == INF) | (high == -INF))
        put_pair(domains.asked, column, tl.where(is_cut, low, least), tl.where(is_cut, high, most), lanes)

    spared = tl.where(tl.load(network.repeats + rule) != 0, -1, rule)
    for term in range(first, stop):
        column = tl.load(network.terms + term)
        low, high = pair_in(domains.asked, column, lanes)
        _update(domains, column, low, high, spared, lanes & ~fails)
    return fails


@triton.jit
def _update(
    domains: Domains, column: tl.tensor, low: tl.tensor, high: tl.tensor, spared: tl.tensor, lanes: tl.tensor
) -> None:
    """The column's rules must then narrow again, but for the one that is `spared`."""
    least, most = ends_of(domains, column, lanes)
    is_changed = lanes & ((low != least) | (high != most))
    if any_of(is_changed):
        set_ends(domains, column, low, high, is_changed)
        is_slight = (high - low > (most - least) * (1 - _PROGRESS)) & is_finite(high - low)
        first, stop = span(domains.network.reader_starts, column)
        for reader in range(first, stop):
            rule = tl.load(domains.network.readers + reader)
            is_idle = status_of(domains, rule, is_changed & ~is_slight) == IDLE
            set_status(domains, rule, WAITING, is_idle & (rule != spared))
