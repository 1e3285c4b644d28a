"""The fused kernels of `decode` and `gauss_newton`. A lane is a row, and a program takes a tile of them.

A round of Gauss-Newton steps is four kernels. `differentiate` gives the outputs at the start and their
Jacobian, which `factorise` turns into the curvature's root. `take_steps` moves z, and `decode_tiles` gives
the outputs there.
"""

import triton
import triton.language as tl

from ... import gauss_newton
from ..likelihood import INF, gaussian, read_noise
from ..maths import exp, log, reciprocal, sqrt
from ..plan import CELL, COLUMN
from ..products import precise_product, product, split
from .likelihood import Data, score
from .mlp import (
    LANES,
    Network,
    backward,
    bias,
    forward,
    head_blocks,
    head_outputs,
    layer_start,
    matrix,
    read_network,
)
from .packing import HEAD

SHORTER, LONGER = tl.constexpr(gauss_newton.SHORTER), tl.constexpr(gauss_newton.LONGER)
_INPUTS = ["z", "x", "floor", "limits", "rows"]


@triton.jit(do_not_specialize=[*_INPUTS, "outputs", "log_lik", "samples", "wants_outputs", "wants_log_lik"])
def decode_tiles(
    z: tl.tensor,  # [rows, latents]
    x: tl.tensor,  # [rows / samples, columns + categoricals]
    floor: tl.tensor,
    limits: tl.tensor,
    packed: tl.tensor,
    layout: tl.tensor,
    outputs: tl.tensor,  # [rows, outputs]
    log_lik: tl.tensor,  # [rows]
    rows: tl.int64,
    samples: tl.int64,
    wants_outputs: tl.int32,
    wants_log_lik: tl.int32,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    network = read_network(packed, layout, LATENTS, WIDTH, DEPTH)
    sizes, row = network.sizes, _own_rows()
    active = row < rows
    values, _ = forward(load_latents(z, row, active, network, LATENTS), network, WIDTH, DEPTH)
    if wants_outputs != 0:
        store_outputs(outputs + row * sizes.outputs, active, values, network)
    if wants_log_lik != 0:
        data = Data(x + row // samples * (sizes.columns + sizes.categoricals), active, floor, limits)
        tl.store(log_lik + row, score(values, data, network, None, False)[0][:, None], active)


@triton.jit(do_not_specialize=["z", "outputs", "rows"])
def differentiate(
    z: tl.tensor,  # [rows, latents]
    packed: tl.tensor,
    layout: tl.tensor,
    outputs: tl.tensor,  # [rows, outputs]
    jacobian: tl.tensor,  # [rows, latents, located heads, HEAD]
    rows: tl.int64,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Forward mode: each latent's tangent goes through the layers in turn."""
    network = read_network(packed, layout, LATENTS, WIDTH, DEPTH)
    sizes, row = network.sizes, _own_rows()
    active = row < rows
    values, slopes = forward(load_latents(z, row, active, network, LATENTS), network, WIDTH, DEPTH)
    store_outputs(outputs + row * sizes.outputs, active, values, network)

    matrices = inner_matrices(network, LATENTS, WIDTH, DEPTH)
    for latent in range(sizes.latents):
        tangent = last_tangent(latent, slopes, matrices, network, LATENTS)
        own = (
            jacobian
            + (row * sizes.latents + latent) * sizes.located_heads * HEAD
            + tl.arange(0, HEAD)[None, :]
        )
        for head in range(sizes.located_heads):
            tl.store(own + head * HEAD, head_slopes(tangent, latent, values, network, head), active)


@triton.jit
def inner_matrices(
    network: Network, LATENTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """Those of the hidden layers after the first."""
    matrices: tl.tuple = ()
    for layer in tl.static_range(1, DEPTH):
        matrices += (matrix(network, layer_start(layer, LATENTS, WIDTH), WIDTH, WIDTH),)
    return matrices


@triton.jit
def last_tangent(
    latent: tl.tensor, slopes: tl.tuple, matrices: tl.tuple, network: Network, LATENTS: tl.constexpr
) -> tl.tuple:
    """The parts of the last hidden layer's slopes by one latent."""
    WIDTH: tl.constexpr = slopes[0].shape[1]
    tangent = split(slopes[0] * bias(network, latent * WIDTH, WIDTH))
    for layer in tl.static_range(1, len(slopes)):
        # Wider matrices would not all fit in shared memory at once.
        if WIDTH == 64:
            weights = matrices[layer - 1]
        else:
            weights = matrix(network, layer_start(layer, LATENTS, WIDTH), WIDTH, WIDTH)
        pushed = product(tangent, weights, tl.zeros((LANES, WIDTH), tl.float32))
        tangent = split(slopes[layer] * pushed)
    return tangent


@triton.jit
def head_slopes(
    tangent: tl.tuple, latent: tl.tensor, values: tl.tuple, network: Network, head: tl.tensor
) -> tl.tensor:
    """[LANES, HEAD] by that latent."""
    of_hidden, of_latents, _ = head_blocks(values, network, head)
    through_skip = bias(network, of_latents + latent * HEAD, HEAD)
    return product(tangent, matrix(network, of_hidden, tangent[0].shape[1], HEAD), through_skip)


@triton.jit(
    do_not_specialize=["x", "floor", "limits", "raw_stds", "outputs", "root", "log_det", "wants_root"]
)
def factorise(
    jacobian: tl.tensor,  # [rows, latents, located heads, HEAD]
    outputs: tl.tensor,  # [rows, outputs]
    x: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    raw_stds: tl.tensor,  # [columns], read if the noise is by column
    layout: tl.tensor,
    inverse_root: tl.tensor,  # [rows, latents, LATENTS] W, such that W' W = inverse(H)
    root: tl.tensor,  # [rows, latents, latents]
    log_det: tl.tensor,  # [rows]
    wants_root: tl.int32,
    LATENTS: tl.constexpr,
) -> None:
    """H = I + J' W J for one row, and its Cholesky factor."""
    network = read_network(jacobian, layout, 0, 0, 1)  # for its lists alone
    sizes, row = network.sizes, tl.program_id(0) + tl.zeros((1, 1), tl.int64)
    i, j = tl.arange(0, LATENTS)[:, None], tl.arange(0, LATENTS)[None, :]
    slot, is_latent = tl.arange(0, HEAD)[None, :], i < sizes.latents
    slopes = jacobian + (row * sizes.latents + i) * sizes.located_heads * HEAD + slot  # [LATENTS, HEAD]
    cells, own = x + row * (sizes.columns + sizes.categoricals), outputs + row * sizes.outputs
    square = tl.zeros((LATENTS, LATENTS), tl.float32)

    for head in range(sizes.mean_heads):
        column = head * HEAD + slot
        exists = column < sizes.columns
        raw = tl.load(own + sizes.outputs - sizes.columns + column, exists & (sizes.noise == CELL), 0.0)
        raw += tl.load(raw_stds + column, exists & (sizes.noise == COLUMN), 0.0)
        noise = read_noise(floor, limits, column, sizes.columns, sizes.noise)
        cell = gaussian(
            tl.load(cells + column, exists, float("nan")), tl.load(own + column, exists, 0.0), raw, noise
        )
        square = _add_gram(square, tl.load(slopes + head * HEAD, is_latent, 0.0) * cell.root_curvature)

    # A softmax's Fisher information is the covariance of its logits' slopes under its probabilities.
    for head in range(sizes.mean_heads, sizes.located_heads):
        slope, whitened = tl.load(slopes + head * HEAD, is_latent, 0.0), tl.zeros((LATENTS, HEAD), tl.float32)
        output, is_logit = outputs_of(network, head)
        logits, firsts = tl.load(own + output, is_logit, 0.0), network.first_categoricals + head
        for categorical in range(tl.load(firsts), tl.load(firsts + 1)):
            is_own = output >= tl.load(network.first_outputs + categorical)
            is_own &= output < tl.load(network.first_outputs + categorical + 1)
            code = tl.load(cells + sizes.columns + categorical)
            odds = tl.where(is_own, logits, -INF)
            odds = exp(odds - tl.max(odds, 1, keep_dims=True))
            probability = odds * reciprocal(tl.sum(odds, 1, keep_dims=True))
            centred = slope - tl.sum(slope * probability, 1, keep_dims=True)
            whitened = tl.where(is_own & (code == code), centred * sqrt(probability), whitened)
        square = _add_gram(square, whitened)

    # Gaussian elimination of [H | I] in one square. Left of column k is what has become of I.
    total = tl.zeros((1, 1), tl.float32)
    for k in range(sizes.latents):
        line = tl.sum(tl.where(i == k, square, 0.0), 0, keep_dims=True)
        below = tl.sum(tl.where(j == k, square, 0.0), 1, keep_dims=True)
        rest = tl.sum(tl.where(j == k, line, 0.0), 1, keep_dims=True)
        pivot = 1.0 + tl.where(rest < 0.0, 0.0, rest)  # the prior alone makes it 1, so less is rounding
        scale = reciprocal(sqrt(pivot))
        line = tl.where(j == k, 1.0, line)
        tl.store(inverse_root + (row * sizes.latents + k) * LATENTS + j, tl.where(j <= k, line * scale, 0.0))
        if wants_root != 0:
            lower = tl.where(i > k, below, tl.where(i == k, pivot, 0.0)) * scale
            tl.store(root + (row * sizes.latents + i) * sizes.latents + k, lower, is_latent)
        square = tl.where(j == k, 0.0, square) - below * (scale * scale) * line
        total += log(pivot)
    tl.store(log_det + row, total)


@triton.jit(do_not_specialize=[*_INPUTS, "outputs", "mode", "left", "steps"])
def take_steps(
    z: tl.tensor,  # [rows, latents] at the start
    x: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    packed: tl.tensor,
    layout: tl.tensor,
    outputs: tl.tensor,  # [rows, outputs] at the start, whose stds are held
    inverse_root: tl.tensor,  # [rows, latents, LATENTS]
    mode: tl.tensor,  # [rows, latents]
    left: tl.tensor,  # [rows]
    rows: tl.int64,
    steps: tl.int32,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    network = read_network(packed, layout, LATENTS, WIDTH, DEPTH)
    sizes, row = network.sizes, _own_rows()
    active, latent = row < rows, tl.arange(0, LATENTS)[None, :]
    data = Data(x + row * (sizes.columns + sizes.categoricals), active, floor, limits)
    held = outputs + (row + 1) * sizes.outputs - sizes.columns
    start = load_latents(z, row, active, network, LATENTS)
    first_line = inverse_root + row * sizes.latents * LATENTS
    best, gain = climb(start, data, network, held, first_line, steps, WIDTH, DEPTH)
    tl.store(mode + row * sizes.latents + latent, best, active & (latent < sizes.latents))
    tl.store(left + row, gain, active)


@triton.jit
def climb(
    best: tl.tensor,  # [LANES, LATENTS] the start
    data: Data,
    network: Network,
    held: tl.tensor,  # as `score` takes it
    inverse_root: tl.tensor,  # [LANES, 1] pointers to each row's [latents, LATENTS]
    steps: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the steps end, and the nats [LANES, 1] that a further one is expected to gain."""
    LATENTS: tl.constexpr = best.shape[1]
    sizes, latent = network.sizes, tl.arange(0, LATENTS)[None, :]

    # The first turn evaluates the start, as a step of no length that is always kept.
    direction, size = tl.zeros((LANES, LATENTS), tl.float32), tl.full((LANES, 1), 1.0, tl.float32)
    log_joint, gain = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, 1), tl.float32)
    for turn in tl.range(steps + 1, disable_licm=True):
        trial = best + size * direction
        values, slopes = forward(trial, network, WIDTH, DEPTH)
        log_lik, pulled = score(values, data, network, held, True)
        gradient = backward(pulled, slopes, network) - trial
        tried = log_lik[:, None] - 0.5 * tl.sum(trial * trial, 1, keep_dims=True)

        full_step, expected = tl.zeros((LANES, LATENTS), tl.float32), tl.zeros((LANES, 1), tl.float32)
        for k in range(sizes.latents):
            line = tl.load(inverse_root + k * LATENTS + latent, data.active, 0.0)
            along = tl.sum(line * gradient, 1, keep_dims=True)
            full_step += along * line
            expected += 0.5 * along * along

        better = (tried > log_joint) | (turn == 0)
        best, direction = tl.where(better, trial, best), tl.where(better, full_step, direction)
        log_joint, gain = tl.where(better, tried, log_joint), tl.where(better, expected, gain)
        size = tl.where(better, tl.minimum(size * LONGER, 1.0), size * SHORTER)
    return best, gain


@triton.jit
def _own_rows() -> tl.tensor:
    """[LANES, 1]"""
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]


@triton.jit
def load_latents(
    z: tl.tensor, row: tl.tensor, active: tl.tensor, network: Network, LATENTS: tl.constexpr
) -> tl.tensor:
    latent = tl.arange(0, LATENTS)[None, :]
    return tl.load(z + row * network.sizes.latents + latent, active & (latent < network.sizes.latents), 0.0)


@triton.jit
def store_outputs(own: tl.tensor, active: tl.tensor, values: tl.tuple, network: Network) -> None:
    sizes = network.sizes
    for head in range(sizes.located_heads + tl.where(sizes.noise == CELL, sizes.mean_heads, 0)):
        output, exists = outputs_of(network, head)
        tl.store(own + output, head_outputs(values, network, head), active & exists)


@triton.jit
def outputs_of(network: Network, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[1, HEAD] a head's places among the network's outputs, and which of them are its own."""
    sizes = network.sizes
    if head < sizes.located_heads:
        first, end = tl.load(network.head_starts + head), tl.load(network.head_starts + head + 1)
    else:
        first, end = sizes.outputs - sizes.columns + (head - sizes.located_heads) * HEAD, sizes.outputs
    output = first + tl.arange(0, HEAD)[None, :]
    return output, output < end


@triton.jit
def _add_gram(total: tl.tensor, whitened: tl.tensor) -> tl.tensor:
    """H can be a million times the prior's I, which 16 bits would lose sight of."""
    return precise_product(whitened, tl.trans(whitened), total)
