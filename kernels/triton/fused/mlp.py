"""A tile's passes through the packed MLP. Every activation is [LANES, its padded width]."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..mlp import activate
from ..plan import read
from ..products import product, split
from .packing import HEAD, Sizes

# Rows in a tile. With 64, products become `wgmma` on Hopper, and these kernels then give wrong results.
LANES = tl.constexpr(32)
PACK_BLOCK = tl.constexpr(512)
_SIZES = tl.constexpr(len(Sizes._fields))


class Network(NamedTuple):
    sizes: Sizes
    high: tl.tensor  # points to the high parts of the packed weights
    low: tl.tensor
    whole: tl.tensor
    heads: tl.tensor  # where the first head starts among them
    head_starts: tl.tensor  # these point to the lists of `Packing.layout`
    first_categoricals: tl.tensor
    first_outputs: tl.tensor


@triton.jit(do_not_specialize=["weights", "count"])
def pack_weights(weights: tl.tensor, sources: tl.tensor, packed: tl.tensor, count: tl.int32) -> None:
    """`packed` is [4, count]: the high parts, the low ones, and in the rest the weights in float32."""
    index = tl.program_id(0) * PACK_BLOCK + tl.arange(0, PACK_BLOCK)
    source = tl.load(sources + index, index < count, -1)
    whole = tl.load(weights + source, source >= 0, 0.0)
    high, low = split(whole)
    tl.store((packed + 2 * count).to(tl.pointer_type(tl.float32)) + index, whole, index < count)
    tl.store(packed + index, high, index < count)
    tl.store(packed + count + index, low, index < count)


@triton.jit
def read_network(
    packed: tl.tensor, layout: tl.tensor, LATENTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> Network:
    sizes = Sizes(*read(layout, _SIZES, tl.int32))
    low = packed + packed_weights(sizes)
    whole = (low + packed_weights(sizes)).to(tl.pointer_type(tl.float32))
    heads = tl.full((), layer_start(DEPTH, LATENTS, WIDTH), tl.int32)
    lists, length = layout + _SIZES, sizes.located_heads + 1
    return Network(sizes, packed, low, whole, heads, lists, lists + length, lists + 2 * length)


@triton.jit
def packed_weights(sizes: Sizes) -> tl.tensor:
    return sizes.weights // HEAD * HEAD  # the same number, which the compiler now knows to be aligned


@triton.jit
def forward(
    z: tl.tensor, network: Network, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The parts of z and of each hidden layer's values, and each of those layers' slopes."""
    values, slopes = (split(z),), ()
    for layer in tl.static_range(DEPTH):
        at = layer_start(layer, z.shape[1], WIDTH)
        start = bias(network, at + values[layer][0].shape[1] * WIDTH, WIDTH)
        out = product(values[layer], matrix(network, at, values[layer][0].shape[1], WIDTH), start)
        value, slope = activate(out, network.sizes.silu)
        values += (split(value),)  # type: ignore[assignment]
        slopes += (slope,)  # type: ignore[assignment]
    return values, slopes


@triton.jit
def backward(pulled: tl.tuple, slopes: tl.tuple, network: Network) -> tl.tensor:
    """The gradient of z, from what the heads `pulled`."""
    through_skip, gradient = pulled
    LATENTS: tl.constexpr = through_skip.shape[1]
    WIDTH: tl.constexpr = gradient.shape[1]
    for layer in tl.static_range(len(slopes) - 1, 0, -1):
        weights = _transposed(network, layer_start(layer, LATENTS, WIDTH), WIDTH, WIDTH)
        gradient = product(split(gradient * slopes[layer]), weights, tl.zeros_like(gradient))
    return product(split(gradient * slopes[0]), _transposed(network, 0, LATENTS, WIDTH), through_skip)


@triton.jit
def head_outputs(values: tl.tuple, network: Network, head: tl.tensor) -> tl.tensor:
    """[LANES, HEAD]"""
    of_hidden, of_latents, _ = head_blocks(values, network, head)
    z, hidden = values[0], values[len(values) - 1]
    out = product(z, matrix(network, of_latents, z[0].shape[1], HEAD), head_bias(values, network, head))
    return product(hidden, matrix(network, of_hidden, hidden[0].shape[1], HEAD), out)


@triton.jit
def head_bias(values: tl.tuple, network: Network, head: tl.tensor) -> tl.tensor:
    return bias(network, head_blocks(values, network, head)[2], HEAD)


@triton.jit
def pull_head(
    pulled: tl.tuple, gradient: tl.tensor, values: tl.tuple, network: Network, head: tl.tensor
) -> tl.tuple:
    """Adds a head's share to `pulled`, which is the gradients of z and of the last hidden layer."""
    of_hidden, of_latents, _ = head_blocks(values, network, head)
    parts = split(gradient)
    d_z = product(parts, _transposed(network, of_latents, pulled[0].shape[1], HEAD), pulled[0])
    return d_z, product(parts, _transposed(network, of_hidden, pulled[1].shape[1], HEAD), pulled[1])


@triton.jit
def layer_start(LAYER: tl.constexpr, LATENTS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return 0 if LAYER == 0 else (LATENTS + 1) * WIDTH + (LAYER - 1) * (WIDTH + 1) * WIDTH


@triton.jit
def head_blocks(values: tl.tuple, network: Network, head: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where a head's weights on the last hidden layer start, its weights on z, and its bias."""
    LATENTS: tl.constexpr = values[0][0].shape[1]
    WIDTH: tl.constexpr = values[1][0].shape[1]
    first = network.heads + head * ((WIDTH + LATENTS + 1) * HEAD)
    return first, first + WIDTH * HEAD, first + (WIDTH + LATENTS) * HEAD


@triton.jit
def matrix(network: Network, at: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tuple:
    place = at + tl.arange(0, INPUTS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    return tl.load(network.high + place), tl.load(network.low + place)


@triton.jit
def bias(network: Network, at: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """[LANES, OUTPUTS]: the same line of the packed weights in each lane."""
    return tl.broadcast_to(tl.load(network.whole + at + tl.arange(0, OUTPUTS)[None, :]), (LANES, OUTPUTS))


@triton.jit
def _transposed(network: Network, at: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tuple:
    place = at + tl.arange(0, OUTPUTS)[:, None] + tl.arange(0, INPUTS)[None, :] * OUTPUTS
    return tl.load(network.high + place), tl.load(network.low + place)
