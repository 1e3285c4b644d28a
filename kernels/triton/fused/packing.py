"""Lays an MLP's weights out in the padded blocks that the fused kernels read.

Each block is a matrix [inputs, outputs] and then its bias:

    the first layer       [LATENTS, WIDTH]
    each further layer    [WIDTH, WIDTH]
    each head             [WIDTH + LATENTS, HEAD], with the skip's weights last

A head is up to HEAD neighbouring outputs. Those of the means come first. Those of the logits follow, each
with whole categorical columns, and those of the raw stds come last. Where the stds do not depend on z, their
heads have only a bias.
"""

import functools
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...decoder import Mlp
from ..plan import NOISES

HEAD = tl.constexpr(32)
MOST_LATENTS, MOST_WIDTH, MOST_DEPTH = 64, 128, 3
MOST_NEWTON_LATENTS = 32  # with more, a row's curvature no longer fits in the registers of one warp
MOST_MODE_WIDTH = 64  # with more, `find_modes` spills four times as much, and takes a minute to compile
_LEAST_LATENTS, _LEAST_WIDTH = 16, 64  # so that all narrow decoders of one depth share their binaries
_NO_WEIGHT = -1


class Padded(NamedTuple):
    """The sizes that are compiled in."""

    latents: int
    width: int
    depth: int


class Sizes(NamedTuple):
    latents: tl.int32
    columns: tl.int32
    categoricals: tl.int32
    outputs: tl.int32
    noise: tl.int32
    silu: tl.int32
    mean_heads: tl.int32
    located_heads: tl.int32  # of the means and the logits
    weights: tl.int32  # with the padding


class Packing(NamedTuple):
    """`layout` has the `Sizes`, and then three lists, each of which closes with its end.

    They give the first output of each located head, the first categorical column of each, and the first
    output of each categorical column.
    """

    padded: Padded
    located_heads: int
    layout: Tensor  # int32
    sources: Tensor  # int32 [packed weights] where each is among the decoder's, or _NO_WEIGHT


def padded_latents(decoder: Mlp) -> int:
    return int(max(triton.next_power_of_2(decoder.latent_dim), _LEAST_LATENTS))


def padded_sizes(decoder: Mlp) -> Padded | None:
    """None if the fused kernels do not cover the decoder."""
    if not decoder.hidden or max(decoder.classes, default=0) > HEAD.value:
        return None
    latents = padded_latents(decoder)
    width = max(triton.next_power_of_2(max(decoder.hidden)), _LEAST_WIDTH)
    fits = latents <= MOST_LATENTS and width <= MOST_WIDTH and len(decoder.hidden) <= MOST_DEPTH
    return Padded(latents, width, len(decoder.hidden)) if fits else None


def packing_of(decoder: Mlp) -> Packing:
    """It depends on the decoder's shape, and not on its weights."""
    shape = decoder.latent_dim, tuple(decoder.hidden), decoder.columns, tuple(decoder.classes)
    return _packing(*shape, decoder.noise, decoder.activation, decoder.skip, decoder.weights.device)


@functools.lru_cache(maxsize=64)
def _packing(
    latents: int,
    hidden: tuple[int, ...],
    columns: int,
    classes: tuple[int, ...],
    noise: str,
    activation: str,
    skip: bool,
    device: torch.device,
) -> Packing:
    empty = torch.empty(columns, device="cpu")
    options = {"noise": noise, "activation": activation, "skip": skip, "classes": classes}
    decoder = Mlp(latent_dim=latents, hidden=hidden, floor=empty, limits=empty, weights=empty, **options)  # type: ignore[arg-type]
    padded = padded_sizes(decoder)
    assert padded is not None

    first_outputs = list(accumulate(classes, initial=columns))  # of each categorical column
    mean_starts, first_categoricals = list(range(0, columns, HEAD.value)), _first_in_heads(classes)
    head_starts = mean_starts + [first_outputs[first] for first in first_categoricals]
    sources = _sources(decoder, padded, head_starts)

    sizes = Sizes(
        *(latents, columns, len(classes), decoder.outputs, NOISES.index(noise), activation == "silu"),
        *(len(mean_starts), len(head_starts) - 1, len(sources)),
    )
    layout = [*sizes, *head_starts, *[0] * len(mean_starts), *first_categoricals, *first_outputs]
    tables = torch.tensor(layout, device="cpu"), sources
    return Packing(padded, sizes.located_heads, *(each.to(device, torch.int32) for each in tables))


def _first_in_heads(classes: tuple[int, ...]) -> list[int]:
    """The first categorical column of each head of logits, and then the number of columns."""
    firsts, room = [], 0
    for column, count in enumerate(classes):
        if count > room:
            firsts.append(column)
            room = HEAD.value
        room -= count
    return [*firsts, len(classes)]


def _sources(decoder: Mlp, padded: Padded, head_starts: list[int]) -> Tensor:
    """The packed weights of a decoder whose weights are their own positions."""
    positions, located = torch.arange(decoder.size(), device="cpu"), head_starts[-1]
    *inner, (last, last_bias) = decoder.layers(positions)
    blocks = []
    for layer, (matrix, bias) in enumerate(inner):
        blocks.append(_pad(matrix.T, padded.width if layer else padded.latents, padded.width))
        blocks.append(_pad(bias[None], 1, padded.width))

    def add_head(matrix: Tensor, bias: Tensor) -> None:
        of_hidden, of_latents = matrix.T.tensor_split([decoder.hidden[-1]])
        blocks.append(_pad(of_hidden, padded.width, HEAD.value))
        blocks.append(_pad(of_latents, padded.latents, HEAD.value))
        blocks.append(_pad(bias[None], 1, HEAD.value))

    for start, end in pairwise(head_starts):
        add_head(last[start:end], last_bias[start:end])
    raw_stds = last_bias[located:] if decoder.noise == "cell" else decoder.raw_stds(positions)
    for start in range(0, decoder.columns, HEAD.value):
        add_head(last[located:][start : start + HEAD.value], raw_stds[start : start + HEAD.value])
    return torch.cat(blocks)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    block = matrix.new_full((rows, columns), _NO_WEIGHT)
    block[: matrix.shape[0], : matrix.shape[1]] = matrix
    return block.flatten()
