"""The tile kernels behind steps.py. The general path defines what they compute.

A program takes every programs-th tile. In a tile, each row has `row_lanes` neighbouring lanes, one for each
sample. Sums over features and samples run in the same order in every lane, so a row's result cannot depend
on its place or its neighbours.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .likelihood import INF, STRIP, score
from .mlp import add_weight_gradient, backward, forward
from .plan import LANES, Call, Shape, read, read_call, read_shape
from .pointwise import Rule, _descend, _normals

RULE = tl.constexpr(len(Rule._fields))
UPDATE_BLOCK, _PARTS = tl.constexpr(128), tl.constexpr(32)  # weights, and programs' sums, at once
_LEAST = tl.constexpr(-(2.0**126))  # finite, so that a lane with no sample yet never takes inf - inf
# Sizes are not known to the compiler, so these tensors' alignment would gain nothing but more binaries.
_INPUTS = ["x", "table", "steps", "rows", "weights", "floor", "limits"]


class Tile(NamedTuple):
    """Each is [LANES]."""

    place: tl.tensor  # among the call's rows
    active: tl.tensor
    row: tl.tensor  # of the table
    sample: tl.tensor
    lead: tl.tensor  # the lane of the row's first sample


@triton.jit(do_not_specialize=[*_INPUTS, "row_weights"])
def step_tiles(
    x: tl.tensor,  # [table rows, columns + categoricals]
    table: tl.tensor,  # [table rows, 3, 2, latents]
    steps: tl.tensor,  # [table rows]
    floor: tl.tensor,  # [columns]
    limits: tl.tensor,  # [2, columns]
    weights: tl.tensor,
    rows: tl.tensor,  # [call.rows]
    plan: tl.tensor,
    workspaces: tl.tensor,  # [programs, features, LANES]
    bound: tl.tensor,  # [call.rows]
    rates: tl.tensor,  # the latents' rule, the decoder's rule, then the schedule
    row_weights: tl.tensor,  # [table rows], read if shape.weighted
    sums: tl.tensor,  # [programs, weights] of the gradient, written if shape.trains
) -> None:
    """Steps one batch's posteriors `shape.visits` times."""
    call, shape, program = read_call(plan), read_shape(plan), tl.program_id(0)
    work, lane = workspaces + program * shape.features * LANES, tl.arange(0, LANES)
    singles = work + shape.singles * LANES
    first, end, tiles = _batch(call, shape, call.next_batch)
    # Whatever the compiler lifts out of these two loops, it has to spill, which costs 8% of a step.
    for index in tl.range(program, tiles, tl.num_programs(0), disable_licm=True):
        tile = _read_tile(rows, first, end, index, shape)
        step, total = tl.load(steps + tile.row, tile.active, 0), tl.zeros((LANES,), tl.float32)
        cells = x + tile.row * (shape.columns + shape.categoricals)
        for visit in tl.range(shape.visits, disable_licm=True):
            log_ratio = _draw(work, table, tile, step + visit, tile.sample, call, shape, False)
            forward(work, weights, plan, shape)
            log_weight = score(work, cells, tile.active, weights, floor, limits, plan, shape, True)
            rule = _read_rule(rates)
            log_weight += tl.where(rule.prior != 0, log_ratio, 0.0)
            weight, log_mean = _normalise(singles, log_weight, tile, shape)
            total += log_mean
            say = tl.load(row_weights + tile.row, tile.active & (shape.weighted != 0), 1.0)
            tl.store(singles + LANES + lane, weight)
            tl.store(singles + 2 * LANES + lane, tl.where(tile.active, -weight * say, 0.0))

            # The gradients go back unweighted, since the posterior and the decoder weigh them differently.
            backward(work, weights, plan, shape)
            factor = tl.load(rates + 2 * RULE + call.next_batch + visit)
            _move(work, table, tile, step + visit + 1, rule, factor, shape)
            if shape.trains != 0:
                own = sums + program * shape.weights
                add_weight_gradient(work, singles + 2 * LANES, own, index != program, plan, shape)
            tl.debug_barrier()  # the next draw reads the posteriors, and overwrites the workspace
        leads = tile.active & (tile.sample == 0)
        tl.store(steps + tile.row, step + shape.visits, leads)
        tl.store(bound + tile.place, total / shape.visits, leads)
    if program == 0:
        tl.store(plan + 1, call.next_batch)


@triton.jit(do_not_specialize=["weights", "moments", "programs"])
def update_decoder(
    weights: tl.tensor,
    moments: tl.tensor,  # [2, weights], used if the decoder's rule is Adam
    gradient: tl.tensor,  # [weights]
    sums: tl.tensor,  # [programs, weights]
    plan: tl.tensor,
    rates: tl.tensor,
    programs: tl.int32,
) -> None:
    """Adds up the programs' sums in a fixed order, takes Adam's step, and moves on to the next batch."""
    call, shape, rule = read_call(plan), read_shape(plan), _read_rule(rates + RULE)
    first, end, tiles = _batch(call, shape, call.this_batch)
    index = tl.program_id(0) * UPDATE_BLOCK + tl.arange(0, UPDATE_BLOCK)
    exists, parts = index < shape.weights, tl.minimum(tiles, programs)  # a short batch leaves programs idle
    total = tl.zeros((_PARTS, UPDATE_BLOCK), tl.float32)
    for start in range(0, parts, _PARTS):
        part = start + tl.arange(0, _PARTS)[:, None]
        total += tl.load(sums + part * shape.weights + index[None, :], (part < parts) & exists[None, :], 0.0)
    mean = tl.sum(total, 0) / (end - first).to(tl.float32)
    tl.store(gradient + index, mean, exists)
    if rule.adam != 0:
        value, m_at, v_at = tl.load(weights + index, exists), moments + index, moments + shape.weights + index
        count = (call.decoder_steps + call.this_batch + 1).to(tl.float32)
        factor = tl.load(rates + 2 * RULE + call.this_batch)
        value, m, v = _descend(value, tl.load(m_at, exists), tl.load(v_at, exists), mean, count, rule, factor)
        tl.debug_barrier()  # in case several threads hold one weight
        tl.store(weights + index, value, exists)
        tl.store(m_at, m, exists)
        tl.store(v_at, v, exists)
    if tl.program_id(0) == 0:
        tl.store(plan, call.this_batch + 1)


@triton.jit(do_not_specialize=[*_INPUTS, "width"])
def weigh_tiles(
    x: tl.tensor,
    table: tl.tensor,
    steps: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    plan: tl.tensor,
    workspaces: tl.tensor,
    log_evidence: tl.tensor,  # [call.rows]
    concentration: tl.tensor,  # [call.rows]
    means: tl.tensor,  # [call.rows, width] of the workspace's features that end with eps²
    width: tl.int32,
) -> None:
    """Each lane runs a softmax over every row_lanes-th sample. A row's lanes are merged at the end."""
    call, shape, program = read_call(plan), read_shape(plan), tl.program_id(0)
    work, lane = workspaces + program * shape.features * LANES, tl.arange(0, LANES)
    singles = work + shape.singles * LANES
    values, running = singles - width * LANES, singles + 3 * LANES
    first, end, tiles = _batch(call, shape, call.next_batch)
    for index in range(program, tiles, tl.num_programs(0)):
        tile = _read_tile(rows, first, end, index, shape)
        step = tl.load(steps + tile.row, tile.active, 0)
        cells = x + tile.row * (shape.columns + shape.categoricals)
        top = tl.full((LANES,), _LEAST, tl.float32)
        mass, square = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        for drawn in range(0, shape.samples, shape.row_lanes):
            log_weight = _draw(work, table, tile, step, drawn + tile.sample, call, shape, True)
            forward(work, weights, plan, shape)
            log_weight += score(work, cells, tile.active, weights, floor, limits, plan, shape, False)
            tl.debug_barrier()
            log_weight = tl.where(drawn + tile.sample < shape.samples, log_weight, -INF)
            higher = tl.maximum(top, log_weight)
            keep, weight = tl.exp(top - higher), tl.exp(log_weight - higher)
            top, mass, square = higher, mass * keep + weight, square * keep * keep + weight * weight
            for start in range(0, width, STRIP):
                feature = start + tl.arange(0, STRIP)[None, :]
                at, exists = feature * LANES + lane[:, None], feature < width
                before = tl.load(running + at, exists & (drawn > 0), 0.0)
                added = weight[:, None] * tl.load(values + at, exists, 0.0)
                tl.store(running + at, before * keep[:, None] + added, exists)
            tl.debug_barrier()

        share, log_mean = _normalise(singles, top, tile, shape)
        mass = _over_row(singles, mass * share, tile, shape, False)
        share /= mass
        tl.store(singles + LANES + lane, share)
        square = _over_row(singles, square * share * share, tile, shape, False)
        leads = tile.active & (tile.sample == 0)
        tl.store(log_evidence + tile.place, log_mean + tl.log(mass), leads)
        tl.store(concentration + tile.place, square, leads)
        for start in range(0, width, STRIP):
            feature = start + tl.arange(0, STRIP)[None, :]
            inside, total = leads[:, None] & (feature < width), tl.zeros((LANES, STRIP), tl.float32)
            for sample in range(shape.row_lanes):
                at = lane[:, None] + sample
                part = tl.load(running + feature * LANES + at, inside, 0.0)
                total += part * tl.load(singles + LANES + at, leads[:, None], 0.0)
            tl.store(means + tile.place[:, None] * width + feature, total, inside)
        tl.debug_barrier()


@triton.jit
def _read_rule(first: tl.tensor) -> Rule:
    return Rule(*read(first, 3, tl.int32), *read(first + 3, RULE - 3, tl.float32))  # three switches lead


@triton.jit
def _tile_rows(shape: Shape) -> tl.tensor:
    return tl.full((), LANES, tl.int64) // shape.row_lanes


@triton.jit
def _batch(call: Call, shape: Shape, batch: tl.tensor) -> tuple[tl.tensor, ...]:
    """A batch's first place, its end, and how many tiles cover it."""
    first, tile_rows = batch * call.batch_size, _tile_rows(shape)
    end = tl.minimum(first + call.batch_size, call.rows)
    return first, end, ((end - first + tile_rows - 1) // tile_rows).to(tl.int32)


@triton.jit
def _read_tile(rows: tl.tensor, first: tl.tensor, end: tl.tensor, index: tl.tensor, shape: Shape) -> Tile:
    lane, tile_rows = tl.arange(0, LANES), _tile_rows(shape)
    slot, sample = lane // shape.row_lanes, lane % shape.row_lanes
    place = first + tile_rows * index + slot
    active = (slot < tile_rows) & (place < end)
    return Tile(place, active, tl.load(rows + place, active, 0), sample, tl.where(active, lane - sample, 0))


@triton.jit
def _draw(
    work: tl.tensor,
    table: tl.tensor,
    tile: Tile,
    step: tl.tensor,  # [LANES], as is `sample`
    sample: tl.tensor,
    call: Call,
    shape: Shape,
    SQUARES: tl.constexpr,
) -> tl.tensor:
    """Stores z and eps, then eps² or else a gradient of 0 for z. Returns log p(z) - log q(z)."""
    stream, total = call.first_row + tile.row * call.row_stride, tl.zeros((LANES, STRIP), tl.float32)
    for start in range(0, shape.latents, STRIP):
        latent = start + tl.arange(0, STRIP)[None, :]
        exists, at = latent < shape.latents, work + latent * LANES + tl.arange(0, LANES)[:, None]
        state, inside = (
            table + tile.row[:, None] * (6 * shape.latents) + latent,
            tile.active[:, None] & exists,
        )
        mean, log_std = tl.load(state, inside, 0.0), tl.load(state + shape.latents, inside, 0.0)
        eps = _normals(call.key, stream, step, sample[:, None], start, LANES, STRIP)
        z = mean + tl.exp(log_std) * eps
        total += tl.where(exists, 0.5 * (eps * eps - z * z) + log_std, 0.0)
        tl.store(at + shape.z * LANES, z, exists)
        tl.store(at + shape.eps * LANES, eps, exists)
        if SQUARES:
            tl.store(at + (shape.eps + shape.latents) * LANES, eps * eps, exists)
        else:
            tl.store(at + (shape.slopes + shape.z) * LANES, 0.0, exists)
    tl.debug_barrier()
    return tl.sum(total, 1)


@triton.jit
def _over_row(single: tl.tensor, value: tl.tensor, tile: Tile, shape: Shape, MOST: tl.constexpr) -> tl.tensor:
    """For each lane, the sum or the most of `value` over its row's lanes, by way of the feature `single`."""
    tl.store(single + tl.arange(0, LANES), value)
    tl.debug_barrier()
    result = tl.load(single + tile.lead)
    for sample in range(1, shape.row_lanes):
        other = tl.load(single + tile.lead + sample)
        result = tl.maximum(result, other) if MOST else result + other
    tl.debug_barrier()
    return result


@triton.jit
def _normalise(single: tl.tensor, log_weight: tl.tensor, tile: Tile, shape: Shape) -> tuple[tl.tensor, ...]:
    """A softmax over each row's lanes, and log(sum of exp(log_weight) / samples)."""
    top = _over_row(single, log_weight, tile, shape, True)
    weight = tl.exp(log_weight - top)  # NaN gets here even though the maximum skips it
    mass = _over_row(single, weight, tile, shape, False)
    return weight / mass, top + tl.log(mass / shape.samples)


@triton.jit
def _move(
    work: tl.tensor,
    table: tl.tensor,
    tile: Tile,
    count: tl.tensor,  # [LANES] the rows' steps, with this one
    rule: Rule,
    factor: tl.tensor,
    shape: Shape,
) -> None:
    """As `latent_adam`. A row's first lane gathers its samples' gradients."""
    lanes, leads = work + tl.arange(0, LANES)[:, None], (tile.active & (tile.sample == 0))[:, None]
    size, count = shape.latents, count.to(tl.float32)[:, None]
    for start in range(0, size, STRIP):
        latent = start + tl.arange(0, STRIP)[None, :]
        state, inside = table + tile.row[:, None] * (6 * size) + latent, leads & (latent < size)
        mean, log_std = tl.load(state, inside, 0.0), tl.load(state + size, inside, 0.0)
        std, inverse_std = tl.exp(log_std), tl.exp(-log_std)
        d_mean, d_log_std = tl.zeros((LANES, STRIP), tl.float32), tl.zeros((LANES, STRIP), tl.float32)
        for sample in range(shape.samples):
            at = lanes + sample + latent * LANES
            eps = tl.load(at + shape.eps * LANES, inside, 0.0)
            weight = tl.load(lanes + sample + (shape.singles + 1) * LANES, leads, 0.0)
            gradient = tl.where(rule.prior != 0, mean + std * eps - eps * inverse_std, 0.0)
            gradient -= tl.load(at + (shape.slopes + shape.z) * LANES, inside, 0.0)
            gradient *= weight * weight
            d_mean += gradient
            d_log_std += gradient * std * eps
        tl.debug_barrier()  # both gradients depend on both parameters
        _update(state, 2 * size, inside, mean, d_mean, count, rule, factor)
        _update(
            state + size, 2 * size, inside & (rule.learn_std != 0), log_std, d_log_std, count, rule, factor
        )


@triton.jit
def _update(
    at: tl.tensor,
    stride: tl.tensor,  # from a value to its first moment, and on to its second
    moves: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    rule: Rule,
    factor: tl.tensor,
) -> None:
    moments = moves & (rule.adam != 0)
    m, v = tl.load(at + stride, moments, 0.0), tl.load(at + 2 * stride, moments, 0.0)
    value, m, v = _descend(value, m, v, gradient, count, rule, factor)
    tl.store(at, value, moves)
    tl.store(at + stride, m, moments)
    tl.store(at + 2 * stride, v, moments)
