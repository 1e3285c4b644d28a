"""Functions that take a GPU one instruction, where Triton's own take from four to twenty.

They are right to a few of float32's roundings, and flush subnormal numbers to zero. The errors of `log`,
`cos` and `sin` are absolute, and not relative to a small result. The interpreter uses NumPy's functions.
"""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # from TRITON_INTERPRET, as each kernel is defined
_LOG_2 = tl.constexpr(math.log(2))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if INTERPRETED else _instruction("ex2.approx.ftz.f32 $0, $1;", x * (1 / _LOG_2))


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x) if INTERPRETED else _LOG_2 * _instruction("lg2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1.0 / x if INTERPRETED else _instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if INTERPRETED else _instruction("sqrt.approx.ftz.f32 $0, $1;", x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    """For x between -pi and pi, as is `sin`."""
    return tl.cos(x) if INTERPRETED else _instruction("cos.approx.ftz.f32 $0, $1;", x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if INTERPRETED else _instruction("sin.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _instruction(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r", [x], tl.float32, is_pure=True, pack=1)
