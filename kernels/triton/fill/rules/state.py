"""What the rules leave open in each row, and the workspace in which a program narrows that.

Both are float64 lines with an entry for each row. A row's state has a line for each column's low, then one
for each column's high, and then one for each rule's status.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..prediction import CELLS
from .network import Network

OFF, IDLE, WAITING = tl.constexpr(0.0), tl.constexpr(1.0), tl.constexpr(2.0)  # a rule's status
MOST_CANDIDATES = tl.constexpr(64)  # for one cell; a sweep draws no category that has more classes
_STRIP = tl.constexpr(8)  # lines at once


class Domains(NamedTuple):
    """The pointers are [CELLS]. Those after the first are into the workspace, whose lines are CELLS apart."""

    network: Network
    columns: tl.tensor  # how many, as are the rules
    rules: tl.tensor
    stride: tl.tensor  # between the state's lines
    state: tl.tensor
    saved: tl.tensor  # the state before a trial
    asked: tl.tensor  # [columns, 2] what a rule asks of its cells
    unmet: tl.tensor  # [rules] whether the row's fills break each
    candidates: tl.tensor  # [MOST_CANDIDATES, 2] values and weights


def state_lines(columns: int, rules: int) -> int:
    return 2 * columns + rules


def workspace_lines(state: int) -> int:
    return 2 * state + 2 * MOST_CANDIDATES.value


@triton.jit
def domains_of(network: Network, state: tl.tensor, stride: tl.tensor, workspaces: tl.tensor) -> Domains:
    columns, rules = tl.load(network.sizes), tl.load(network.sizes + 1)
    lines = 2 * columns + rules
    first = tl.program_id(0).to(tl.int64) * (lines + MOST_CANDIDATES) * 2
    saved = workspaces + first * CELLS + tl.arange(0, CELLS)
    asked = saved + lines * CELLS
    return Domains(
        network,
        columns,
        rules,
        stride,
        state,
        saved,
        asked,
        asked + 2 * columns * CELLS,
        asked + lines * CELLS,
    )


@triton.jit
def put(target: tl.tensor, values: tl.tensor, lanes: tl.tensor) -> None:
    """Triton does not promise that a lane stays with one thread."""
    tl.debug_barrier()
    tl.store(target, values, lanes)
    tl.debug_barrier()


@triton.jit
def pair_in(lines: tl.tensor, index: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    own = lines + 2 * index * CELLS
    return tl.load(own, lanes, 0.0), tl.load(own + CELLS, lanes, 0.0)


@triton.jit
def put_pair(
    lines: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor, lanes: tl.tensor
) -> None:
    own = lines + 2 * index * CELLS
    put(own, first, lanes)
    put(own + CELLS, second, lanes)


@triton.jit
def ends_of(domains: Domains, column: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    low = domains.state + domains.stride * column
    return tl.load(low, lanes, 0.0), tl.load(low + domains.stride * domains.columns, lanes, 0.0)


@triton.jit
def set_ends(domains: Domains, column: tl.tensor, low: tl.tensor, high: tl.tensor, lanes: tl.tensor) -> None:
    own = domains.state + domains.stride * column
    put(own, low, lanes)
    put(own + domains.stride * domains.columns, high, lanes)


@triton.jit
def status_of(domains: Domains, rule: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """It is OFF in the other lanes."""
    return tl.load(domains.state + domains.stride * (2 * domains.columns + rule), lanes, OFF)


@triton.jit
def set_status(domains: Domains, rule: tl.tensor, status: tl.tensor, lanes: tl.tensor) -> None:
    put(domains.state + domains.stride * (2 * domains.columns + rule), status, lanes)


@triton.jit
def save(domains: Domains, lanes: tl.tensor) -> None:
    _copy(domains, domains.state, domains.stride, domains.saved, CELLS, lanes)


@triton.jit
def restore(domains: Domains, lanes: tl.tensor) -> None:
    _copy(domains, domains.saved, CELLS, domains.state, domains.stride, lanes)


@triton.jit
def _copy(
    domains: Domains,
    source: tl.tensor,
    source_stride: tl.tensor,
    target: tl.tensor,
    target_stride: tl.tensor,
    lanes: tl.tensor,
) -> None:
    lines = 2 * domains.columns + domains.rules
    tl.debug_barrier()
    for first in range(0, lines, _STRIP):
        line = first + tl.arange(0, _STRIP)[None, :]
        exists = lanes[:, None] & (line < lines)
        values = tl.load(source[:, None] + line * source_stride, exists)
        tl.store(target[:, None] + line * target_stride, values, exists)
    tl.debug_barrier()
