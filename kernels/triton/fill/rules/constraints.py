"""Whether rows break a sum or an implication, and what either asks of its cells' intervals."""

import triton
import triton.language as tl

from ..prediction import CELLS
from ..tables import INF
from .network import Network, count_below, span
from .state import Domains, ends_of, put_pair

_STRICT = tl.constexpr(1e-12)  # as in vadfast/rules/operations.py


@triton.jit
def is_broken(network: Network, rule: tl.tensor, cells: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """`cells` [CELLS] point to the rows. A gap that leaves a rule in doubt does not break it."""
    first, stop = span(network.term_starts, rule)
    if _is_sum(network, rule):
        total = tl.zeros((CELLS,), tl.float64)
        for term in range(first, stop):
            total += tl.load(network.signs + term) * cell_of(network, term, cells, lanes)
        broken = (total < tl.load(network.limits + 2 * rule)) | (
            total > tl.load(network.limits + 2 * rule + 1)
        )
    else:
        clause = _clause_of(network, rule, cell_of(network, first, cells, lanes))
        target = cell_of(network, first + 1, cells, lanes)
        broken = _contradicts(network, rule, clause, target, target)
    return broken


@triton.jit
def cell_of(network: Network, term: tl.tensor, cells: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.load(cells + tl.load(network.places + tl.load(network.terms + term)), lanes, float("nan"))


@triton.jit
def ask(domains: Domains, rule: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Sets `domains.asked` for its columns, where NaN asks nothing. Returns where the rule cannot hold."""
    if _is_sum(domains.network, rule):
        fails = _ask_for_sum(domains, rule, lanes)
    else:
        fails = _ask_for_implication(domains, rule, lanes)
    return fails & lanes


@triton.jit
def _is_sum(network: Network, rule: tl.tensor) -> tl.tensor:
    first, stop = span(network.clause_starts, rule)
    return first == stop


@triton.jit
def _ask_for_sum(domains: Domains, rule: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    network = domains.network
    first, stop = span(network.term_starts, rule)
    least, most = tl.load(network.limits + 2 * rule), tl.load(network.limits + 2 * rule + 1)
    earlier_low, earlier_high = tl.zeros((CELLS,), tl.float64), tl.zeros((CELLS,), tl.float64)
    for term in range(first, stop):
        # The other terms are summed anew, since an infinite one could not be taken off the total.
        later_low, later_high = tl.zeros((CELLS,), tl.float64), tl.zeros((CELLS,), tl.float64)
        for back in range(1, stop - term):
            low, high = _term_ends(domains, stop - back, lanes)
            later_low, later_high = later_low + low, later_high + high
        low, high = least - (earlier_high + later_high), most - (earlier_low + later_low)
        low, high = _signed(network, term, low, high)
        put_pair(domains.asked, tl.load(network.terms + term), low, high, lanes)

        low, high = _term_ends(domains, term, lanes)
        earlier_low, earlier_high = earlier_low + low, earlier_high + high
    return (earlier_high < least) | (earlier_low > most)


@triton.jit
def _term_ends(domains: Domains, term: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low, high = ends_of(domains, tl.load(domains.network.terms + term), lanes)
    return _signed(domains.network, term, low, high)


@triton.jit
def _signed(
    network: Network, term: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_added = tl.load(network.signs + term) > 0
    return tl.where(is_added, low, -high), tl.where(is_added, high, -low)


@triton.jit
def _ask_for_implication(domains: Domains, rule: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    network = domains.network
    terms = network.terms + tl.load(network.term_starts + rule)
    source, target = tl.load(terms), tl.load(terms + 1)
    low, high = ends_of(domains, source, lanes)
    first, last = _clause_of(network, rule, low), _clause_of(network, rule, high)

    # The source leaves a clause at either of its ends, if the target contradicts that.
    least, most = ends_of(domains, target, lanes)
    leaves_first = _contradicts(network, rule, first, least, most)
    leaves_last = _contradicts(network, rule, last, least, most)
    low = _above(tl.load(network.source_highs + first, leaves_first, float("nan")))
    high = -_above(-tl.load(network.source_lows + last, leaves_last, float("nan")))
    put_pair(domains.asked, source, low, high, lanes)

    low, high = _target_of(
        network, tl.where(first == last, first, -1)
    )  # of the clause that it is sure to meet
    if tl.load(network.excludes + rule) != 0:
        low, high = tl.where(low <= least, _above(high), -INF), tl.where(high >= most, -_above(-low), INF)
    put_pair(domains.asked, target, low, high, lanes)
    return leaves_first & (first == last)


@triton.jit
def _clause_of(network: Network, rule: tl.tensor, source: tl.tensor) -> tl.tensor:
    """[CELLS] among those of all the rules, or -1."""
    first, stop = span(network.clause_starts, rule)
    clause = first + count_below(network.source_lows + first, stop - first, source, True) - 1
    return tl.where(
        source <= tl.load(network.source_highs + clause, clause >= first, float("nan")), clause, -1
    )


@triton.jit
def _target_of(network: Network, clause: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low = tl.load(network.target_lows + clause, clause >= 0, float("nan"))
    return low, tl.load(network.target_highs + clause, clause >= 0, float("nan"))


@triton.jit
def _contradicts(
    network: Network, rule: tl.tensor, clause: tl.tensor, least: tl.tensor, most: tl.tensor
) -> tl.tensor:
    low, high = _target_of(network, clause)
    is_within, is_apart = (low <= least) & (most <= high), (most < low) | (least > high)
    return tl.where(tl.load(network.excludes + rule) != 0, is_within, is_apart)


@triton.jit
def _above(x: tl.tensor) -> tl.tensor:
    return x + (tl.abs(x) * _STRICT + 1e-300)
