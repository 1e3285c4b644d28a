"""The Triton kernels of `train_networks` and `run_network`, which networks.py defines.

Products are in full float32, as on the CPU. A vector over the hidden units is [1, UNITS], and one over the
examples [ROWS, 1].
"""

import triton
import triton.language as tl

from ..torch_ops import networks

UNITS, BATCH = tl.constexpr(networks.UNITS), tl.constexpr(networks.BATCH)
BETA_1, BETA_2 = map(tl.constexpr, networks.BETAS)
EPSILON, MOST_LOG_FACTOR = tl.constexpr(networks.EPSILON), tl.constexpr(networks.MOST_LOG_FACTOR)
MEAN_SURPRISE, MOST_SURPRISE = tl.constexpr(networks.MEAN_SURPRISE), tl.constexpr(networks.MOST_SURPRISE)
SPREAD_WEIGHT, LEAST_ERROR = tl.constexpr(networks.SPREAD_WEIGHT), tl.constexpr(networks.LEAST_ERROR)
MOST_MEAN = tl.constexpr(1e30)  # finite in float32, and squashed to the same 4 as anything larger


@triton.jit(
    do_not_specialize=["rows", "design", "steps", "steps_done"],
    do_not_specialize_on_alignment=["state", "examples", "counts", "lasso", "rates"],
)
def train_networks(
    state: tl.tensor,  # [networks, 3, weights]
    examples: tl.tensor,  # [networks, rows, design + 2]
    counts: tl.tensor,  # [networks]
    lasso: tl.tensor,  # [networks]
    rates: tl.tensor,  # [steps, 2]
    rows: tl.int64,
    design: tl.int64,  # at most DESIGN
    steps: tl.int64,
    steps_done: tl.int64,
    ROWS: tl.constexpr,
    DESIGN: tl.constexpr,
) -> None:
    """A program holds one network's state through all the steps, and takes ROWS examples at once.

    The first matrix is padded with zeros, whose gradients are zero too.
    """
    network = tl.program_id(0).to(tl.int64)
    count, penalty = tl.load(counts + network), tl.load(lasso + network)
    if count == 0:
        return
    size, unit = (design + UNITS + 4) * UNITS + 2, tl.arange(0, UNITS)[None, :]
    column, line = tl.arange(0, DESIGN)[None, :], tl.arange(0, DESIGN)[:, None]
    own = state + network * 3 * size
    at_w1, real = own + line * UNITS + unit, line < design
    at_b1, at_w2, at_b2, at_shift, at_log, at_biases = _places(own, design)
    w1 = tl.load(at_w1, real, 0.0), tl.load(at_w1 + size, real, 0.0), tl.load(at_w1 + 2 * size, real, 0.0)
    b1, w2, b2 = _load(at_b1, size), _load(at_w2, size), _load(at_b2, size)
    w_shift, b_shift = _load(at_shift, size), _load(at_biases, size)
    w_log, b_log = _load(at_log, size), _load(at_biases + 1, size)

    step = tl.zeros((), tl.int64)
    while step < steps:
        d_w1, d_w2 = tl.zeros((DESIGN, UNITS), tl.float32), tl.zeros((UNITS, UNITS), tl.float32)
        # These are summed over the examples only once a step, since that takes all the warps.
        wide, narrow = tl.zeros((ROWS, UNITS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        d_b1, d_b2, d_w_shift, d_w_log, d_b_shift, d_b_log = wide, wide, wide, wide, narrow, narrow
        first = network * rows + (steps_done + step) * BATCH % count
        for start in tl.range(0, BATCH, ROWS, num_stages=1):
            example = examples + (first + start + tl.arange(0, ROWS)[:, None]) * (design + 2)
            x = tl.load(example + column, column < design, 0.0)
            residual, std = tl.load(example + design), tl.load(example + design + 1)
            h1 = _relu(tl.dot(x, w1[0], input_precision="ieee") + b1[0])
            h2 = _relu(tl.dot(h1, w2[0], input_precision="ieee") + b2[0])
            shift, factor = _outputs(h2, w_shift[0], b_shift[0], w_log[0], b_log[0])

            error = std * shift - residual
            distance = tl.maximum(tl.abs(error), std * LEAST_ERROR)
            surprise = tl.minimum(distance / tl.maximum(std * factor, 1e-9), MOST_SURPRISE)
            d_shift, d_log = error * std / BATCH, (MEAN_SURPRISE - surprise) * (SPREAD_WEIGHT / BATCH)
            d_h2 = tl.where(h2 > 0, d_shift * w_shift[0] + d_log * w_log[0], 0.0)
            d_h1 = tl.where(h1 > 0, tl.dot(d_h2, tl.trans(w2[0]), input_precision="ieee"), 0.0)
            d_w1, d_b1 = tl.dot(tl.trans(x), d_h1, d_w1, input_precision="ieee"), d_b1 + d_h1
            d_w2, d_b2 = tl.dot(tl.trans(h1), d_h2, d_w2, input_precision="ieee"), d_b2 + d_h2
            d_w_shift, d_b_shift = d_w_shift + d_shift * h2, d_b_shift + d_shift
            d_w_log, d_b_log = d_w_log + d_log * h2, d_b_log + d_log

        rate, shrinkage = tl.load(rates + 2 * step), tl.load(rates + 2 * step + 1) * penalty
        w1, b1 = _adam(w1, d_w1, rate), _adam(b1, _total(d_b1), rate)
        w2, b2 = _adam(w2, d_w2, rate), _adam(b2, _total(d_b2), rate)
        w_shift, b_shift = _adam(w_shift, _total(d_w_shift), rate), _adam(b_shift, tl.sum(d_b_shift), rate)
        w_log, b_log = _adam(w_log, _total(d_w_log), rate), _adam(b_log, tl.sum(d_b_log), rate)
        norm = tl.sqrt(tl.sum(w1[0] * w1[0], 1, keep_dims=True))
        w1 = w1[0] * tl.maximum(1 - shrinkage / tl.maximum(norm, 1e-30), 0.0), w1[1], w1[2]
        step += 1

    tl.debug_barrier()  # several warps load a short vector, and one stores it
    for i in tl.static_range(3):
        tl.store(at_w1 + i * size, w1[i], real)
        tl.store(at_b1 + i * size, b1[i])
        tl.store(at_w2 + i * size, w2[i])
        tl.store(at_b2 + i * size, b2[i])
        tl.store(at_shift + i * size, w_shift[i])
        tl.store(at_log + i * size, w_log[i])
        tl.store(at_biases + i * size, b_shift[i])
        tl.store(at_biases + 1 + i * size, b_log[i])


@triton.jit(
    do_not_specialize=["cells", "draws", "features", "inputs"],
    do_not_specialize_on_alignment=["weights", "chosen", "mean", "std", "rows", "networks"],
)
def run_network(
    weights: tl.tensor,  # [networks, weights]
    chosen: tl.tensor,  # [networks, inputs] features
    mean: tl.tensor,  # [table rows, features, draws]
    std: tl.tensor,  # [table rows, features]
    rows: tl.tensor,  # [count]
    networks: tl.tensor,  # [count] rising
    outputs: tl.tensor,  # [2, count, draws]
    cells: tl.int64,  # count * draws
    draws: tl.int64,
    features: tl.int64,
    inputs: tl.int64,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """A program takes ROWS pairs of a row and a draw through each of their networks, STRIP inputs at once."""
    start = tl.program_id(0).to(tl.int64) * ROWS
    # A division of 64 bits takes a hundred instructions, so a program makes only one.
    first_place = start // draws
    offset = (start - first_place * draws).to(tl.int32) + tl.arange(0, ROWS)[:, None]
    place, draw = first_place + offset // draws.to(tl.int32), offset % draws.to(tl.int32)
    cell = start + tl.arange(0, ROWS)[:, None]
    active = cell < cells
    origin = tl.load(rows + place, active, 0) * features
    own = tl.load(networks + place, active, -1).to(tl.int32)
    network, last = tl.min(tl.where(active, own, 2**30)), tl.max(own)
    while network <= last:
        layers = weights + network * ((2 * inputs + UNITS + 4) * UNITS + 2)
        total = tl.zeros((ROWS, UNITS), tl.float32)
        first = tl.zeros((), tl.int64)
        while first < inputs:
            i = first + tl.arange(0, STRIP)
            exists = i < inputs
            at = origin + tl.load(chosen + network * inputs + i, exists, 0)[None, :]
            inside = active & exists[None, :]
            means = tl.load(mean + at * draws + draw, inside, 0.0).to(tl.float32)
            stds = tl.load(std + at, inside, 0.0).to(tl.float32)
            total = add_inputs(total, means, stds, layers, i, inputs)
            first += STRIP

        shift, factor = later_layers(total, layers, inputs)
        tl.store(outputs + cell, shift.to(tl.float64), active & (own == network))
        tl.store(outputs + cells + cell, factor.to(tl.float64), active & (own == network))
        network += 1


@triton.jit
def add_inputs(
    total: tl.tensor,  # [cells, UNITS] the first layer's sums so far
    means: tl.tensor,  # [cells, STRIP], as are the stds
    stds: tl.tensor,
    layers: tl.tensor,  # points to the network's weights
    i: tl.tensor,  # [STRIP] which of its `inputs` these are
    inputs: tl.tensor,
) -> tl.tensor:
    fans, exists = layers + i[:, None] * UNITS + tl.arange(0, UNITS)[None, :], i[:, None] < inputs
    means = _clamp(means, MOST_MEAN)
    squashed = means / (1 + 0.25 * tl.abs(means))
    total = tl.dot(squashed, tl.load(fans, exists, 0.0), total, input_precision="ieee")
    return tl.dot(2 * stds, tl.load(fans + inputs * UNITS, exists, 0.0), total, input_precision="ieee")


@triton.jit
def later_layers(total: tl.tensor, layers: tl.tensor, inputs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[cells, 1] shifts and factors, from the first layer's sums."""
    b1, w2, b2, w_shift, w_log, biases = _places(layers, 2 * inputs)
    h2 = _relu(tl.dot(_relu(total + tl.load(b1)), tl.load(w2), input_precision="ieee") + tl.load(b2))
    return _outputs(h2, tl.load(w_shift), tl.load(biases), tl.load(w_log), tl.load(biases + 1))


@triton.jit
def _places(weights: tl.tensor, design: tl.tensor) -> tl.tuple:
    """After the first matrix: its bias, the second layer, the last one's two rows, and their biases."""
    start, unit = weights + design * UNITS, tl.arange(0, UNITS)[None, :]
    w2, b2 = start + (1 + tl.arange(0, UNITS)[:, None]) * UNITS + unit, start + (1 + UNITS) * UNITS + unit
    return start + unit, w2, b2, b2 + UNITS, b2 + 2 * UNITS, start + (4 + UNITS) * UNITS


@triton.jit
def _load(at: tl.tensor, size: tl.tensor) -> tl.tuple:
    """A part of the state: some weights, and Adam's m and v for them."""
    return tl.load(at), tl.load(at + size), tl.load(at + 2 * size)


@triton.jit
def _outputs(
    h: tl.tensor, w_shift: tl.tensor, b_shift: tl.tensor, w_log: tl.tensor, b_log: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The shifts and the factors."""
    log_factor = tl.sum(h * w_log, 1, keep_dims=True) + b_log
    return tl.sum(h * w_shift, 1, keep_dims=True) + b_shift, tl.exp(_clamp(log_factor, MOST_LOG_FACTOR))


@triton.jit
def _adam(part: tl.tuple, gradient: tl.tensor, rate: tl.tensor) -> tl.tuple:
    m = BETA_1 * part[1] + (1 - BETA_1) * gradient
    v = BETA_2 * part[2] + (1 - BETA_2) * gradient * gradient
    return part[0] - rate * m / (tl.sqrt(v) + EPSILON), m, v


@triton.jit
def _total(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, 0, keep_dims=True)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # on a card, tl.maximum would turn NaN into 0


@triton.jit
def _clamp(x: tl.tensor, most: tl.constexpr) -> tl.tensor:
    return tl.where(x < -most, -most, tl.where(x > most, most, x))  # NaN stays
