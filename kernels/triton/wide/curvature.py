"""The curvature H = I + J' C J of each lane's posterior, and the inverse of its Cholesky factor.

J is the decoder's Jacobian, and C is the cells' curvature. A block of a matrix is [LANES, STRIP, STRIP].
"""

import triton
import triton.language as tl

from ..likelihood import STRIP, gaussian, read_noise, softmax_in_place
from ..maths import log, reciprocal, sqrt
from ..mlp import push_tangent
from ..plan import LANES, Shape, read_logits
from .workspace import Runs


@triton.jit
def differentiate(runs: Runs, work: tl.tensor, weights: tl.tensor, plan: tl.tensor, shape: Shape) -> None:
    """After a forward pass. Each latent's tangent goes through the layers in turn."""
    for latent in range(shape.latents):
        for first in range(0, shape.latents, STRIP):
            other = first + tl.arange(0, STRIP)[None, :]
            seed = (other == latent).to(tl.float32)
            tl.store(runs.tangents + (shape.z + other) * LANES, seed, other < shape.latents)
        tl.debug_barrier()
        push_tangent(work, runs.tangents, runs.jacobian + latent * LANES, shape.latents, weights, plan, shape)


@triton.jit
def weigh_cells(
    runs: Runs,
    cells: tl.tensor,  # [LANES, 1] pointers to the rows of x
    active: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    plan: tl.tensor,
    shape: Shape,
) -> None:
    """Replaces the means and the logits by the diagonal of C, and holds the raw stds.

    A softmax's Fisher information is the covariance of its logits' slopes under its probabilities. So those
    slopes are centred, and the probabilities are their weights.
    """
    for first in range(0, shape.columns, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        at, exists = column * LANES, column < shape.columns
        x = tl.load(cells + column, active & exists, float("nan"))
        mean, raw = tl.load(runs.outputs + at, exists, 0.0), tl.load(runs.raw_stds + at, exists, 0.0)
        noise = read_noise(floor, limits, column, shape.columns, shape.noise)
        root = gaussian(x, mean, raw, noise).root_curvature
        tl.store(runs.outputs + at, root * root, exists)
        tl.store(runs.held + at, raw, exists)

    for categorical in range(shape.categoricals):
        start, stop = read_logits(plan, shape, categorical)
        code = tl.load(cells + shape.columns + categorical, active, float("nan"))
        chances = runs.outputs + (start - shape.means) * LANES
        softmax_in_place(chances, stop - start, code, code == code, False)
        tl.debug_barrier()
        slopes = runs.jacobian + (start - shape.means) * shape.latents * LANES
        _centre(slopes, chances, stop - start, shape.latents, code == code)
    tl.debug_barrier()


@triton.jit
def _centre(
    slopes: tl.tensor, chances: tl.tensor, classes: tl.tensor, latents: tl.tensor, observed: tl.tensor
) -> None:
    """In a gap they become 0."""
    for first in range(0, latents, STRIP):
        latent = first + tl.arange(0, STRIP)[None, :]
        centre = tl.zeros((LANES, STRIP), tl.float32)
        for label in range(classes):
            slope = tl.load(slopes + (label * latents + latent) * LANES, latent < latents, 0.0)
            centre += slope * tl.load(chances + label * LANES)
        tl.debug_barrier()
        for label in range(classes):
            at = slopes + (label * latents + latent) * LANES
            centred = tl.load(at, latent < latents, 0.0) - centre
            tl.store(at, tl.where(observed, centred, 0.0), latent < latents)


@triton.jit
def multiply(runs: Runs, shape: Shape) -> None:
    """J' C J in full float32, for the blocks on and above the diagonal."""
    latents, jacobian, diagonal = shape.latents, runs.jacobian[:, :, None], runs.outputs[:, :, None]
    for top in range(0, latents, STRIP):
        i = top + tl.arange(0, STRIP)[None, :, None]
        for left in range(top, latents, STRIP):
            j = left + tl.arange(0, STRIP)[None, None, :]
            total = tl.zeros((LANES, STRIP, STRIP), tl.float32)
            for output in range(shape.raw_stds - shape.means):
                slopes = jacobian + output * latents * LANES
                weighted = tl.load(slopes + i * LANES, i < latents, 0.0) * tl.load(diagonal + output * LANES)
                total += weighted * tl.load(slopes + j * LANES, j < latents, 0.0)
            at = runs.square[:, :, None] + (i * latents + j) * LANES
            tl.store(at, total, (i < latents) & (j < latents))


@triton.jit
def factorise(runs: Runs, latents: tl.tensor) -> tl.tensor:
    """Gaussian elimination of [H | I] in one square. Returns log det H, [LANES, 1].

    At step k, the columns before k hold what has become of I, and the later ones count only from the diagonal
    on. The step reads line k, which is final, and changes only later lines. So it needs one barrier.
    """
    square, inverse_root = runs.square[:, :, None], runs.inverse_root[:, :, None]
    log_det = tl.zeros((LANES, 1, 1), tl.float32)
    for k in range(latents):
        tl.debug_barrier()
        final = square + k * latents * LANES
        rest = tl.load(final + k * LANES)
        pivot = 1.0 + tl.where(rest < 0.0, 0.0, rest)  # the prior alone makes it 1, so less is rounding
        scale = reciprocal(sqrt(pivot))
        log_det += log(pivot)
        for left in range(0, latents, STRIP):
            j = left + tl.arange(0, STRIP)[None, None, :]
            line = tl.where(j == k, 1.0, tl.load(final + j * LANES, j < latents, 0.0))
            own = inverse_root + (k * latents + j) * LANES
            tl.store(own, tl.where(j <= k, line * scale, 0.0), j < latents)
            for top in range(k + 1, latents, STRIP):
                i = top + tl.arange(0, STRIP)[None, :, None]
                at = square + (i * latents + j) * LANES
                counts = (i < latents) & (j < latents) & ((j <= k) | (j >= i))
                ratio = tl.load(final + i * LANES, i < latents, 0.0) * (scale * scale)
                tl.store(at, tl.load(at, counts & (j != k), 0.0) - ratio * line, counts)
    tl.debug_barrier()
    return tl.reshape(log_det, (LANES, 1))


@triton.jit
def solve(runs: Runs, latents: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Sets the direction to inverse(H) times the gradient, in the `wanted` lanes.

    Returns the nats [LANES, 1] that a full step along it is expected to gain.
    """
    squares = tl.zeros((LANES, STRIP), tl.float32)
    for first in range(0, latents, STRIP):
        k = first + tl.arange(0, STRIP)[None, :]
        along = _times(runs.inverse_root + k * latents * LANES, 1, runs.gradient, latents, k < latents)
        tl.store(runs.along + k * LANES, along, k < latents)
        squares += along * along
    tl.debug_barrier()
    for first in range(0, latents, STRIP):
        j = first + tl.arange(0, STRIP)[None, :]
        step = _times(runs.inverse_root + j * LANES, latents, runs.along, latents, j < latents)
        tl.store(runs.direction + j * LANES, step, wanted & (j < latents))
    return 0.5 * tl.sum(squares, 1, keep_dims=True)


@triton.jit
def _times(
    lines: tl.tensor, stride: tl.tensor, vector: tl.tensor, terms: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """[LANES, STRIP] the products of a vector with some lines, whose terms are `stride` features apart."""
    total = tl.zeros((LANES, STRIP), tl.float32)
    for term in range(terms):
        total += tl.load(lines + term * stride * LANES, exists, 0.0) * tl.load(vector + term * LANES)
    return total
