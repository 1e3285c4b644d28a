"""Tells whole numbers that are codes, such as postcodes, from counts and amounts.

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
    # Only the name's head counts, since zip_population and lines_of_code are amounts.
    head = list(itertools.takewhile(lambda word: word not in ("of", "by", "per", "in"), words))[-1:]
    is_named = bool(_CODE_WORDS.intersection(head))
    return bool(codes) and (is_named or (len(codes) <= _FEW_CODES and math.gcd(*map(int, codes)) == 1))
