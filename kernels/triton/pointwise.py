"""The Triton kernels behind ops.py. The reference defines what each computes.

A program works on a tile of ROWS rows by WIDTH elements. A row's length is a compile-time constant, so
any multiple of 4 gets 16-byte accesses. Other integers are not specialised, so a new batch size, key or
rule compiles nothing. The loops are `while` because Triton 3.6's interpreter fails on `range(n)`.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .maths import cos, exp, reciprocal, sin, sqrt

HALF_LOG_2PI = tl.constexpr(0.5 * math.log(2 * math.pi))
TURN = tl.constexpr(2 * math.pi)
_SIZES = ["batch", "samples"]
_STREAM = ["key", "first_row", "row_stride"]


class Rule(NamedTuple):
    """A `LatentRule` as the kernels take it."""

    prior: tl.tensor
    learn_std: tl.tensor
    adam: tl.tensor
    rate: tl.tensor
    blend1: tl.tensor  # 1 - beta, and log beta: both rounded from float64
    blend2: tl.tensor
    log_beta1: tl.tensor
    log_beta2: tl.tensor
    epsilon: tl.tensor
    clip: tl.tensor


@triton.jit(do_not_specialize=_SIZES)
def masked_gaussian(
    x: tl.tensor,  # [table rows, COLUMNS]
    mask: tl.tensor,  # as x, or None
    rows: tl.tensor,  # [batch], or None
    mean: tl.tensor,  # [samples, batch, COLUMNS]
    log_std: tl.tensor,  # as mean if PER_CELL, else [COLUMNS]
    weights: tl.tensor,  # [samples, batch], or None for no gradients
    log_lik: tl.tensor,  # [strips, samples, batch] partial sums, one for each WIDTH columns
    d_mean: tl.tensor,  # as mean
    d_log_std: tl.tensor,  # as mean if PER_CELL, else [parts, COLUMNS] partial sums
    batch: tl.int64,
    samples: tl.int32,
    PER_CELL: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The grid is parts x strips, flattened. A program keeps to one strip and takes every parts-th job."""
    STRIPS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    part, strip = (tl.program_id(0) // STRIPS).to(tl.int64), (tl.program_id(0) % STRIPS).to(tl.int64)
    column = strip * WIDTH + tl.arange(0, WIDTH)
    in_row = column < COLUMNS
    if not PER_CELL:
        cell_log_std = tl.load(log_std + column, in_row, 0.0)[None, :]
        inverse_std = tl.exp(-cell_log_std)
    column_sums = tl.zeros((ROWS, WIDTH), tl.float32)

    # Neighbouring jobs are the samples of one tile, which share its x through the cache.
    job, jobs = part, (batch.to(tl.int64) + ROWS - 1) // ROWS * samples
    while job < jobs:
        place, active, row = _tile(rows, job // samples, batch, ROWS)
        pair = job % samples * batch + place
        inside = active[:, None] & in_row[None, :]
        in_table, in_batch = (
            row[:, None] * COLUMNS + column[None, :],
            pair[:, None] * COLUMNS + column[None, :],
        )
        cell_mean = tl.load(mean + in_batch, inside, 0.0)
        cell_x = tl.load(x + in_table, inside, 0.0)
        if weights is not None:
            weight = tl.load(weights + pair, active, 0.0)[:, None]
        observed = inside & (cell_x == cell_x) if mask is None else tl.load(mask + in_table, inside, 0) != 0
        if PER_CELL:
            cell_log_std = tl.load(log_std + in_batch, inside, 0.0)
            inverse_std = tl.exp(-cell_log_std)

        # Gaps are selected away, never multiplied by zero, so that NaN and inf there have no effect.
        residual = (cell_x - cell_mean) * inverse_std
        square = residual * residual
        if weights is not None:
            tl.store(d_mean + in_batch, weight * tl.where(observed, residual * inverse_std, 0.0), inside)
            cell_d_log_std = weight * tl.where(observed, square - 1.0, 0.0)
            if PER_CELL:
                tl.store(d_log_std + in_batch, cell_d_log_std, inside)
            else:
                column_sums += cell_d_log_std
        cell_log_lik = tl.where(observed, -0.5 * square - cell_log_std - HALF_LOG_2PI, 0.0)
        tl.store(log_lik + strip * samples * batch + pair, tl.sum(cell_log_lik, 1), active)
        job += tl.num_programs(0) // STRIPS

    if weights is not None and not PER_CELL:
        tl.store(d_log_std + part * COLUMNS + column, tl.sum(column_sums, 0), in_row)


@triton.jit(do_not_specialize=_SIZES + _STREAM)
def reparameterize(
    table: tl.tensor,  # [table rows, 3, 2, LATENTS]
    steps: tl.tensor,  # [table rows]
    rows: tl.tensor,  # [batch], or None
    z: tl.tensor,  # [samples, batch, LATENTS]
    log_ratio: tl.tensor,  # [samples, batch]
    batch: tl.int64,
    samples: tl.int32,
    key: tl.int64,
    first_row: tl.int64,
    row_stride: tl.int64,
    LATENTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program draws one sample of one tile."""
    sample = tl.program_id(0) % samples
    place, active, row = _tile(rows, tl.program_id(0) // samples, batch, ROWS)
    pair = sample.to(tl.int64) * batch + place
    step = tl.load(steps + row, active, 0)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, LATENTS, WIDTH):
        latent = start + tl.arange(0, WIDTH)[None, :]
        inside = active[:, None] & (latent < LATENTS)
        state = table + row[:, None] * (6 * LATENTS) + latent
        mean, log_std = tl.load(state, inside, 0.0), tl.load(state + LATENTS, inside, 0.0)
        eps = _normals(key, first_row + row * row_stride, step, sample, start, ROWS, WIDTH)
        drawn = mean + tl.exp(log_std) * eps
        tl.store(z + pair[:, None] * LATENTS + latent, drawn, inside)
        total += tl.where(inside, 0.5 * (eps * eps - drawn * drawn) + log_std, 0.0)
    tl.store(log_ratio + pair, tl.sum(total, 1), active)


@triton.jit(do_not_specialize=_SIZES + _STREAM + ["prior", "learn_std", "adam"])
def latent_adam(
    table: tl.tensor,  # [table rows, 3, 2, LATENTS]
    steps: tl.tensor,  # [table rows]
    rows: tl.tensor,  # [batch], or None
    dz: tl.tensor,  # [samples, batch, LATENTS]
    weights: tl.tensor,  # [samples, batch], or None
    batch: tl.int64,
    samples: tl.int32,
    key: tl.int64,
    first_row: tl.int64,
    row_stride: tl.int64,
    prior: tl.int32,
    learn_std: tl.int32,
    adam: tl.int32,
    rate: tl.float32,
    blend1: tl.float32,
    blend2: tl.float32,
    log_beta1: tl.float32,
    log_beta2: tl.float32,
    epsilon: tl.float32,
    clip: tl.float32,
    LATENTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program updates one tile of whole rows, so no other program reads their step counts."""
    place, active, row = _tile(rows, tl.program_id(0), batch, ROWS)
    step = tl.load(steps + row, active, 0)
    count = (step + 1).to(tl.float32)[:, None]
    rule = Rule(prior, learn_std, adam, rate, blend1, blend2, log_beta1, log_beta2, epsilon, clip)
    for start in range(0, LATENTS, WIDTH):
        latent = start + tl.arange(0, WIDTH)[None, :]
        inside = active[:, None] & (latent < LATENTS)
        state = table + row[:, None] * (6 * LATENTS) + latent
        # The moments load first, and arrive while the noise is drawn. Those the rule leaves alone are masked.
        moves_std = inside & (learn_std != 0)
        mean_moments, std_moments = inside & (adam != 0), moves_std & (adam != 0)
        mean, log_std = tl.load(state, inside, 0.0), tl.load(state + LATENTS, inside, 0.0)
        mean_m = tl.load(state + 2 * LATENTS, mean_moments, 0.0)
        std_m = tl.load(state + 3 * LATENTS, std_moments, 0.0)
        mean_v = tl.load(state + 4 * LATENTS, mean_moments, 0.0)
        std_v = tl.load(state + 5 * LATENTS, std_moments, 0.0)
        std, inverse_std = tl.exp(log_std), tl.exp(-log_std)

        d_mean, d_log_std = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
        sample = tl.zeros((), tl.int32)
        while sample < samples:
            pair = sample.to(tl.int64) * batch + place
            gradient = tl.load(dz + pair[:, None] * LATENTS + latent, inside, 0.0)
            weight = 1.0 if weights is None else tl.load(weights + pair, active, 0.0)[:, None]
            eps = _normals(key, first_row + row * row_stride, step, sample, start, ROWS, WIDTH)
            offset = std * eps
            gradient += tl.where(prior != 0, weight * (mean + offset - eps * inverse_std), 0.0)
            gradient *= weight  # a second time: the doubly reparameterised gradient
            d_mean += gradient
            d_log_std += gradient * offset
            sample += 1

        mean, mean_m, mean_v = _descend(mean, mean_m, mean_v, d_mean, count, rule, 1.0)
        log_std, std_m, std_v = _descend(log_std, std_m, std_v, d_log_std, count, rule, 1.0)
        tl.store(state, mean, inside)
        tl.store(state + LATENTS, log_std, moves_std)
        tl.store(state + 2 * LATENTS, mean_m, mean_moments)
        tl.store(state + 3 * LATENTS, std_m, std_moments)
        tl.store(state + 4 * LATENTS, mean_v, mean_moments)
        tl.store(state + 5 * LATENTS, std_v, std_moments)
    tl.debug_barrier()  # every thread has read the counts before one overwrites them
    tl.store(steps + row, step + 1, active)


@triton.jit
def _tile(rows: tl.tensor, tile: tl.tensor, batch: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's places in the batch, which of them exist, and their rows of the table. Each is [ROWS]."""
    place = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    active = place < batch
    return place, active, place if rows is None else tl.load(rows + place, active, 0)


@triton.jit
def _normals(
    key: tl.tensor,
    stream: tl.tensor,  # [ROWS] 48-bit stream numbers
    step: tl.tensor,  # [ROWS]
    sample: tl.tensor,  # one for all, or [ROWS, 1]
    start: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The [ROWS, WIDTH] standard normals of the latents from `start`, as in philox.py."""
    # Every counter word must have 32 bits, or tl.philox runs Philox4x64.
    zero = tl.zeros((ROWS, WIDTH // 4), tl.uint32)
    block = (start // 4 + tl.arange(0, WIDTH // 4)).to(tl.uint32)[None, :]
    a, b, c, d = tl.philox(
        key.to(tl.int64),
        zero | stream.to(tl.uint32)[:, None],
        ((stream >> 32) << 16).to(tl.uint32)[:, None] | block,
        zero | step.to(tl.uint32)[:, None],
        zero | sample.to(tl.uint32),
    )
    eps0, eps1 = _box_muller(a, b)
    eps2, eps3 = _box_muller(c, d)
    return tl.interleave(tl.interleave(eps0, eps2), tl.interleave(eps1, eps3))


@triton.jit
def _box_muller(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # 23 bits and a half are exact in float32, and never 0 or 1.
    radius = tl.sqrt(-2.0 * tl.log(((first >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    angle = ((second >> 9).to(tl.float32) + (0.5 - 2.0**22)) * (TURN * 2.0**-23)  # less half a turn
    return -radius * cos(angle), -radius * sin(angle)


@triton.jit
def _descend(
    value: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,  # of steps, with this one
    rule: Rule,
    factor: tl.tensor,  # on the rate
) -> tuple[tl.tensor, ...]:
    """The value and its moments after a step of Adam or SGD."""
    if rule.adam != 0:
        m += rule.blend1 * (gradient - m)
        v += rule.blend2 * (gradient * gradient - v)
        scaled_rate = rule.rate * factor * reciprocal(_one_minus_exp(count * rule.log_beta1))
        inverse_root = reciprocal(sqrt(_one_minus_exp(count * rule.log_beta2)))
        value -= scaled_rate * m * reciprocal(sqrt(v) * inverse_root + rule.epsilon)
    else:
        value -= rule.rate * factor * _clamp(gradient, rule.clip)
    return value, m, v


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """For x <= 0, by its series where the difference would cancel."""
    series = -x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24))))
    return tl.where(x > -0.05, series, 1.0 - exp(x))


@triton.jit
def _clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Keeps NaN, as torch.clamp does."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))
