"""The rules that `fit` found, to JSON and one array, and back. docs/format.md describes them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.schema import CATEGORICAL, NUMERIC, Column, Schema
from ..rules.constraints import Found, Implication, Linear


def pack_found(found: Sequence[Found]) -> tuple[np.ndarray, list[dict[str, Any]]]:
    clauses, entries = [np.empty((0, 4))], list[dict[str, Any]]()
    for rule in found:
        if isinstance(rule, Linear):
            high = rule.high if rule.high < math.inf else None
            entries.append({"columns": rule.columns, "signs": rule.signs, "low": rule.low, "high": high})
        else:
            entries.append(
                {"columns": rule.columns, "clauses": rule.clauses.shape[1], "excludes": rule.excludes}
            )
            clauses.append(rule.clauses.T)
    return np.ascontiguousarray(np.concatenate(clauses)), entries


def read_found(entries: list[dict[str, Any]], clauses: np.ndarray, schema: Schema) -> tuple[Found, ...]:
    counts = [entry.get("clauses", 0) for entry in entries]
    if clauses.dtype != np.float64 or clauses.shape != (sum(counts), 4) or min(counts, default=0) < 0:
        raise ValueError("its clauses do not match its found rules")
    found = list[Found]()
    for entry, own in zip(entries, np.split(clauses, np.cumsum(counts, dtype=int)), strict=False):
        places = list(entry["columns"])
        if len({*places} & {*schema.modelled}) != max(len(places), 2) or {*map(type, places)} != {int}:
            raise ValueError("a found rule names no column")
        columns = [schema.columns[place] for place in places]
        if "signs" in entry:
            high = math.inf if entry["high"] is None else float(entry["high"])
            found.append(
                _checked_linear(Linear(places, list(entry["signs"]), float(entry["low"]), high), columns)
            )
        else:
            found.append(
                _checked_implication(Implication(places, own.T.copy(), bool(entry["excludes"])), columns)
            )
    return tuple(found)


def _checked_linear(rule: Linear, columns: list[Column]) -> Linear:
    has_signs = len(rule.signs) == len(columns) and {*rule.signs} <= {-1, 1}
    if not (
        has_signs and -math.inf < rule.low <= rule.high and all(each.kind in NUMERIC for each in columns)
    ):
        raise ValueError("a found sum or order is not valid")
    return rule


def _checked_implication(rule: Implication, columns: list[Column]) -> Implication:
    is_valid = rule.clauses.size > 0 and bool((rule.clauses[0, 1:] > rule.clauses[1, :-1]).all())
    for column, (low, high) in zip(columns, rule.clauses.reshape(2, 2, -1), strict=True):
        is_valid &= bool((low <= high).all()) and not column.is_key
        if column.kind in CATEGORICAL:
            is_valid &= {*low, *high} <= {*range(len(column.categories))}
    if not is_valid:
        raise ValueError("a found implication names no value or category")
    return rule
