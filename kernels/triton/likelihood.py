"""A tile's outputs against its rows of data, STRIP columns at a time, as likelihood.py defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import decoder
from .maths import exp, log, reciprocal, sqrt
from .plan import CELL, COLUMN, FIXED, LANES, Shape, read_logits
from .pointwise import HALF_LOG_2PI

STRIP = tl.constexpr(8)  # 16 spill more registers, and cost 5% of a step
MAX_RAW_STD = tl.constexpr(decoder.MAX_RAW_STD)
INF = tl.constexpr(float("inf"))


class Noise(NamedTuple):
    """Of some numeric columns."""

    floor: tl.tensor
    low: tl.tensor  # these two point to the limits, which few tiles need
    high: tl.tensor
    exists: tl.tensor


class Gaussian(NamedTuple):
    """Of some numeric cells. All but the std are 0 in a gap."""

    std: tl.tensor
    log_lik: tl.tensor
    d_mean: tl.tensor
    d_raw: tl.tensor
    root_curvature: tl.tensor  # the root of minus the second derivative by the mean


@triton.jit
def score(
    work: tl.tensor,
    cells: tl.tensor,  # [LANES] pointers to the rows of x
    active: tl.tensor,  # [LANES]; the other lanes have only gaps
    weights: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    plan: tl.tensor,
    shape: Shape,
    GRADIENTS: tl.constexpr,
) -> tl.tensor:
    """Returns [LANES] log-likelihoods.

    The means, logits and raw stds are replaced by its gradients, or else by the means, the probabilities
    and mean² + std².
    """
    lanes = work + tl.arange(0, LANES)[:, None]
    total = tl.zeros((LANES, STRIP), tl.float32)
    for start in range(0, shape.columns, STRIP):
        column = start + tl.arange(0, STRIP)[None, :]
        exists = column < shape.columns
        mean_at, raw_at = lanes + (shape.means + column) * LANES, lanes + (shape.raw_stds + column) * LANES
        x = tl.load(cells[:, None] + column, active[:, None] & exists, float("nan"))
        mean = tl.load(mean_at, exists, 0.0)
        raw = tl.load(raw_at, exists & (shape.noise == CELL), 0.0)
        raw += tl.load(
            weights + shape.weights - shape.columns + column, exists & (shape.noise == COLUMN), 0.0
        )
        cell = gaussian(x, mean, raw, read_noise(floor, limits, column, shape.columns, shape.noise))
        total += cell.log_lik
        if GRADIENTS:
            tl.store(mean_at, cell.d_mean, exists)
            tl.store(raw_at, cell.d_raw, exists & (shape.noise != FIXED))
        else:
            tl.store(raw_at, mean * mean + cell.std * cell.std, exists)

    for categorical in range(shape.categoricals):
        first, end = read_logits(plan, shape, categorical)
        code = tl.load(cells + shape.columns + categorical, active, 0.0)[:, None]
        total += softmax_in_place(
            lanes + first * LANES, end - first, code, active[:, None] & (code == code), GRADIENTS
        )
    return tl.sum(total, 1)


@triton.jit
def read_noise(
    floor: tl.tensor, limits: tl.tensor, column: tl.tensor, columns: tl.tensor, noise: tl.tensor
) -> Noise:
    exists = column < columns
    least = tl.load(floor + column, exists & (noise != FIXED), 0.0)
    return Noise(least, limits + column, limits + columns + column, exists)


@triton.jit
def gaussian(x: tl.tensor, mean: tl.tensor, raw: tl.tensor, noise: Noise) -> Gaussian:
    """`x` is NaN in a gap, and -inf or inf where it is censored."""
    excess = exp(tl.where(raw > MAX_RAW_STD, MAX_RAW_STD, raw))
    std = noise.floor + excess
    inverse_std = reciprocal(std)

    # The gradients are by mean / std with the std held still, and by log std. The curvature is by the first.
    d_mean = (x - mean) * inverse_std
    d_log_std = d_mean * d_mean - 1.0
    log_lik = -0.5 * d_mean * d_mean - log(std) - HALF_LOG_2PI
    curvature = tl.full(x.shape, 1.0, tl.float32)
    censored = tl.abs(x) == INF
    if tl.max(censored.to(tl.int32)) > 0:
        low, high = tl.load(noise.low, noise.exists), tl.load(noise.high, noise.exists)
        t = tl.where(censored, tl.where(x < 0.0, low - mean, mean - high) * inverse_std, 0.0)
        log_mass, hazard = _normal_tail(t)
        log_lik = tl.where(censored, log_mass, log_lik)
        d_mean = tl.where(censored, tl.where(x < 0.0, -hazard, hazard), d_mean)
        d_log_std = tl.where(censored, -hazard * t, d_log_std)
        curvature = tl.where(censored, tl.minimum(tl.maximum(hazard * (hazard + t), 0.0), 1.0), 1.0)

    observed = x == x
    return Gaussian(
        std,
        tl.where(observed, log_lik, 0.0),
        tl.where(observed, d_mean * inverse_std, 0.0),
        tl.where(observed & ~(raw > MAX_RAW_STD), d_log_std * excess * inverse_std, 0.0),
        tl.where(observed, sqrt(curvature) * inverse_std, 0.0),
    )


@triton.jit
def softmax_in_place(
    logits: tl.tensor,  # [LANES, 1] pointers to the first
    classes: tl.tensor,
    code: tl.tensor,  # [LANES, 1], as is `observed`
    observed: tl.tensor,
    GRADIENTS: tl.constexpr,
) -> tl.tensor:
    """Replaces the logits by their gradients, or else by the probabilities.

    Returns [LANES, STRIP] terms, of which the observed class's log probability is the only one not 0.
    """
    top, mass = tl.full((LANES, 1), -INF, tl.float32), tl.zeros((LANES, 1), tl.float32)
    for start in range(0, classes, STRIP):
        label = start + tl.arange(0, STRIP)[None, :]
        logit = tl.load(logits + label * LANES, label < classes, -INF)
        higher = tl.maximum(top, tl.max(logit, 1, keep_dims=True))
        mass = mass * exp(top - higher) + tl.sum(exp(logit - higher), 1, keep_dims=True)
        top = higher
    tl.debug_barrier()  # the logits are about to be replaced
    terms = tl.zeros((LANES, STRIP), tl.float32)
    for start in range(0, classes, STRIP):
        label = start + tl.arange(0, STRIP)[None, :]
        log_prob = tl.load(logits + label * LANES, label < classes, 0.0) - top - log(mass)
        chosen, result = observed & (code == label.to(tl.float32)), exp(log_prob)
        terms += tl.where(chosen, log_prob, 0.0)
        if GRADIENTS:
            result = tl.where(observed, chosen.to(tl.float32) - result, 0.0)
        tl.store(logits + label * LANES, result, label < classes)
    return terms


@triton.jit
def _normal_tail(t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """log Phi(t) and phi(t) / Phi(t), by the fit to Mills' ratio in csrc/cpu/likelihood.h."""
    u = reciprocal(1.0 + 0.3 * tl.abs(t))
    rest = 0.137438388 + u * (0.0703117835 + u * (0.0447755368 + u * (-0.146730986 + u * 0.0535111085)))
    mills = u * (0.299999979 + u * (0.300008515 + u * (0.272751712 + u * (0.221250651 + u * rest))))
    log_density = -0.5 * t * t - HALF_LOG_2PI
    density, tail = exp(log_density), t < 0.0
    part = tl.where(tail, mills, 1.0 - density * mills)  # Phi(t), over phi(t) in the tail
    return log(part) + tl.where(tail, log_density, 0.0), tl.where(tail, 1.0, density) * reciprocal(part)
