"""What the fill's kernels share: their tile, their tables of constants, and some float64 arithmetic.

A table is float64 [fields, entries], with the fields of a named tuple. An entry is a column or a feature.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, STRIP, WARPS = tl.constexpr(32), tl.constexpr(32), 8  # a tile is ROWS rows, STRIP columns at a time
# Of a thread. These kernels mostly wait for memory, so more programs at once are worth a few spills.
MOST_REGISTERS = 128
INF = tl.constexpr(math.inf)
_MOST_SIZE = tl.constexpr(1e150)  # whose square is finite
_WHOLE = tl.constexpr(2.0**52)  # from here on, float64 has no fractions


def table_of(fields: Sequence[Tensor]) -> Tensor:
    return torch.stack([field.double() for field in fields])


@triton.jit
def read_table(table: tl.tensor, entry: tl.tensor, entries: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields, each with the shape of `entry`. The last entry stands in for those beyond it."""
    own = table + tl.minimum(entry, entries - 1)
    fields = (tl.load(own),)
    for i in tl.static_range(1, FIELDS):
        fields += (tl.load(own + i * entries),)  # type: ignore[assignment]
    return fields


@triton.jit
def own_rows(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[ROWS] the program's rows, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, row < rows


@triton.jit
def count_in_row(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    x = tl.where(x < low, low, x)  # NaN stays
    return tl.where(x > high, high, x)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest whole number, with halves to the even one, and never to -0."""
    shift = tl.where(x < 0, -_WHOLE, _WHOLE).to(tl.float64)
    return tl.where(tl.abs(x) < _WHOLE, (x + shift) - shift, x)


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """From the nearer end, as in torch, so that weights of 0 and 1 are exact."""
    span = end - start
    return tl.where(weight < 0.5, start + weight * span, end - span * (1 - weight))


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    size = tl.where(size > _MOST_SIZE, _MOST_SIZE, size)
    result = tl.log(size + tl.sqrt(size * size + 1))
    return tl.where(x < 0, -result, result)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return 0.5 * (tl.exp(x) - tl.exp(-x))


@triton.jit
def softmax_scale(
    logits: tl.tensor,  # [ROWS, 1] pointers to the first
    classes: tl.tensor,
    is_read: tl.tensor,  # [ROWS, 1]; the other rows have logits of 0
) -> tuple[tl.tensor, tl.tensor]:
    """[ROWS, 1] the largest logit, and the sum of the odds against it. A NaN reaches that sum."""
    top, mass = tl.full((ROWS, 1), -INF, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, classes, STRIP):
        logit = load_logits(logits, first + tl.arange(0, STRIP)[None, :], classes, is_read)
        higher = tl.maximum(top, tl.max(logit, 1, keep_dims=True))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logit - higher), 1, keep_dims=True)
        top = higher
    return top, mass


@triton.jit
def load_logits(logits: tl.tensor, label: tl.tensor, classes: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    return tl.where(label < classes, tl.load(logits + label, is_read & (label < classes), 0.0), -INF)
