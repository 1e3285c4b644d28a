"""A tile's outputs against its rows of data, STRIP columns at a time, as likelihood.py defines."""

import triton
import triton.language as tl

from .. import decoder
from .plan import CELL, COLUMN, FIXED, LANES, Shape, read_logits
from .pointwise import HALF_LOG_2PI

STRIP = tl.constexpr(16)
MAX_RAW_STD = tl.constexpr(decoder.MAX_RAW_STD)
INF = tl.constexpr(float("inf"))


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
        x = tl.load(cells[:, None] + column, active[:, None] & exists, 0.0)
        observed = active[:, None] & exists & (x == x)
        mean = tl.load(mean_at, exists, 0.0)
        raw = tl.load(raw_at, exists & (shape.noise == CELL), 0.0)
        raw += tl.load(
            weights + shape.weights - shape.columns + column, exists & (shape.noise == COLUMN), 0.0
        )
        excess = tl.exp(tl.where(raw > MAX_RAW_STD, MAX_RAW_STD, raw))
        std = tl.load(floor + column, exists & (shape.noise != FIXED), 0.0) + excess
        inverse_std = 1.0 / std

        # The gradients are by mean / std with the std held still, and by log std.
        d_mean = (x - mean) * inverse_std
        d_log_std = d_mean * d_mean - 1.0
        log_lik = -0.5 * d_mean * d_mean - tl.log(std) - HALF_LOG_2PI
        censored = tl.abs(x) == INF
        if tl.max(censored.to(tl.int32)) > 0:
            low, high = tl.load(limits + column, exists), tl.load(limits + shape.columns + column, exists)
            t = tl.where(censored, tl.where(x < 0.0, low - mean, mean - high) * inverse_std, 0.0)
            log_mass, hazard = _normal_tail(t)
            log_lik = tl.where(censored, log_mass, log_lik)
            d_mean = tl.where(censored, tl.where(x < 0.0, -hazard, hazard), d_mean)
            d_log_std = tl.where(censored, -hazard * t, d_log_std)

        total += tl.where(observed, log_lik, 0.0)
        if GRADIENTS:
            tl.store(mean_at, tl.where(observed, d_mean * inverse_std, 0.0), exists)
            d_raw = tl.where(observed & ~(raw > MAX_RAW_STD), d_log_std * excess * inverse_std, 0.0)
            tl.store(raw_at, d_raw, exists & (shape.noise != FIXED))
        else:
            tl.store(raw_at, mean * mean + std * std, exists)

    for categorical in range(shape.categoricals):
        first, end = read_logits(plan, shape, categorical)
        code = tl.load(cells + shape.columns + categorical, active, 0.0)[:, None]
        total += _categorical(
            lanes + first * LANES, end - first, code, active[:, None] & (code == code), GRADIENTS
        )
    return tl.sum(total, 1)


@triton.jit
def _categorical(
    logits: tl.tensor,  # [LANES, 1] pointers to the first
    classes: tl.tensor,
    code: tl.tensor,  # [LANES, 1], as is `observed`
    observed: tl.tensor,
    GRADIENTS: tl.constexpr,
) -> tl.tensor:
    """Returns [LANES, STRIP] terms, of which the observed class's log probability is the only one not 0."""
    top, mass = tl.full((LANES, 1), -INF, tl.float32), tl.zeros((LANES, 1), tl.float32)
    for start in range(0, classes, STRIP):
        label = start + tl.arange(0, STRIP)[None, :]
        logit = tl.load(logits + label * LANES, label < classes, -INF)
        higher = tl.maximum(top, tl.max(logit, 1, keep_dims=True))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logit - higher), 1, keep_dims=True)
        top = higher
    tl.debug_barrier()  # the logits are about to be replaced
    terms = tl.zeros((LANES, STRIP), tl.float32)
    for start in range(0, classes, STRIP):
        label = start + tl.arange(0, STRIP)[None, :]
        log_prob = tl.load(logits + label * LANES, label < classes, 0.0) - top - tl.log(mass)
        chosen, result = observed & (code == label.to(tl.float32)), tl.exp(log_prob)
        terms += tl.where(chosen, log_prob, 0.0)
        if GRADIENTS:
            result = tl.where(observed, chosen.to(tl.float32) - result, 0.0)
        tl.store(logits + label * LANES, result, label < classes)
    return terms


@triton.jit
def _normal_tail(t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """log Phi(t) and phi(t) / Phi(t), by the fit to Mills' ratio in csrc/cpu/likelihood.h."""
    u = 1.0 / (1.0 + 0.3 * tl.abs(t))
    rest = 0.137438388 + u * (0.0703117835 + u * (0.0447755368 + u * (-0.146730986 + u * 0.0535111085)))
    mills = u * (0.299999979 + u * (0.300008515 + u * (0.272751712 + u * (0.221250651 + u * rest))))
    log_density = -0.5 * t * t - HALF_LOG_2PI
    density, tail = tl.exp(log_density), t < 0.0
    part = tl.where(tail, mills, 1.0 - density * mills)  # Phi(t), over phi(t) in the tail
    return tl.log(part) + tl.where(tail, log_density, 0.0), tl.where(tail, 1.0, density) / part
