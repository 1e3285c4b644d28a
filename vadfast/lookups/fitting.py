"""Chooses a model's group-bys on some rows, and then makes their levels from all."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.interrupts import stop_if_asked
from ..kernels.threads import in_parallel
from .levels import Design, Levels, Rows, merged, published, summarise
from .lookup import GRADES, Lookup, Lookups
from .search import PROBES, Search
from .weights import Blend, with_exact_grades, with_odds

_SEARCH_ROWS, _SEARCH_CELLS = 32_768, 1 << 22
_JUDGED_ROWS, _JUDGED_CELLS, _HIDDEN = 16_384, 1 << 19, 0.125
_COMPARED = 4  # one in so many judged rows is also predicted without the group-bys


class Rest(NamedTuple):
    """The rest of the model. Its errors are by column."""

    is_class: np.ndarray
    errors: np.ndarray  # the RMSE, or the rate of wrong classes; NaN for a column that needs no help
    keys: list[int]
    bounds: np.ndarray  # [2, columns]
    determines: Callable[[np.ndarray], np.ndarray]  # from rows to the cells that it knows for sure
    # From rows, and the same with some cells hidden, to each column's part of the expectation.
    expect: Callable[[Tensor, Tensor], list[np.ndarray]]


def choose_lookups(rows: Rows, rest: Rest, random: np.random.Generator) -> tuple[Lookups, np.ndarray]:
    """They have the levels of `rows`. Also returns the factor by which they cut each column's error."""
    values, columns = rows.values, rows.values.shape[1]
    sample = random.permutation(len(values))[: min(_SEARCH_ROWS, _SEARCH_CELLS // columns)]
    is_determined = rest.determines(values[sample[:PROBES]])
    search = Search(
        values[sample], rest.is_class, rest.errors, rest.keys, is_determined, len(sample) / len(values)
    )
    designs = search.designs()
    if not designs:
        return Lookups(), np.ones(columns)

    judged = sample[-min(_JUDGED_ROWS, _JUDGED_CELLS // columns) :]
    whole, without = values[judged], values.copy(order="F")
    without[judged] = shown = np.where(random.random(whole.shape) < _HIDDEN, np.nan, whole)

    def tried(design: Design) -> Lookup:
        stop_if_asked()
        levels = published(
            design,
            summarise(design, rows._replace(values=without)),
            rest.bounds,
            np.ones(len(design.targets), bool),
        )
        is_exact = np.zeros((len(design.targets), GRADES), bool)
        return Lookup(design, levels, is_exact, np.zeros((len(design.columns), GRADES)))

    lookups = [each for each in in_parallel(tried, designs) if len(each.levels.hashes)]
    lookups = with_exact_grades(lookups, whole, shown, ~rest.determines(shown))
    lookups = [
        each
        for each in (_published(each, each.levels, rest.bounds) for each in lookups)
        if len(each.levels.hashes)
    ]
    known = Lookups(tuple(lookups)).fill(torch.from_numpy(shown)).numpy()
    expectations = rest.expect(torch.from_numpy(whole), torch.from_numpy(known))
    truth = np.where(np.isnan(known), whole, np.nan)
    targets = sorted({column for each in lookups for column in each.design.columns})
    blends = {column: Blend(truth[:, column], expectations[column]) for column in targets}
    lookups = with_odds(lookups, known, blends)

    left = _left_by_exact_fills(rest, whole, shown, truth, expectations)
    for column, blend in blends.items():
        hidden = np.isnan(shown[:, column]) & ~np.isnan(whole[:, column])
        left[column] *= (
            blend.share_left * (np.count_nonzero(~np.isnan(truth[:, column])) + 1) / (hidden.sum() + 1)
        )
    factors = np.where(rest.is_class, left, np.sqrt(left))
    return Lookups(tuple(filter(None, map(_pruned, lookups)))), factors


def _left_by_exact_fills(
    rest: Rest, whole: np.ndarray, shown: np.ndarray, truth: np.ndarray, after: list[np.ndarray]
) -> np.ndarray:
    """[columns] the share of the squared error that is left `after` other cells of the row are filled."""
    rows = slice(math.ceil(len(whole) / _COMPARED))
    if np.array_equal(np.isnan(truth), np.isnan(whole) | ~np.isnan(shown)):
        return np.ones(len(after))
    before = rest.expect(torch.from_numpy(whole[rows]), torch.from_numpy(shown[rows]))
    old, new = (
        np.array([Blend(cells[rows], own[rows]).loss for cells, own in zip(truth.T, each, strict=True)])
        for each in (before, after)
    )
    return np.divide(new, old, out=np.ones_like(old), where=new < old)


def _published(lookup: Lookup, levels: Levels, bounds: np.ndarray) -> Lookup:
    return replace(lookup, levels=published(lookup.design, levels, bounds, lookup.is_constant))


def _pruned(lookup: Lookup) -> Lookup | None:
    """To the targets that it serves, and with no levels."""
    design, size = lookup.design, len(lookup.design.targets)
    is_used = lookup.odds.max(1) > 0
    votes = is_used[:size] | is_used[size:].any()  # a source is predicted from all the targets
    if not (kept := lookup.is_exact.any(1) | votes).any():
        return None
    design = replace(design, slopes=design.slopes * votes[:, None]).subset(kept)
    odds = np.concatenate([lookup.odds[:size][kept], lookup.odds[size:]])
    return Lookup(design, lookup.levels.take(np.arange(0)), lookup.is_exact[kept], odds)


def with_rows(lookups: Lookups, batches: Iterable[Rows], bounds: np.ndarray, ranks: Ranks) -> Lookups:
    """With these rows added to their levels. Only published levels leave a rank."""
    if not lookups.each:
        return lookups
    found: list[list[Levels]] = [[] for _ in lookups.each]
    for rows in batches:
        rows = rows._replace(values=np.asfortranarray(rows.values))

        def add(index: int, rows: Rows = rows) -> None:
            stop_if_asked()
            design, parts = lookups.each[index].design, found[index]
            parts.append(summarise(design, rows))
            # Merging only parts of like size keeps the work near linear in the rows.
            while len(parts) > 1 and 2 * len(parts[-1].hashes) > len(parts[-2].hashes):
                parts[-2:] = [merged(design, parts[-2:])]

        in_parallel(add, range(len(found)))
    result = []
    for lookup, parts in zip(lookups.each, found, strict=True):
        parts += [lookup.levels] * bool(len(lookup.levels.hashes))
        own = _published(lookup, merged(lookup.design, parts) if len(parts) > 1 else parts[0], bounds)
        if ranks.count > 1:
            own = _published(lookup, merged(lookup.design, ranks.gather(own.levels)), bounds)
        result.append(own)
    return Lookups(tuple(each for each in result if len(each.levels.hashes)))
