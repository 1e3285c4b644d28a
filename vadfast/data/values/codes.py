"""Tells codes, such as postcodes, and the few values of a scale, from counts and amounts.

The numbers between two codes mean nothing, so such a column is filled only with values that occur.
"""

import itertools
import math

import numpy as np

from ..schema import MOST_CATEGORIES

_MOST_UNSEEN = 0.1
_LONGEST_SCALE = 12  # more evenly spaced values than this are amounts in a coarse unit
_FEW_CODES = 20
_CODE_WORDS = {"code", "fips", "plz", "postal", "postcode", "zip", "zipcode"}
_MOST_LEVELS, _CELLS_PER_LEVEL = 21, 8
_LEAST_ROWS, _SPARSEST = 10, 20  # of a running number; its range over its rows, which may be a sample
_LEAST_REPEATS = 8
_NUMBER_WORDS = {"no", "nr", "num", "number", "index", "idx", "seq", "sequence", "serial", "counter", "key"}
_ROW_WORDS = _NUMBER_WORDS | {"record", "rec", "row", "line", "case", "obs", "observation", "entry", "item"}
_ROW_WORDS |= {
    "sample",
    "order",
    "ticket",
    "invoice",
    "n",
    "s",
    "sl",
    "sno",
    "srno",
    "recno",
    "rownum",
    "seqn",
}
_ROW_WORDS |= {"rownames", "unnamed", "patient", "subject", "participant", "respondent", "customer"}
_TIME_WORDS = {"time", "day", "week", "month", "quarter", "year", "hour", "period", "step", "cycle", "frame"}


def find_codes(values: np.ndarray, words: list[str]) -> tuple[float, ...]:
    """The distinct ones of a column's observed `values`, if they are codes. `words` are those of its name."""
    codes, counts = np.unique(values, return_counts=True)
    if not 1 < len(codes) <= MOST_CATEGORIES or codes[-1] - codes[0] + 1 == len(codes):
        return ()
    if not _CODE_WORDS.intersection(words):
        # Good and Turing: the share of cells whose value is seen once is the chance of a new value.
        is_closed = (counts == 1).sum() <= min(_MOST_UNSEEN * len(values), len(codes) / 2)
        # The long tail of a count is sparse too, so only the bulk is judged.
        low, high = np.quantile(values, [0.01, 0.99], method="nearest")
        bulk = codes[(low <= codes) & (codes <= high)]
        unit = np.diff(bulk).min() if len(bulk) > _LONGEST_SCALE else 1
        if not is_closed or 2 * len(bulk) > (high - low) / unit + 1:
            return ()
    return tuple(codes.tolist())


def are_unordered(codes: tuple[float, ...], words: list[str]) -> bool:
    """Round numbers are more likely amounts, such as the middles of income bands.

    Of five unordered codes that other columns hint at, a category gets 52% right, and a number 26%.
    """
    is_named = bool(_CODE_WORDS.intersection(head_of(words)))
    return bool(codes) and (is_named or (len(codes) <= _FEW_CODES and math.gcd(*map(int, codes)) == 1))


def head_of(words: list[str]) -> list[str]:
    """The word of a name that says what it is, if any: zip_population and lines_of_code are no codes."""
    return list(itertools.takewhile(lambda word: word not in ("of", "by", "per", "in", "at"), words))[-1:]


def find_levels(values: np.ndarray) -> tuple[float, ...]:
    """The distinct ones of a column's observed fractions, if they are a few that repeat, as half stars do."""
    levels, counts = np.unique(values, return_counts=True)
    if not 1 < len(levels) <= min(_MOST_LEVELS, len(values) / _CELLS_PER_LEVEL):
        return ()
    steps = np.diff(levels) / np.diff(levels).min()
    if np.allclose(steps, steps.round()) and steps.max() < 3.5:
        # A rounded measurement thins out towards both ends, and could go on. A scale stops at one of them.
        is_scale = (
            np.array_equal(levels * 4, (levels * 4).round()) and max(counts[[0, -1]]) >= _CELLS_PER_LEVEL
        )
        every = levels[0] + np.diff(levels).min() * np.arange(steps.round().sum() + 1)
        return tuple(every.tolist()) if is_scale else ()
    return (
        tuple(levels.tolist()) if len(levels) <= _LONGEST_SCALE and counts.min() >= _CELLS_PER_LEVEL else ()
    )


def are_row_numbers(values: np.ndarray, words: list[str]) -> bool:
    """Whether a column's observed whole numbers only count its rows, in whatever order those now are."""
    is_named = _ROW_WORDS.issuperset(words) or words[-1] in _NUMBER_WORDS
    if not is_named or _TIME_WORDS.intersection(words) or len(values) < _LEAST_ROWS:
        return False
    # So dense that amounts would have repeated, of which n² / 2 pairs share one of the range's values.
    is_dense = np.ptp(values) < min(_SPARSEST, max(len(values) / (2 * _LEAST_REPEATS), 1)) * len(values)
    return len(np.unique(values)) == len(values) and bool(is_dense or (np.diff(values) > 0).all())
