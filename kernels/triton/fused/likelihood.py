"""A tile's outputs against its rows of data, a head at a time, as likelihood.py defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..likelihood import INF, gaussian, read_noise
from ..maths import exp, log, reciprocal
from ..plan import CELL
from ..products import beside
from .mlp import LANES, Network, head_bias, head_outputs, pull_head
from .packing import HEAD


class Data(NamedTuple):
    cells: tl.tensor  # [LANES, 1] pointers to the rows of x
    active: tl.tensor  # [LANES, 1]; the other lanes have only gaps
    floor: tl.tensor
    limits: tl.tensor


@triton.jit
def score(
    values: tl.tuple,  # as `forward` gives them
    data: Data,
    network: Network,
    held: tl.tensor,  # [LANES, 1] pointers to raw stds that replace those of the cells, or None
    GRADIENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """[LANES] log-likelihoods, and their gradients by z and by the last hidden layer, for `backward`."""
    sizes, total = network.sizes, tl.zeros((LANES,), tl.float32)
    pulled = tl.zeros(values[0][0].shape, tl.float32), tl.zeros(values[1][0].shape, tl.float32)
    for head in tl.range(sizes.mean_heads, disable_licm=True):
        column, std_head = head * HEAD + tl.arange(0, HEAD)[None, :], sizes.located_heads + head
        exists = column < sizes.columns
        x = tl.load(data.cells + column, data.active & exists, float("nan"))
        mean = head_outputs(values, network, head)
        if sizes.noise != CELL:
            raw = head_bias(values, network, std_head)
        elif held is None:
            raw = head_outputs(values, network, std_head)
        else:
            raw = tl.load(held + column, data.active & exists, 0.0)
        noise = read_noise(data.floor, data.limits, column, sizes.columns, sizes.noise)
        cell = gaussian(beside(x, mean), mean, beside(raw, mean), noise)
        total += tl.sum(cell.log_lik, 1)
        if GRADIENTS:
            pulled = pull_head(pulled, cell.d_mean, values, network, head)

    for head in tl.range(sizes.mean_heads, sizes.located_heads, disable_licm=True):
        log_lik, d_logits = _categoricals(head_outputs(values, network, head), data, network, head)
        total += log_lik
        if GRADIENTS:
            pulled = pull_head(pulled, d_logits, values, network, head)
    return total, pulled


@triton.jit
def _categoricals(
    logits: tl.tensor, data: Data, network: Network, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[LANES] log-likelihoods of a head's categorical columns, and their gradients by its `logits`."""
    output = tl.load(network.head_starts + head) + tl.arange(0, HEAD)[None, :]
    terms, gradient = tl.zeros((LANES, HEAD), tl.float32), tl.zeros((LANES, HEAD), tl.float32)
    first, end = tl.load(network.first_categoricals + head), tl.load(network.first_categoricals + head + 1)
    for categorical in tl.range(first, end, disable_licm=True):
        label = output - tl.load(network.first_outputs + categorical)
        is_own = (label >= 0) & (output < tl.load(network.first_outputs + categorical + 1))
        code = tl.load(data.cells + network.sizes.columns + categorical, data.active, float("nan"))
        own = tl.where(is_own, logits, -INF)
        own -= tl.max(own, 1, keep_dims=True)
        odds = exp(own)
        mass = tl.sum(odds, 1, keep_dims=True)
        chosen = code == label.to(tl.float32)
        terms = tl.where(chosen, own - log(mass), terms)
        gradient = tl.where(
            is_own & (code == code), chosen.to(tl.float32) - odds * reciprocal(mass), gradient
        )
    return tl.sum(terms, 1), gradient
