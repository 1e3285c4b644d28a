"""The fused kernel that takes a list of rows through all their rounds of Gauss-Newton steps, in one launch.

A round is that of newton.py, but the Jacobian and the curvature stay in the program's own workspace:

    scales          [located heads, LANES, HEAD] the root of each output's curvature
    jacobian        [located heads * HEAD, LATENTS, LANES], times those
    square          [LATENTS, LATENTS, LANES] J' W J, which the elimination overwrites
    inverse root    [LANES, LATENTS, LATENTS]

Rows need different numbers of rounds, so a lane takes the program's next row once its own has converged.
"""

import triton
import triton.language as tl

from ..likelihood import INF, gaussian, read_noise
from ..lists import own_share, refill
from ..maths import exp, log, reciprocal, sqrt
from .likelihood import Data, score
from .mlp import LANES, Network, forward, read_network
from .newton import climb, head_slopes, inner_matrices, last_tangent, load_latents, outputs_of, store_outputs
from .packing import HEAD

STRIP = tl.constexpr(4)  # lines of the square that are eliminated at once
_SUMS = tl.constexpr(256)  # of a lane's square that are added up at once


def workspace_size(padded_latents: int, located_heads: int) -> int:
    return LANES.value * (located_heads * HEAD.value * (1 + padded_latents) + 2 * padded_latents**2)


@triton.jit(
    do_not_specialize=[
        *("x", "starts", "picked", "places", "count", "floor", "limits", "outputs", "log_lik"),
        *("log_evidence", "modes", "inverse_roots", "is_picked", "wants_normals", "steps", "most_rounds"),
    ]
)
def find_modes(
    x: tl.tensor,  # [rows, columns + categoricals]
    starts: tl.tensor,  # [any, latents]
    picked: tl.tensor,  # [rows] each one's line of `starts`, if `is_picked`
    places: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    packed: tl.tensor,
    layout: tl.tensor,
    workspaces: tl.tensor,  # [programs, size]
    outputs: tl.tensor,  # [rows, outputs]
    log_lik: tl.tensor,  # [rows]
    log_evidence: tl.tensor,  # [rows]
    modes: tl.tensor,  # [rows, latents]
    inverse_roots: tl.tensor,  # [rows, latents, LATENTS] W, such that W' W = inverse(H)
    size: tl.int32,
    is_picked: tl.int32,
    wants_normals: tl.int32,  # whether to fill the last two
    steps: tl.int32,
    most_rounds: tl.int32,
    converged: tl.float32,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    network = read_network(packed, layout, LATENTS, WIDTH, DEPTH)
    sizes, lane = network.sizes, tl.arange(0, LANES)[:, None]
    scales = workspaces + tl.program_id(0) * size
    jacobian = scales + sizes.located_heads * (HEAD * LANES)
    square = jacobian + sizes.located_heads * (HEAD * LATENTS * LANES)
    inverse_root = square + LATENTS * LATENTS * LANES

    following, stop = own_share(count, LANES)
    row, z = tl.zeros((LANES, 1), tl.int64), tl.zeros((LANES, LATENTS), tl.float32)
    rounds_left = tl.zeros((LANES, 1), tl.int32)  # 0 in a free lane
    while (following < stop) | (tl.max(rounds_left) > 0):
        row, is_new, following = refill(places, row, rounds_left == 0, following, stop)
        line = tl.where(is_picked != 0, tl.load(picked + row, is_new & (is_picked != 0), 0), row)
        z = tl.where(is_new, load_latents(starts, line, is_new, network, LATENTS), z)
        rounds_left = tl.where(is_new, most_rounds, rounds_left)
        active = rounds_left > 0

        data = Data(x + row * (sizes.columns + sizes.categoricals), active, floor, limits)
        own = outputs + row * sizes.outputs
        _differentiate(z, data, network, own, scales, jacobian, WIDTH, DEPTH)
        _multiply(jacobian, square, network, LATENTS)
        log_det = _factorise(square, inverse_root, sizes.latents, LATENTS)
        held = own + sizes.outputs - sizes.columns
        z, gain = climb(
            z, data, network, held, inverse_root + lane * (LATENTS * LATENTS), steps, WIDTH, DEPTH
        )
        rounds_left = tl.where(active & (gain > converged), rounds_left - 1, 0)

        tl.debug_barrier()  # the steps read the outputs that are now replaced
        is_done = active & (rounds_left == 0)
        values, _ = forward(z, network, WIDTH, DEPTH)
        store_outputs(own, is_done, values, network)
        fit = score(values, data, network, None, False)[0][:, None]
        tl.store(log_lik + row, fit, is_done)
        tl.store(log_evidence + row, fit - 0.5 * tl.sum(z * z, 1, keep_dims=True) - 0.5 * log_det, is_done)
        if wants_normals != 0:
            latent = tl.arange(0, LATENTS)[None, :]
            tl.store(modes + row * sizes.latents + latent, z, is_done & (latent < sizes.latents))
            for k in range(sizes.latents):
                kept = tl.load(inverse_root + (lane * LATENTS + k) * LATENTS + latent)
                tl.store(inverse_roots + (row * sizes.latents + k) * LATENTS + latent, kept, is_done)


@triton.jit
def _differentiate(
    z: tl.tensor,
    data: Data,
    network: Network,
    own: tl.tensor,  # [LANES, 1] pointers to the rows' outputs
    scales: tl.tensor,
    jacobian: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Stores the outputs at z, and their Jacobian times the root of their curvature."""
    LATENTS: tl.constexpr = z.shape[1]
    sizes, lane, slot = network.sizes, tl.arange(0, LANES)[:, None], tl.arange(0, HEAD)[None, :]
    values, slopes = forward(z, network, WIDTH, DEPTH)
    store_outputs(own, data.active, values, network)
    tl.debug_barrier()
    own_scales = scales + lane * HEAD + slot
    _store_scales(own_scales, own, data, network)
    tl.debug_barrier()

    matrices = inner_matrices(network, LATENTS, WIDTH, DEPTH)
    for latent in range(sizes.latents):
        tangent = last_tangent(latent, slopes, matrices, network, LATENTS)
        for head in range(sizes.located_heads):
            slope = head_slopes(tangent, latent, values, network, head)
            scale = tl.load(own_scales + head * (LANES * HEAD))
            # A softmax's Fisher information is the covariance of its logits' slopes under its probabilities.
            output, firsts = tl.load(network.head_starts + head) + slot, network.first_categoricals + head
            for categorical in range(tl.load(firsts), tl.load(firsts + 1)):
                is_own = _is_logit_of(categorical, output, network)
                centre = tl.sum(tl.where(is_own, slope * scale * scale, 0.0), 1, keep_dims=True)
                slope = tl.where(is_own, slope - centre, slope)
            tl.store(jacobian + ((head * HEAD + slot) * LATENTS + latent) * LANES + lane, slope * scale)
    tl.debug_barrier()


@triton.jit
def _store_scales(scales: tl.tensor, own: tl.tensor, data: Data, network: Network) -> None:
    """They are 0 in a gap. That of a logit is the root of its class's probability."""
    sizes = network.sizes
    for head in range(sizes.mean_heads):
        column = head * HEAD + tl.arange(0, HEAD)[None, :]
        exists = data.active & (column < sizes.columns)
        cell = tl.load(data.cells + column, exists, float("nan"))
        mean = tl.load(own + column, exists, 0.0)
        raw = tl.load(own + sizes.outputs - sizes.columns + column, exists, 0.0)
        noise = read_noise(data.floor, data.limits, column, sizes.columns, sizes.noise)
        tl.store(scales + head * (LANES * HEAD), gaussian(cell, mean, raw, noise).root_curvature)

    for head in range(sizes.mean_heads, sizes.located_heads):
        output, is_logit = outputs_of(network, head)
        logits, firsts = tl.load(own + output, data.active & is_logit, 0.0), network.first_categoricals + head
        scale = tl.zeros((LANES, HEAD), tl.float32)
        for categorical in range(tl.load(firsts), tl.load(firsts + 1)):
            is_own = _is_logit_of(categorical, output, network)
            code = tl.load(data.cells + sizes.columns + categorical, data.active, float("nan"))
            odds = tl.where(is_own, logits, -INF)
            odds = exp(odds - tl.max(odds, 1, keep_dims=True))
            probability = odds * reciprocal(tl.sum(odds, 1, keep_dims=True))
            scale = tl.where(is_own & (code == code), sqrt(probability), scale)
        tl.store(scales + head * (LANES * HEAD), scale)


@triton.jit
def _is_logit_of(categorical: tl.tensor, output: tl.tensor, network: Network) -> tl.tensor:
    first = network.first_outputs + categorical
    return (output >= tl.load(first)) & (output < tl.load(first + 1))


@triton.jit
def _multiply(jacobian: tl.tensor, square: tl.tensor, network: Network, LATENTS: tl.constexpr) -> None:
    """Each lane's J' W J, in full float32, for as many lines at once as the registers hold."""
    LINES: tl.constexpr = _SUMS // LATENTS
    sizes, j, lane = network.sizes, tl.arange(0, LATENTS)[:, None], tl.arange(0, LANES)[None, :]
    for first in range(0, sizes.latents, LINES):
        totals: tl.tuple = ()
        for _ in tl.static_range(LINES):
            totals += (tl.zeros((LATENTS, LANES), tl.float32),)
        for head in range(sizes.located_heads):
            width = tl.load(network.head_starts + head + 1) - tl.load(network.head_starts + head)
            slopes = jacobian + head * (HEAD * LATENTS * LANES) + lane
            ahead = tl.load(slopes + j * LANES, j < sizes.latents, 0.0)
            for slot in range(width):
                own, line = slopes + slot * (LATENTS * LANES), ahead
                # Loading the next output's slopes now hides the wait for them.
                ahead = tl.load(own + (LATENTS + j) * LANES, (j < sizes.latents) & (slot + 1 < width), 0.0)
                added: tl.tuple = ()
                for i in tl.static_range(LINES):
                    added += (
                        totals[i] + tl.load(own + (first + i) * LANES, first + i < sizes.latents, 0.0) * line,
                    )
                totals = added
        for i in tl.static_range(LINES):
            tl.store(square + ((first + i) * LATENTS + j) * LANES + lane, totals[i])


@triton.jit
def _factorise(
    square: tl.tensor, inverse_root: tl.tensor, latents: tl.tensor, LATENTS: tl.constexpr
) -> tl.tensor:
    """Gaussian elimination of [H | I] in one square, where H = I + J' W J. Returns log det H, [LANES, 1].

    Step k reads line k, which is final, and changes only later lines. So it needs one barrier.
    """
    strip = tl.arange(0, STRIP)[:, None, None]
    j, lane = tl.arange(0, LATENTS)[None, :, None], tl.arange(0, LANES)[None, None, :]
    log_det = tl.zeros((1, 1, LANES), tl.float32)
    for k in range(latents):
        tl.debug_barrier()
        final = square + k * (LATENTS * LANES) + lane
        rest = tl.load(final + k * LANES)
        pivot = 1.0 + tl.where(rest < 0.0, 0.0, rest)  # the prior alone makes it 1, so less is rounding
        scale = reciprocal(sqrt(pivot))
        line = tl.where(j == k, 1.0, tl.load(final + j * LANES))
        tl.store(inverse_root + (lane * LATENTS + k) * LATENTS + j, tl.where(j <= k, line * scale, 0.0))
        log_det += log(pivot)
        for first in range(k + 1, latents, STRIP):
            i = first + strip
            at, later = square + (i * LATENTS + j) * LANES + lane, i < latents
            ratio = tl.load(final + i * LANES, later, 0.0) * (scale * scale)
            tl.store(at, tl.where(j == k, 0.0, tl.load(at, later, 0.0)) - ratio * line, later)
    tl.debug_barrier()
    return tl.reshape(log_det, (LANES, 1))
