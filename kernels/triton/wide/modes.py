"""The twins of the fused `decode_tiles` and `find_modes`. gauss_newton.py defines a round of steps."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import gauss_newton
from ..likelihood import STRIP, score
from ..lists import own_share, refill
from ..mlp import backward, forward
from ..plan import LANES, Shape, read_shape
from .curvature import differentiate, factorise, multiply, solve, weigh_cells
from .workspace import Runs, clear, copy, runs_of

SHORTER, LONGER = tl.constexpr(gauss_newton.SHORTER), tl.constexpr(gauss_newton.LONGER)
# Sizes are not known to the compiler, so these tensors' alignment would gain nothing but more binaries.
_TENSORS = ["x", "floor", "limits", "weights", "outputs", "log_lik"]


class _Network(NamedTuple):
    work: tl.tensor
    weights: tl.tensor
    floor: tl.tensor
    limits: tl.tensor
    plan: tl.tensor
    shape: Shape


@triton.jit(do_not_specialize=[*_TENSORS, "z", "rows", "samples", "width", "wants_outputs", "wants_log_lik"])
def decode_wide(
    z: tl.tensor,  # [rows, latents]
    x: tl.tensor,  # [rows / samples, columns + categoricals]
    floor: tl.tensor,
    limits: tl.tensor,
    weights: tl.tensor,
    plan: tl.tensor,
    workspaces: tl.tensor,  # [programs, features, LANES]
    outputs: tl.tensor,  # [rows, width]
    log_lik: tl.tensor,  # [rows]
    rows: tl.int64,
    samples: tl.int64,
    width: tl.int32,
    wants_outputs: tl.int32,
    wants_log_lik: tl.int32,
) -> None:
    shape, program = read_shape(plan), tl.program_id(0).to(tl.int64)
    work = workspaces + program * shape.features * LANES
    network, runs = _Network(work, weights, floor, limits, plan, shape), runs_of(work, shape)
    first = program * LANES
    while first < rows:
        row = first + tl.arange(0, LANES)[:, None]
        active = row < rows
        copy(z + row * shape.latents, 1, runs.z, LANES, shape.latents, active, True)
        tl.debug_barrier()
        forward(work, weights, plan, shape)
        if wants_outputs != 0:
            copy(runs.outputs, LANES, outputs + row * width, 1, width, True, active)
            tl.debug_barrier()
        if wants_log_lik != 0:
            cells = x + row // samples * (shape.columns + shape.categoricals)
            tl.store(log_lik + row, _score(network, cells, active, False), active)
        first += tl.num_programs(0) * LANES


@triton.jit(
    do_not_specialize=[
        *(*_TENSORS, "starts", "picked", "places", "count", "log_evidence", "modes", "inverse_roots"),
        *("features", "padded", "is_picked", "wants_normals", "steps", "most_rounds"),
    ]
)
def find_wide_modes(
    x: tl.tensor,  # [rows, columns + categoricals]
    starts: tl.tensor,  # [any, latents]
    picked: tl.tensor,  # [rows] each one's line of `starts`, if `is_picked`
    places: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    limits: tl.tensor,
    weights: tl.tensor,
    plan: tl.tensor,
    workspaces: tl.tensor,  # [programs, features, LANES]
    outputs: tl.tensor,  # [rows, outputs]
    log_lik: tl.tensor,  # [rows]
    log_evidence: tl.tensor,  # [rows]
    modes: tl.tensor,  # [rows, latents]
    inverse_roots: tl.tensor,  # [rows, latents, padded]
    features: tl.int32,
    padded: tl.int32,
    is_picked: tl.int32,
    wants_normals: tl.int32,  # whether to fill the last two tensors
    steps: tl.int32,
    most_rounds: tl.int32,
    converged: tl.float32,
) -> None:
    """Rows need different numbers of rounds, so a lane takes the next row once its own has converged."""
    shape = read_shape(plan)
    work, latents = workspaces + tl.program_id(0).to(tl.int64) * features * LANES, shape.latents
    network, runs = _Network(work, weights, floor, limits, plan, shape), runs_of(work, shape)
    following, stop = own_share(count, LANES)
    row, rounds_left = tl.zeros((LANES, 1), tl.int64), tl.zeros((LANES, 1), tl.int32)  # 0 in a free lane
    while (following < stop) | (tl.max(rounds_left) > 0):
        is_free = rounds_left == 0
        row, is_new, following = refill(places, row, is_free, following, stop)
        line = tl.where(is_picked != 0, tl.load(picked + row, is_new & (is_picked != 0), 0), row)
        copy(starts + line * latents, 1, runs.best, LANES, latents, is_new, is_free)
        rounds_left = tl.where(is_new, most_rounds, rounds_left)
        active, cells = rounds_left > 0, x + row * (shape.columns + shape.categoricals)

        _decode_best(network, runs)
        differentiate(runs, work, weights, plan, shape)
        weigh_cells(runs, cells, active, floor, limits, plan, shape)
        multiply(runs, shape)
        log_det = factorise(runs, latents)
        gain = _climb(network, runs, cells, active, steps)
        rounds_left = tl.where(active & (gain > converged), rounds_left - 1, 0)

        is_done, width = active & (rounds_left == 0), shape.eps - shape.means
        log_prior = _decode_best(network, runs)
        copy(runs.outputs, LANES, outputs + row * width, 1, width, True, is_done)
        if wants_normals != 0:
            copy(runs.best, LANES, modes + row * latents, 1, latents, True, is_done)
            for k in range(latents):
                kept = inverse_roots + (row * latents + k) * padded
                copy(runs.inverse_root + k * latents * LANES, LANES, kept, 1, latents, True, is_done)
        tl.debug_barrier()
        fit = _score(network, cells, is_done, False)
        tl.store(log_lik + row, fit, is_done)
        tl.store(log_evidence + row, fit + log_prior - 0.5 * log_det, is_done)


@triton.jit
def _climb(network: _Network, runs: Runs, cells: tl.tensor, active: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Moves the best z. Returns the nats [LANES, 1] that a further step is expected to gain."""
    work, shape = network.work, network.shape
    size = tl.full((LANES, 1), 1.0, tl.float32)
    log_joint, gain = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, 1), tl.float32)
    # The first turn evaluates the start, as a step of no length that is always kept.
    clear(runs.direction, shape.latents)
    for turn in tl.range(steps + 1, disable_licm=True):
        log_prior = _decode_step(network, runs, size)
        copy(runs.held, LANES, runs.raw_stds, LANES, shape.columns, True, True)
        tl.debug_barrier()
        tried = _score(network, cells, active, True) + log_prior
        clear(runs.raw_stds, shape.columns)  # they are held, so no gradient goes through them
        tl.debug_barrier()
        backward(work, network.weights, network.plan, shape)

        better = (tried > log_joint) | (turn == 0)
        copy(runs.z, LANES, runs.best, LANES, shape.latents, True, better)
        gain = tl.where(better, solve(runs, shape.latents, better), gain)
        log_joint = tl.where(better, tried, log_joint)
        size = tl.where(better, tl.minimum(size * LONGER, 1.0), size * SHORTER)
    return gain


@triton.jit
def _decode_best(network: _Network, runs: Runs) -> tl.tensor:
    return _decode_step(network, runs, None)


@triton.jit
def _decode_step(network: _Network, runs: Runs, size: tl.tensor) -> tl.tensor:
    """A forward pass from the best z, plus `size` times the direction unless that is None.

    Returns the log prior [LANES, 1], but for a constant. The gradient of z starts as the prior's.
    """
    latents, squares = network.shape.latents, tl.zeros((LANES, STRIP), tl.float32)
    tl.debug_barrier()
    for first in range(0, latents, STRIP):
        latent = first + tl.arange(0, STRIP)[None, :]
        at, exists = latent * LANES, latent < latents
        z = tl.load(runs.best + at, exists, 0.0)
        if size is not None:
            z += size * tl.load(runs.direction + at, exists, 0.0)
        tl.store(runs.z + at, z, exists)
        tl.store(runs.gradient + at, -z, exists)
        squares += z * z
    tl.debug_barrier()
    forward(network.work, network.weights, network.plan, network.shape)
    return -0.5 * tl.sum(squares, 1, keep_dims=True)


@triton.jit
def _score(network: _Network, cells: tl.tensor, active: tl.tensor, GRADIENTS: tl.constexpr) -> tl.tensor:
    """As `score`, but all that is by lane is [LANES, 1], and it ends with a barrier."""
    log_lik = score(
        network.work,
        tl.reshape(cells, (LANES,)),
        tl.reshape(active, (LANES,)),
        network.weights,
        network.floor,
        network.limits,
        network.plan,
        network.shape,
        GRADIENTS,
    )
    tl.debug_barrier()
    return log_lik[:, None]
