"""The random numbers of a cell that must be drawn anew within its rules."""

import triton
import triton.language as tl

from ..residuals import normal_quantile, polynomial
from ..tables import clamp, is_finite

# The fit of Numerical Recipes to the complementary error function, highest power first. It is right to a
# relative 1.2e-7 everywhere.
_ERFC = tl.constexpr(
    (
        *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
        *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
    )
)


@triton.jit
def uniform(key: tl.tensor, position: tl.tensor, use: tl.tensor) -> tl.tensor:
    """float64 [CELLS] as `Truncation._uniform`."""
    bits = _mixed(_mixed(key.to(tl.uint64), position), use)
    return ((bits >> 12).to(tl.float64) + 0.5) / 2.0**52


@triton.jit
def _mixed(bits: tl.tensor, part: tl.tensor) -> tl.tensor:
    bits += part.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def truncated_normal(low: tl.tensor, high: tl.tensor, chance: tl.tensor) -> tl.tensor:
    """As in kernels/randomness.py."""
    is_mirrored = low + high > 0  # the lower tail is the one that floats can hold
    low, high = tl.where(is_mirrored, -high, low), tl.where(is_mirrored, -low, high)
    first, last = _log_mass_below(low), _log_mass_below(high)
    log_share = tl.log(chance + (1 - chance) * tl.exp(first - last))  # of the mass below `high`
    exact = normal_quantile(tl.exp(last + log_share))
    # So far out that the mass underflows, the tail is exponential.
    quantile = clamp(tl.where(is_finite(exact), exact, high - log_share / high), low, high)
    return tl.where(is_mirrored, -quantile, quantile)


@triton.jit
def _log_mass_below(x: tl.tensor) -> tl.tensor:
    """Of a standard normal."""
    t = 1 / (1 + tl.abs(x) * 8**-0.5)
    log_tail = tl.log(t / 2) - x * x / 2 + polynomial(t, _ERFC, 10)
    return tl.where(x < 0, log_tail, tl.log(1 - tl.exp(log_tail)))
