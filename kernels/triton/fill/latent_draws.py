"""The kernels that draw each row's latents, and then its cells, as inference/draws.py defines."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..lists import append, listed
from .means import MAX_RAW_STD, refinement_weight
from .tables import INF, ROWS, STRIP, clamp, count_in_row, load_logits, read_table, softmax_scale

_ROOT_2 = tl.constexpr(math.sqrt(2))


class Inverse(NamedTuple):
    """By numeric column, from the model's units to the user's. Most are those of `Transform` and `Curves`."""

    low_limit: tl.tensor  # the y at which a point mass begins
    high_limit: tl.tensor
    least_y: tl.tensor
    most_y: tl.tensor
    offset: tl.tensor
    gain: tl.tensor
    least_reach: tl.tensor
    most_reach: tl.tensor
    scale: tl.tensor
    centre: tl.tensor  # NaN for an empty column or a key
    least: tl.tensor
    most: tl.tensor
    middle: tl.tensor  # between the values of a column that has two, and otherwise NaN


_INVERSE = tl.constexpr(len(Inverse._fields))


@triton.jit(do_not_specialize=["chances", "count", "refined_count", "stride"])
def choose_redrawn(
    log_mass: tl.tensor,  # [rows], as is the next
    concentration: tl.tensor,
    chances: tl.tensor,  # a uniform for each row, `stride` apart
    places: tl.tensor,
    count: tl.tensor,
    is_refined: tl.tensor,  # int32 [rows], set in the listed ones
    refined_places: tl.tensor,  # gets those that are to be drawn about a mode
    refined_count: tl.tensor,
    stride: tl.int64,
) -> None:
    row, active = listed(places, count, tl.program_id(0), ROWS)
    weight = refinement_weight(
        tl.load(log_mass + row, active, 0.0), tl.load(concentration + row, active, 0.0)
    )
    is_chosen = active & (tl.load(chances + row * stride, active, 1.0) < weight)
    tl.store(is_refined + row, is_chosen.to(tl.int32), active)
    append(refined_places, refined_count, row, is_chosen)


@triton.jit(do_not_specialize=["noise", "count", "latents"])
def sample_about_modes(
    modes: tl.tensor,  # [rows, latents]
    inverse_roots: tl.tensor,  # [rows, latents, LATENTS]
    noise: tl.tensor,  # [rows, 1 + SAMPLES * latents] normals: one that chooses, and then each sample's
    places: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,  # [rows, SAMPLES, latents]
    log_ratios: tl.tensor,  # [rows, SAMPLES] of the prior over the normal, but for a constant
    latents: tl.int32,
    SAMPLES: tl.constexpr,
    LATENTS: tl.constexpr,
) -> None:
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    row, active = listed(places, count, tl.program_id(0), ROWS)
    row, active = row[:, None, None], active[:, None, None]
    sample, latent = tl.arange(0, SAMPLES)[None, :, None], tl.arange(0, LATENTS)[None, None, :]
    exists, squares = active & (latent < latents), tl.zeros((ROWS, SAMPLES, 1), tl.float32)
    z = tl.broadcast_to(tl.load(modes + row * latents + latent, exists, 0.0), (ROWS, SAMPLES, LATENTS))
    for k in range(latents):
        eps = tl.load(noise + row * (1 + SAMPLES * latents) + 1 + sample * latents + k, active, 0.0)
        z += eps * tl.load(inverse_roots + (row * latents + k) * LATENTS + latent, exists, 0.0)
        squares += eps * eps
    tl.store(samples + (row * SAMPLES + sample) * latents + latent, z, exists)
    tl.store(log_ratios + row * SAMPLES + sample, 0.5 * (squares - tl.sum(z * z, 2, keep_dims=True)), active)


@triton.jit(do_not_specialize=["picked", "bank", "noise", "count", "latents"])
def choose_latents(
    is_refined: tl.tensor,  # [rows], as is the next
    picked: tl.tensor,
    bank: tl.tensor,  # [entries, latents]
    samples: tl.tensor,  # these two are from `sample_about_modes`
    log_ratios: tl.tensor,
    log_lik: tl.tensor,  # [rows, SAMPLES]
    noise: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    z: tl.tensor,  # [rows, latents] the entry that was picked, or one sample by importance resampling
    latents: tl.int32,
    SAMPLES: tl.constexpr,
    LATENTS: tl.constexpr,
) -> None:
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    row, active = listed(places, count, tl.program_id(0), ROWS)
    row, active = row[:, None], active[:, None]
    sample, latent = tl.arange(0, SAMPLES)[None, :], tl.arange(0, LATENTS)[None, :]
    refined, at = tl.load(is_refined + row, active, 0) != 0, row * SAMPLES + sample
    scores = tl.load(log_lik + at, refined, 0.0) + tl.load(log_ratios + at, refined, 0.0)
    chosen = _choose(scores, _uniform(tl.load(noise + row * (1 + SAMPLES * latents), refined, 0.0)))[:, None]
    exists = active & (latent < latents)
    sampled = tl.load(samples + (row * SAMPLES + chosen) * latents + latent, exists & refined, 0.0)
    entry = tl.load(bank + tl.load(picked + row, active, 0) * latents + latent, exists, 0.0)
    tl.store(z + row * latents + latent, tl.where(refined, sampled, entry), exists)


@triton.jit(do_not_specialize=["floor", "noise", "count", "cells", "columns", "numeric", "width"])
def draw_cells(
    outputs: tl.tensor,  # [rows, width + numeric] of the decoder
    floor: tl.tensor,  # [numeric] of its stds
    noise: tl.tensor,  # [rows, columns] standard normals
    table: tl.tensor,  # of `Inverse`
    first_classes: tl.tensor,  # [categoricals + 1] among the outputs
    places: tl.tensor,
    count: tl.tensor,
    cells: tl.tensor,  # float64 [rows, columns], whose gaps are filled
    columns: tl.int32,
    numeric: tl.int32,
    width: tl.int32,
) -> None:
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    row, active = listed(places, count, tl.program_id(0), ROWS)
    row, active = row[:, None], active[:, None]
    decoded = outputs + row * (width + numeric)
    for first in range(0, numeric, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        own, at = Inverse(*read_table(table, column, numeric, _INVERSE)), cells + row * columns + column
        cell = tl.load(at, active & (column < numeric), 0.0)
        raw = clamp(tl.load(decoded + width + column, cell != cell, 0.0), -INF, MAX_RAW_STD)
        std = tl.load(floor + column, column < numeric, 0.0) + tl.exp(raw)
        eps = tl.load(noise + row * columns + column, cell != cell, 0.0)
        y = (tl.load(decoded + column, cell != cell, 0.0) + std * eps).to(tl.float64)
        tl.store(at, _in_user_units(y, own), cell != cell)

    for categorical in range(columns - numeric):
        start, stop = tl.load(first_classes + categorical), tl.load(first_classes + categorical + 1)
        at = row * columns + numeric + categorical
        code = tl.load(cells + at, active, 0.0)
        chance = _uniform(tl.load(noise + at, code != code, 0.0))
        drawn = _draw_class(decoded + start, (stop - start).to(tl.int32), chance, code != code)
        tl.store(cells + at, drawn, code != code)


@triton.jit
def _draw_class(logits: tl.tensor, classes: tl.tensor, chance: tl.tensor, is_gap: tl.tensor) -> tl.tensor:
    """float64 [ROWS, 1] by the inverse of the distribution function, or NaN if any logit is NaN."""
    top, mass = softmax_scale(logits, classes, is_gap)
    before, drawn = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, classes, STRIP):
        label = first + tl.arange(0, STRIP)[None, :]
        share = tl.exp(load_logits(logits, label, classes, is_gap) - top) / mass
        drawn += count_in_row((label < classes - 1) & (before + tl.cumsum(share, 1) < chance))
        before += tl.sum(share, 1, keep_dims=True)
    return tl.where(mass == mass, drawn[:, None].to(tl.float64), float("nan"))


@triton.jit
def _choose(scores: tl.tensor, chance: tl.tensor) -> tl.tensor:
    """[ROWS] one place, by the softmax of `scores`."""
    odds = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    passed = tl.cumsum(odds / tl.sum(odds, 1, keep_dims=True), 1)
    is_before_last = tl.arange(0, scores.shape[1])[None, :] < scores.shape[1] - 1
    return count_in_row(is_before_last & (passed < chance))


@triton.jit
def _uniform(normal: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(normal / _ROOT_2)


@triton.jit
def _in_user_units(y: tl.tensor, own: Inverse) -> tl.tensor:
    """As `Transform.draw`: sinh within the reach, and its tangent beyond."""
    y = tl.where(y <= own.low_limit, -INF, tl.where(y >= own.high_limit, INF, y))
    ratio = (clamp(y, own.least_y, own.most_y) - own.offset) / own.gain
    inner = clamp(ratio, own.least_reach, own.most_reach)
    grown = 0.5 * tl.exp(inner)
    shrunk = 0.25 / grown
    ratio = (ratio - inner) * (grown + shrunk) + (grown - shrunk)
    x = clamp(ratio * own.scale + own.centre, own.least, own.most)
    return tl.where(x < own.middle, own.least, tl.where(x >= own.middle, own.most, x))
