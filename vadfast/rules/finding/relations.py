"""The search for all the rules between columns, and their check against further rows."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ...data.ranks import Ranks
from ...data.schema import Schema
from ..constraints import Found, Implication, Linear
from ..operations import Array
from ..solver import in_rows
from .implications import find_implications
from .orders import find_orders
from .sums import find_sums


def find_relations(
    rows: Array, sequence: Array, schema: Schema, totals: Iterable[tuple[int, list[int]]]
) -> list[Found]:
    """From rows in random order. `totals` are for `find_sums`. They and the rules go by places in X.

    `sequence` has each row's place in the table's own order. Rows with one key are neighbours too.
    """
    sequences = [sequence, *(np.lexsort((sequence, rows[:, key])).argsort() for key in schema.keys)]
    varies = np.fmin.reduce(rows) < np.fmax.reduce(rows)
    columns = [schema.column_at(index) for index in range(rows.shape[1])]
    used = [i for i, each in enumerate(columns) if varies[i] and not (each.is_key or each.period)]
    x, columns = np.asfortranarray(rows[:, used]), [columns[index] for index in used]
    places, numeric = [schema.modelled[index] for index in used], sum(i < len(schema.numeric) for i in used)
    at = {place: index for index, place in enumerate(places[:numeric])}
    candidates = (
        (at[total], [at[each] for each in parts if each in at]) for total, parts in totals if total in at
    )
    with np.errstate(all="ignore"):
        sums = find_sums(x[:, :numeric], candidates)
        orders = find_orders(x[:, :numeric], columns[:numeric], sequences) if numeric > 1 else []
        linear = [*sums, *(each for each in orders if not _follows(each, sums, x))]
        related = {
            frozenset(pair) for each in (*sums, *orders) for pair in itertools.combinations(each.columns, 2)
        }
        found: list[Found] = [*linear, *find_implications(x, columns, sequences, related)]
    return [replace(rule, columns=[places[index] for index in rule.columns]) for rule in found]


def confirmed(
    found: Sequence[Found], chunks: Iterable[Array], schema: Schema, ranks: Ranks
) -> tuple[Found, ...]:
    """Without the rules, or the clauses, that a row of any rank breaks."""
    if not found:
        return ()
    rules, broken = [in_rows(rule, schema) for rule in found], set[tuple[int, int]]()
    for rows in chunks:
        for index, rule in enumerate(rules):
            clauses = rule.broken_clauses(rows) if isinstance(rule, Implication) else rule.broken(rows) - 1
            broken.update((index, clause) for clause in np.unique(clauses[clauses >= 0]).tolist())
    broken, kept = set().union(*ranks.gather(broken)), list[Found]()
    for index, rule in enumerate(found):
        if not isinstance(rule, Implication):
            kept += [rule] * ((index, 0) not in broken)
        elif holding := [each for each in range(rule.clauses.shape[1]) if (index, each) not in broken]:
            kept.append(replace(rule, clauses=rule.clauses[:, holding]))
    return tuple(kept)


def _follows(order: Linear, sums: list[Linear], x: Array) -> bool:
    """Whether it only says that a part is at most its total, where no part is negative."""
    high, low = order.columns
    for rule in sums:
        signs = dict(zip(rule.columns, rule.signs, strict=True))
        is_total = signs.get(high) == 1 and rule.signs.count(1) == 1 and rule.low <= 0 <= rule.high
        if is_total and low in signs and not (x[:, rule.columns] < 0).any():
            return True
    return False
