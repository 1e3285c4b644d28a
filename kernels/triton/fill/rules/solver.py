"""The kernels that narrow each row's gaps by its observed cells, and bring its fills under the rules."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...lists import append
from ..prediction import CELLS
from ..tables import INF, clamp
from .constraints import cell_of, is_broken
from .domains import assign, propagate
from .network import Network, any_of, axis_of, inside, only_value, span
from .search import choose
from .state import (
    IDLE,
    MOST_CANDIDATES,
    OFF,
    WAITING,
    Domains,
    domains_of,
    ends_of,
    put,
    put_pair,
    restore,
    save,
    set_ends,
    set_status,
    status_of,
)

_LEAST_CHANCE = tl.constexpr(1e-9)  # as in `_other_classes`


class _Rows(NamedTuple):
    """Arguments of `solve_rows`. The first four are [CELLS] pointers to a tile's rows."""

    filled: tl.tensor
    expectation: tl.tensor
    known: tl.tensor
    given: tl.tensor
    first_classes: tl.tensor
    places: tl.tensor
    numeric: tl.tensor
    is_draw: tl.tensor


@triton.jit(do_not_specialize=["rows", "places"])
def settle_rows(
    known: tl.tensor,  # float64 [rows, places], in which it fills the gaps that have one value left
    network: Network,
    states: tl.tensor,  # [lines, rows], which it sets
    workspaces: tl.tensor,
    rows: tl.int64,
    places: tl.int32,
) -> None:
    """As `Problem.domains` and `Problem.known`."""
    tile = tl.program_id(0).to(tl.int64)
    while tile * CELLS < rows:
        row = tile * CELLS + tl.arange(0, CELLS)
        domains = domains_of(network, states + row, rows, workspaces)
        cells, lanes = known + row * places, row < rows
        for rule in range(domains.rules):
            is_off = is_broken(network, rule, cells, lanes) | _is_observed(network, rule, cells, lanes)
            set_status(domains, rule, tl.where(is_off, OFF, IDLE), lanes)

        # A row starts again without a rule that gave way, which may have narrowed it already.
        is_open = lanes
        while any_of(is_open):
            _start(domains, cells, is_open)
            is_open = propagate(domains, is_open, True)
        for twin in range(tl.load(network.sizes + 2)):
            is_off = status_of(domains, tl.load(network.twins + 2 * twin), lanes) == OFF
            set_status(domains, tl.load(network.twins + 2 * twin + 1), OFF, lanes & is_off)
        _determine(domains, cells, lanes)
        tile += tl.num_programs(0)


@triton.jit
def _is_observed(network: Network, rule: tl.tensor, cells: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Whether all its cells are."""
    first, stop = span(network.term_starts, rule)
    for term in range(first, stop):
        cell = cell_of(network, term, cells, lanes)
        lanes &= cell == cell
    return lanes


@triton.jit
def _start(domains: Domains, cells: tl.tensor, lanes: tl.tensor) -> None:
    for column in range(domains.columns):
        axis = axis_of(domains.network, column)
        cell = tl.load(cells + tl.load(domains.network.places + column), lanes, float("nan"))
        low, high = tl.where(cell == cell, cell, axis.low), tl.where(cell == cell, cell, axis.high)
        set_ends(domains, column, low, high, lanes)
    for rule in range(domains.rules):
        set_status(domains, rule, WAITING, status_of(domains, rule, lanes) != OFF)


@triton.jit
def _determine(domains: Domains, cells: tl.tensor, lanes: tl.tensor) -> None:
    for column in range(domains.columns):
        own = cells + tl.load(domains.network.places + column)
        cell = tl.load(own, lanes, 0.0)
        low, high = ends_of(domains, column, lanes)
        put(own, only_value(domains.network, axis_of(domains.network, column), low, high), cell != cell)


@triton.jit(do_not_specialize=["rows", "places", "determines"])
def give_cells(
    known: tl.tensor,
    network: Network,
    states: tl.tensor,
    workspaces: tl.tensor,
    rows: tl.int64,
    places: tl.int32,
    determines: tl.int32,  # whether it then fills the gaps that have one value left
) -> None:
    """As `Problem.give`, with the arguments of `settle_rows`."""
    tile = tl.program_id(0).to(tl.int64)
    while tile * CELLS < rows:
        row = tile * CELLS + tl.arange(0, CELLS)
        domains = domains_of(network, states + row, rows, workspaces)
        cells, lanes = known + row * places, row < rows
        save(domains, lanes)
        fits = lanes
        for column in range(domains.columns):
            cell = tl.load(cells + tl.load(network.places + column), lanes, float("nan"))
            low, high = ends_of(domains, column, lanes)
            is_new = (low < high) & (cell == cell)
            fits &= assign(domains, column, cell, is_new) | ~is_new
        restore(domains, lanes & (~fits | propagate(domains, fits, False)))
        if determines != 0:
            _determine(domains, cells, lanes)
        tile += tl.num_programs(0)


@triton.jit(
    do_not_specialize=[
        *("filled", "expectation", "left", "count"),
        *("rows", "places", "numeric", "width", "is_draw"),
    ]
)
def solve_rows(
    filled: tl.tensor,  # float64 [rows, places], in which it moves the cells that break a rule
    network: Network,
    states: tl.tensor,  # which it uses up
    workspaces: tl.tensor,
    is_left: tl.tensor,  # [rows] to leave out
    expectation: tl.tensor,  # [rows, width] before the group-bys' votes; a draw does not read it
    known: tl.tensor,  # the rows that the rules left
    given: tl.tensor,  # and the same as the model saw them, after the exact group-bys
    first_classes: tl.tensor,  # [categoricals + 1] in an expectation
    left: tl.tensor,  # gets the rows that still break a rule
    count: tl.tensor,
    rows: tl.int64,
    places: tl.int32,
    numeric: tl.int32,
    width: tl.int32,
    is_draw: tl.int32,
) -> None:
    """As the first turn of `Problem.solved`, in which only the cells of broken rules move."""
    tile = tl.program_id(0).to(tl.int64)
    while tile * CELLS < rows:
        row = tile * CELLS + tl.arange(0, CELLS)
        domains, cells = domains_of(network, states + row, rows, workspaces), filled + row * places
        own = expectation + row * width, known + row * places, given + row * places
        context = _Rows(cells, own[0], own[1], own[2], first_classes, places, numeric, is_draw)
        lanes = _find_unmet(domains, cells, tl.load(is_left + row, row < rows, 1) == 0)
        if any_of(lanes):
            _keep_bystanders(domains, cells, lanes)
            is_moving = lanes
            for column in range(domains.columns):
                cell = cells + tl.load(network.places + column)
                value = tl.load(cell, is_moving, 0.0)
                value, _ = choose(domains, column, value, None, is_moving, context, _offer)
                put(cell, value, is_moving)
                is_moving &= value == value
            append(left, count, row, (lanes & ~is_moving) | _find_unmet(domains, cells, is_moving))
        tile += tl.num_programs(0)


@triton.jit
def _find_unmet(domains: Domains, cells: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Sets `domains.unmet`, and returns the lanes that have any."""
    found = tl.zeros((CELLS,), tl.int1)
    for rule in range(domains.rules):
        is_unmet = is_broken(domains.network, rule, cells, status_of(domains, rule, lanes) != OFF)
        put(domains.unmet + rule * CELLS, is_unmet.to(tl.float64), lanes)
        found |= is_unmet
    return found


@triton.jit
def _keep_bystanders(domains: Domains, cells: tl.tensor, lanes: tl.tensor) -> None:
    """Fixes at once the cells that no broken rule reads, in the rows where that leaves a way out."""
    network, fits = domains.network, lanes
    save(domains, lanes)
    for column in range(domains.columns):
        stays = lanes
        first, stop = span(network.reader_starts, column)
        for reader in range(first, stop):
            stays &= tl.load(domains.unmet + tl.load(network.readers + reader) * CELLS, lanes, 0.0) == 0
        cell = tl.load(cells + tl.load(network.places + column), lanes, float("nan"))
        fits &= assign(domains, column, cell, stays) | ~stays
    restore(domains, lanes & (~fits | propagate(domains, fits, False)))


@triton.jit
def _offer(domains: Domains, column: tl.tensor, rows: _Rows, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `choose` needs it."""
    place = tl.load(domains.network.places + column)
    if place < rows.numeric:
        count = _offer_number(domains, column, tl.load(rows.filled + place, lanes, 0.0), rows.is_draw, lanes)
    else:
        first, stop = span(rows.first_classes, place - rows.numeric)
        fits = stop - first <= MOST_CANDIDATES
        lanes = _have_chances(rows, place, lanes & (rows.is_draw == 0) & fits)
        count = tl.where(fits, stop - first, 0).to(tl.int32)
        for label in range(count):
            chance = tl.load(rows.expectation + first + label, lanes, 0.0).to(tl.float64)
            put_pair(domains.candidates, label, label, clamp(chance, _LEAST_CHANCE, INF), lanes)
    return count, lanes


@triton.jit
def _offer_number(
    domains: Domains, column: tl.tensor, cell: tl.tensor, is_draw: tl.tensor, lanes: tl.tensor
) -> tl.tensor:
    """A fill goes to the nearest end of its interval. A draw is reflected there, so that none pile up."""
    axis = axis_of(domains.network, column)
    low, high = ends_of(domains, column, lanes)
    value = inside(axis, cell, low, high)
    if is_draw != 0:
        room = tl.minimum(high - low, axis.spread)
        value = inside(axis, value + tl.where(room > 0, (value - cell) % room, 0.0), low, high)
    put_pair(domains.candidates, 0, value, 1.0, lanes)
    return tl.full((), 1, tl.int32)


@triton.jit
def _have_chances(rows: _Rows, place: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """The lanes whose expectations are of the `known` rows, and hold for the cell."""
    for other in range(rows.places):
        known, given = tl.load(rows.known + other, lanes, 0.0), tl.load(rows.given + other, lanes, 0.0)
        lanes &= (given != given) | ((known == known) & (place != other))
    return lanes
