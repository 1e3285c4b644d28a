"""Matrix products on tensor cores, with each float32 factor taken as the sum of two parts.

One part alone would round a mean by a good share of the least noise allowed. Two parts in bfloat16 keep 16
bits of a factor. Two in tf32 keep 21, and take twice the time and the shared memory.
"""

import triton
import triton.language as tl

from .maths import INTERPRETED

# Triton's interpreter has no arithmetic in bfloat16.
PART = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)

_SPLIT_A_PAIR = tl.constexpr("""{
    .reg .b32 both, first, second;
    cvt.rn.bf16x2.f32 both, $3, $2;
    shl.b32 first, both, 16;
    and.b32 second, both, 0xFFFF0000;
    sub.f32 first, $2, first;
    sub.f32 second, $3, second;
    cvt.rn.bf16x2.f32 $1, second, first;
    mov.b32 $0, both;
}""")


@triton.constexpr_function
def has_bfloat16() -> bool:
    """Of the card that a kernel is being compiled for."""
    return bool(INTERPRETED) or tl.target_info.cuda_capability_geq(8, 0)


@triton.jit
def split(x: tl.tensor) -> tl.tuple:
    """The high part, which is x rounded to nearest, and the low part.

    If the assembly were marked as pure, Triton would compute x again for each product that takes it.
    """
    if INTERPRETED:
        parts = _rounded(x, 16), tl.where(x == x, _rounded(x - _rounded(x, 16), 16), x)
    else:
        parts = tl.inline_asm_elementwise(
            _SPLIT_A_PAIR, "=r,=r,r,r", [x], (tl.bfloat16, tl.bfloat16), is_pure=False, pack=2
        )
    return parts


@triton.jit
def beside(x: tl.tensor, result: tl.tensor) -> tl.tensor:
    """x itself, moved to the threads that hold the `result` of a product.

    Triton would otherwise move each value that it derives from x alone.
    """
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, result], tl.float32, False, 1)
    return x


@triton.jit
def product(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + left @ right. The product of the low parts is no larger than their rounding."""
    total = tl.dot(left[1], right[0], total)
    total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total)


@triton.jit
def precise_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """As `product`, but in tf32 and from whole factors. Triton's own "tf32x3" takes more instructions."""
    high_left, high_right = _rounded(left, 13), _rounded(right, 13)
    total = tl.dot(left - high_left, high_right, total, input_precision="tf32")
    total = tl.dot(high_left, right - high_right, total, input_precision="tf32")
    return tl.dot(high_left, high_right, total, input_precision="tf32")


@triton.jit
def _rounded(x: tl.tensor, SPARE_BITS: tl.constexpr) -> tl.tensor:
    """To nearest. The carry can turn NaN into 0, but it then lives on in the rest."""
    bits = (x.to(tl.uint32, bitcast=True) + (1 << (SPARE_BITS - 1))) >> SPARE_BITS << SPARE_BITS
    return bits.to(tl.float32, bitcast=True)
