"""What an expression does to its inputs: to values, to intervals of them, and back from a result's interval.

Values are float64 arrays. True is 1, and NaN is unknown. An interval holds every value still possible.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray
Interval = tuple[Any, Any]  # the lows and the highs, as arrays or scalars

WHOLE: Interval = (-np.inf, np.inf)
_EQUAL = 1e-14  # of their size; numbers so close differ only by the rounding of arithmetic
_STRICT = 1e-12  # likewise, the step by which `<` leaves its bound
_DAY = 86400


class Operation(NamedTuple):
    name: str  # by which the engine knows it
    value: Callable[..., Array]
    forward: Callable[..., Interval]  # from the inputs' intervals to the result's
    # From the interval that the result must lie in, and the inputs' own, to those that they must lie in.
    backward: Callable[..., tuple[Interval, ...]]
    table: Any = ()  # the numbers that it was made with


def above(x: Any) -> Any:
    return x + (np.abs(x) * _STRICT + 1e-300)


def below(x: Any) -> Any:
    return -above(-x)


def _only(where: Any, interval: Interval) -> Interval:
    return np.where(where, interval[0], -np.inf), np.where(where, interval[1], np.inf)


def _holds_zero(x: Interval) -> Any:
    return (x[0] <= 0) & (x[1] >= 0)


def _corners(function: Callable[..., Array], a: Interval, b: Interval) -> Interval:
    """A corner such as 0 * inf is NaN, and its neighbours hold what it might be."""
    p, q, r, s = (function(x, y) for x in a for y in b)
    return np.fmin(np.fmin(p, q), np.fmin(r, s)), np.fmax(np.fmax(p, q), np.fmax(r, s))


def _sum(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def _difference(a: Interval, b: Interval) -> Interval:
    return a[0] - b[1], a[1] - b[0]


def _product(a: Interval, b: Interval) -> Interval:
    return _corners(np.multiply, a, b)


def _quotient(a: Interval, b: Interval) -> Interval:
    ends = b[0] + 0.0, -(0.0 - b[1])  # an end at 0 takes the sign of the interval's inside
    return _only((b[0] >= 0) | (b[1] <= 0), _corners(np.divide, a, ends))


def _factor(product: Interval, other: Interval) -> Interval:
    return _only(~(_holds_zero(product) & _holds_zero(other)), _quotient(product, other))


def _rising(name: str, function: Callable[[Any], Any], inverse: Callable[[Interval], Interval]) -> Operation:
    return Operation(name, function, lambda x: (function(x[0]), function(x[1])), lambda z, _: (inverse(z),))


def _invertible(name: str, function: Callable[[Any], Any], inverse: Callable[[Any], Any]) -> Operation:
    return _rising(name, function, lambda z: _only_finite(z, (inverse(z[0]), inverse(z[1]))))


def _only_finite(z: Interval, x: Interval) -> Interval:
    """An open side asks nothing of the input, not even that the function be defined there."""
    return np.where(z[0] > -np.inf, x[0], -np.inf), x[1]


def _whole(z: Interval) -> Interval:
    return np.ceil(z[0] - 1e-9), np.floor(z[1] + 1e-9)


def _stepped(name: str, function: Callable[[Any], Any], start: float) -> Operation:
    """It gives the whole number n from `n + start` on."""
    return _rising(name, function, lambda z: _sum(_whole(z), (start, start + 1)))


def _year(seconds: Any) -> Any:
    days = np.floor(np.nan_to_num(seconds) / _DAY).clip(-1e9, 1e9).astype(np.int64).astype("M8[D]")
    return np.where(np.isfinite(seconds), days.astype("M8[Y]").astype(np.int64) + 1970.0, seconds)


def _new_year(year: Any) -> Any:
    years = (np.nan_to_num(year).clip(-1e6, 1e6) - 1970).astype(np.int64).astype("M8[Y]")
    return np.where(np.isfinite(year), years.astype("M8[D]").astype(float) * _DAY, year)


def rising_power(exponent: float) -> Operation:
    """The exponent is above 0. If it is even, the base is not negative."""
    power = _invertible(
        "rising_power", lambda x: x**exponent, lambda z: np.copysign(np.abs(z) ** (1 / exponent), z)
    )
    return power._replace(table=exponent)


def _power_forward(a: Interval, b: Interval) -> Interval:
    return _only((a[0] >= 0) | ((a[0] == a[1]) & (b[0] == b[1])), _corners(np.power, a, b))


def _abs_forward(x: Interval) -> Interval:
    return np.maximum(np.maximum(x[0], -x[1]), 0), np.maximum(-x[0], x[1])


def _abs_backward(z: Interval, x: Interval) -> tuple[Interval]:
    return ((np.where(x[0] > -z[0], z[0], -z[1]), np.where(x[1] < z[0], -z[0], z[1])),)


def _min_backward(z: Interval, a: Interval, b: Interval) -> tuple[Interval, ...]:
    return tuple((z[0], np.where(other[0] > z[1], z[1], np.inf)) for other in (b, a))


def _max_backward(z: Interval, a: Interval, b: Interval) -> tuple[Interval, ...]:
    return tuple((np.where(other[1] < z[0], z[0], -np.inf), z[1]) for other in (b, a))


def _compared(test: Callable[..., Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b))


def _less_backward(z: Interval, a: Interval, b: Interval) -> tuple[Interval, ...]:
    is_true, is_false = z[0] > 0, z[1] < 1
    return (
        (np.where(is_false, b[0], -np.inf), np.where(is_true, below(b[1]), np.inf)),
        (np.where(is_true, above(a[0]), -np.inf), np.where(is_false, a[1], np.inf)),
    )


def _are_equal(a: Any, b: Any) -> Any:
    return (a == b) | (np.abs(a - b) <= _EQUAL * np.minimum(np.abs(a), np.abs(b)))


def _equal_forward(a: Interval, b: Interval) -> Interval:
    low, high = np.maximum(a[0], b[0]), np.minimum(a[1], b[1])
    is_possible = (low <= high) | _are_equal(low, high)
    return 1.0 * (is_possible & (a[0] == a[1]) & (b[0] == b[1])), 1.0 * is_possible


def _equal_backward(z: Interval, a: Interval, b: Interval) -> tuple[Interval, ...]:
    def given(own: Interval, other: Interval) -> Interval:
        low, high = _only(z[0] > 0, other)
        is_excluded = (z[1] < 1) & (other[0] == other[1])
        return (
            np.where(is_excluded & (own[0] == other[0]), above(own[0]), low),
            np.where(is_excluded & (own[1] == other[0]), below(own[1]), high),
        )

    return given(a, b), given(b, a)


def _choice_forward(test: Interval, a: Interval, b: Interval) -> Interval:
    either = np.minimum(a[0], b[0]), np.maximum(a[1], b[1])
    low, high = (np.where(test[0] > 0, a[i], np.where(test[1] < 1, b[i], either[i])) for i in (0, 1))
    return low, high


def _choice_backward(z: Interval, test: Interval, a: Interval, b: Interval) -> tuple[Interval, ...]:
    not_a, not_b = ((each[1] < z[0]) | (each[0] > z[1]) for each in (a, b))
    is_a, is_b = (test[0] > 0) | not_b, (test[1] < 1) | not_a
    return (1.0 * not_b, 1.0 - not_a), _only(is_a, z), _only(is_b, z)


def by_class(table: Array) -> Operation:
    """From a class number to its entry. The table has one more at its end, for an unknown class."""
    entries, classes = table[:-1], np.arange(len(table) - 1)

    def forward(x: Interval) -> Interval:
        low, high = (entries[end.astype(int)] for end in x)
        unsure = np.flatnonzero(x[0] < x[1])
        possible = np.where(
            (x[0][unsure, None] <= classes) & (classes <= x[1][unsure, None]), entries, np.nan
        )
        low[unsure], high[unsure] = np.fmin.reduce(possible, 1), np.fmax.reduce(possible, 1)
        return low, high

    def backward(z: Interval, x: Interval) -> tuple[Interval]:
        low, high, unsure = x[0].copy(), x[1].copy(), np.flatnonzero(x[0] < x[1])
        least, most, first, last = (np.broadcast_to(end, low.shape)[unsure, None] for end in (*z, *x))
        slack = 1e-9 * np.minimum(np.abs(entries), 1)  # what is left of a sum has been rounded
        fits = (least <= entries + slack) & (entries - slack <= most) & (first <= classes) & (classes <= last)
        low[unsure], high[unsure] = fits.argmax(1), classes[-1] - fits[:, ::-1].argmax(1)
        return ((low, high),)

    return Operation(
        "by_class", lambda x: table[np.nan_to_num(x, nan=-1).astype(int)], forward, backward, table
    )


def class_of(entries: Array) -> Operation:
    """The inverse of `by_class`."""
    order, last = entries.argsort(), len(entries) - 1

    def value(x: Array) -> Array:
        nearest = order[np.searchsorted(entries[order], x).clip(max=last)]
        return np.where(entries[nearest] == x, nearest, np.nan)

    def forward(x: Interval) -> Interval:
        found = np.where(x[0] == x[1], value(x[0]), np.nan)
        return np.fmax(found, 0), np.fmin(found, last)

    def backward(z: Interval, _: Interval) -> tuple[Interval]:
        low, high = np.clip(z, 0, last).astype(int)
        return (_only(low == high, (entries[low], entries[low])),)

    return Operation("class_of", value, forward, backward, entries)


ADD = Operation("add", np.add, _sum, lambda z, a, b: (_difference(z, b), _difference(z, a)))
SUBTRACT = Operation("subtract", np.subtract, _difference, lambda z, a, b: (_sum(z, b), _difference(a, z)))
MULTIPLY = Operation("multiply", np.multiply, _product, lambda z, a, b: (_factor(z, b), _factor(z, a)))
DIVIDE = Operation("divide", np.divide, _quotient, lambda z, a, b: (_product(z, b), _factor(a, z)))
POWER = Operation("power", np.power, _power_forward, lambda *_: (WHOLE, WHOLE))
ABS = Operation("abs", np.abs, _abs_forward, _abs_backward)
SQRT = _invertible("sqrt", np.sqrt, lambda z: z * np.abs(z))
LOG = _invertible("log", np.log, np.exp)
LOG10 = _invertible("log10", np.log10, lambda z: 10.0**z)
EXP = _invertible("exp", np.exp, np.log)
FLOOR = _stepped("floor", np.floor, 0)
ROUND = _stepped("round", np.rint, -0.5)
CEIL = _stepped("ceil", np.ceil, -1)
YEAR = _rising("year", _year, lambda z: (_new_year(_whole(z)[0]), below(_new_year(_whole(z)[1] + 1))))
MIN = Operation(
    "min", np.minimum, lambda a, b: (np.minimum(a[0], b[0]), np.minimum(a[1], b[1])), _min_backward
)
MAX = Operation(
    "max", np.maximum, lambda a, b: (np.maximum(a[0], b[0]), np.maximum(a[1], b[1])), _max_backward
)
LESS = Operation(
    "less", _compared(np.less), lambda a, b: (1.0 * (a[1] < b[0]), 1.0 * (a[0] < b[1])), _less_backward
)
EQUAL = Operation("equal", _compared(_are_equal), _equal_forward, _equal_backward)
NOT = Operation("not", lambda x: 1 - x, lambda x: (1 - x[1], 1 - x[0]), lambda z, _: ((1 - z[1], 1 - z[0]),))
# As in SQL, one side can decide these although the other is unknown.
AND = MIN._replace(name="and", value=lambda a, b: np.where((a == 0) | (b == 0), 0, np.minimum(a, b)))
OR = MAX._replace(name="or", value=lambda a, b: np.where((a == 1) | (b == 1), 1, np.maximum(a, b)))
CHOICE = Operation(
    "choice", lambda test, a, b: np.where(test == 1, a, b) + 0 * test, _choice_forward, _choice_backward
)
