"""The kernel that draws a block's gaps one column after another, as regressions/sweep.py defines.

All the tensors have their features in the sweep's order. A program takes CELLS rows of one draw through all
the columns, with copies of their means and variances in its workspace.
"""

import triton
import triton.language as tl

from ..cells import INPUTS
from .conditioning import read_reading
from .drawing import STRIP, Draw, Limits, Sweeping, draw_class, draw_number, encoded, predict, read_drawing
from .prediction import (
    CELLS,
    Predictors,
    Tile,
)
from .redrawing import Column, offer
from .residuals import Donors, draw_residual
from .rules.network import Network
from .rules.search import choose
from .rules.state import domains_of
from .rules.truncation import uniform
from .tables import clamp, read_table

_LIMITS = tl.constexpr(len(Limits._fields))


@triton.jit(
    do_not_specialize=[
        *("cells", "chances", "is_left", "draws", "stride", "rows", "columns", "features", "swept", "keys"),
        *("lines", "donor_depth", "states", "state_stride", "first_row", "ruled_rows"),
    ]
)
def sweep_rows(
    cells: tl.tensor,  # float64 [draws, stride, columns], whose gaps hold any draws of the latent model
    chances: tl.tensor,  # [draws, stride, columns + 1] uniforms
    is_left: tl.tensor,  # [rows] to leave out
    x: tl.tensor,  # [rows, features] from `condition_rows`, as are the next three
    variance: tl.tensor,
    factor: tl.tensor,  # [rows, features, features]
    gaps: tl.tensor,
    gap_counts: tl.tensor,
    parameters: tl.tensor,  # [draws, features, features + 2] errors of slopes and intercept, and std factors
    seeds: tl.tensor,  # [draws]
    block: Predictors,
    sweeping: Sweeping,
    donors: Donors,
    workspaces: tl.tensor,  # float64 [programs, lines, CELLS]: means, variances, and the predicted lines
    scratch: tl.tensor,  # float32 [programs, 2 * INPUTS, CELLS]
    draws: tl.int32,
    stride: tl.int64,
    rows: tl.int64,
    columns: tl.int32,
    features: tl.int32,
    swept: tl.int32,  # the later features are those of blocks that are still to come
    keys: tl.int32,
    lines: tl.int32,
    donor_depth: tl.int32,
    network: Network,  # these seven are read only if it RESTRICTS
    states: tl.tensor,  # [draws, lines, stride] of the rules, which each drawn cell narrows
    rule_keys: tl.tensor,  # [draws]
    rule_workspaces: tl.tensor,
    state_stride: tl.int64,  # between the draws
    first_row: tl.int64,
    ruled_rows: tl.int64,  # the copies of unfamiliar rows follow them, and are drawn freely
    RESTRICTS: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST_KEY_INPUT: tl.constexpr,
    DONOR_TREES: tl.constexpr,
    DONOR_STEPS: tl.constexpr,
) -> None:
    job, lane = tl.program_id(0).to(tl.int64), tl.arange(0, CELLS)
    workspace, seen = workspaces + job * lines * CELLS, scratch + job * (2 * INPUTS * CELLS) + lane
    own_x, own_variance = workspace + lane * features, workspace + (CELLS + lane) * features
    limits = Limits(*read_table(sweeping.limits, 0, 1, _LIMITS))
    while job < tl.cdiv(rows, CELLS) * draws:
        number, row = job % draws, job // draws * CELLS + lane
        active = tl.load(is_left + row, row < rows, 1) == 0
        own_cells = cells + (number * stride + row) * columns
        own_chances = chances + (number * stride + row) * (columns + 1)
        own_parameters = parameters + number * features * (features + 2)
        predicted = workspace + 2 * features * CELLS
        draw = Draw(own_parameters, tl.load(seeds + number), x + row * features, predicted + lane, limits)
        tl.debug_barrier()  # other threads may still be at the last tile
        _copy(x + row * features, own_x, active, features)
        _copy(variance + row * features, own_variance, active, features)

        mixing = tl.load(own_chances + columns, active, 1.0).to(tl.float64)
        count, passed = tl.load(gap_counts + row, active, 0), tl.zeros((CELLS,), tl.int32)
        first = tl.zeros((), tl.int32)
        while first < swept:
            stop = read_drawing(sweeping, first, features).stop.to(tl.int32)
            is_gap = tl.load(gaps + row * features + passed, passed < count, -1) == first
            if tl.max(is_gap.to(tl.int32)) > 0:
                tl.debug_barrier()
                tile = Tile(own_cells, own_x, own_variance, is_gap, seen, features, keys)
                reading = read_reading(sweeping.readings, first, features)
                column = reading.column.to(tl.int32)
                drawn = tl.load(own_cells + column, is_gap, 0.0)
                if reading.is_filled != 0:
                    chance = tl.load(own_chances + column, is_gap, 0.5).to(tl.float64)
                    is_class = read_drawing(sweeping, first, features).is_class != 0
                    for feature in range(first, tl.where(is_class, stop, first + 1)):
                        predict(tile, block, sweeping, draw, feature, first, DEPTH, MOST_KEY_INPUT)
                    tl.debug_barrier()
                    if is_class:
                        drawn, is_latent = draw_class(
                            tile, block, sweeping, draw, first, drawn, chance, mixing
                        )
                        linear_std = tl.zeros_like(drawn)
                    else:
                        tree = read_drawing(sweeping, first, features).first_tree.to(tl.int32)
                        residual = draw_residual(
                            seen, donors, tree, donor_depth, chance, DONOR_TREES, DONOR_STEPS
                        )
                        drawn, is_latent, linear_std = draw_number(
                            tile, block, sweeping, draw, first, drawn, residual, mixing
                        )
                    if RESTRICTS:
                        ruled = tl.load(network.columns + column)
                        if ruled >= 0:
                            own_states = states + number * state_stride + row
                            domains = domains_of(network, own_states, stride, rule_workspaces)
                            key = tl.load(rule_keys + number)
                            chance = uniform(key, first_row + row, 3 * column + 1)
                            offset = uniform(key, first_row + row, 3 * column + 2)
                            own = Column(
                                tile,
                                block,
                                sweeping,
                                draw,
                                donors,
                                first,
                                linear_std,
                                offset,
                                donor_depth,
                                DONOR_TREES,
                                DONOR_STEPS,
                            )
                            # A NaN makes `write_guesses` leave the row out.
                            is_ruled = is_gap & (row < ruled_rows)
                            chosen, is_kept = choose(domains, ruled, drawn, chance, is_ruled, own, offer)
                            drawn = tl.where(is_ruled, chosen, drawn)
                            is_latent &= is_kept | ~is_ruled
                    # The latent model's later cells know nothing of one that it did not draw.
                    mixing = tl.where(is_gap & ~is_latent, 1.0, mixing)
                    tl.store(own_cells + column, drawn, is_gap)
                for feature in range(first, stop):
                    value = encoded(drawn, read_reading(sweeping.readings, feature, features))
                    gains = factor + (row * features + passed) * features
                    _observe(tile, gains, feature, value - tl.load(block.normal_mean + feature), limits)
                    passed += is_gap.to(tl.int32)
            first = stop
        job += tl.num_programs(0)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, active: tl.tensor, features: tl.tensor) -> None:
    for first in range(0, features, STRIP):
        feature = first + tl.arange(0, STRIP)[None, :]
        exists = active[:, None] & (feature < features)
        tl.store(target[:, None] + feature, tl.load(source[:, None] + feature, exists), exists)


@triton.jit
def _observe(tile: Tile, gains: tl.tensor, feature: tl.tensor, value: tl.tensor, limits: Limits) -> None:
    """Conditions the later gaps on this one's `value`. `gains` points to its column of each row's factor."""
    tl.debug_barrier()
    surprise = (value - tl.load(tile.x + feature, tile.active, 0.0)) / tl.load(
        gains + feature, tile.active, 1.0
    )
    surprise = clamp(surprise, -limits.most_surprise, limits.most_surprise)
    tl.debug_barrier()
    for first in range(feature, tile.features, STRIP):
        other = first + tl.arange(0, STRIP)[None, :]
        exists = tile.active[:, None] & (other < tile.features)
        gain = tl.load(gains[:, None] + other, exists, 0.0)
        x, variance = tile.x[:, None] + other, tile.variance[:, None] + other
        moved = tl.load(x, exists, 0.0) + gain * surprise[:, None]
        narrowed = tl.load(variance, exists, 0.0) - gain * gain
        tl.store(x, tl.where(other == feature, value[:, None], moved), exists)
        tl.store(variance, tl.where(other == feature, 0.0, narrowed), exists)
