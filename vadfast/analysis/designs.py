"""The terms of each model: those of its formula, and the other columns that predict it."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..data.schema import CATEGORICAL
from ..rules.expressions import Node
from ..rules.formulas import with_existence
from ..rules.parser import as_condition, parse
from ..rules.rules import Rules
from .formula import Factor, Formula
from .gibbs import Rows
from .models import Array, Design, Input

MOST_TERMS, _MOST_LEVELS, _MOST_OTHER_LEVELS = 500, 100, 16
_MOST_OTHERS, _ROWS_PER_OTHER = 24, 20
_LEAST_GAIN = 2.0  # in deviance, for a further column to be taken, on top of twice the log of their number
_SCREENED_CELLS = 1 << 22
_TAIL = 0.002  # of a further column, which is cut off

Terms = list[tuple[Input, ...]]


def node_of(source: str | int, rules: Rules, is_event: bool = False) -> Node:
    """A derived gap is computed from the columns behind it, so that those are drawn to suit the analysis."""
    if isinstance(source, int):
        return with_existence(Node(column=source), rules.partial_columns)[1]
    expression = parse(source, rules.schema, "analysis")
    return with_existence(
        (as_condition(expression, "analysis") if is_event else expression).node, rules.partial_columns
    )[1]


def design_of(terms: Terms, rules: Rules, rows: Rows, event: str = "") -> Design:
    """Without the terms that do not vary in these rows."""
    nodes = {each.source: node_of(each.source, rules) for term in terms for each in term}
    raw = matrix(Design(tuple(terms), nodes, np.zeros(len(terms)), np.ones(len(terms))), rows)[:, 1:]
    raw = np.ma.masked_invalid(raw)
    centres, spreads = raw.mean(0).filled(0), raw.std(0).filled(0)
    kept = np.flatnonzero(spreads > 1e-12 * np.abs(centres))
    nodes = {each.source: nodes[each.source] for index in kept for each in terms[index]}
    nodes |= {event: node_of(event, rules, is_event=True)} if event else {}
    return Design(tuple(terms[index] for index in kept), nodes, centres[kept], spreads[kept])


@np.errstate(all="ignore")
def matrix(design: Design, rows: Rows, chosen: Array | None = None) -> Array:
    """[rows, 1 + terms]"""
    chosen = np.arange(len(rows.values)) if chosen is None else chosen
    return np.column_stack([np.ones(len(chosen)), *design.values(rows.cells(chosen))])


def formula_terms(formula: Formula, rules: Rules, rows: Rows) -> Terms:
    def inputs(factor: Factor) -> list[Input]:
        if not factor.is_class:
            return [Input(factor.text)]
        levels = _levels(node_of(factor.text, rules).evaluate(rows.cells(np.arange(len(rows.values)))))
        if len(levels) > _MOST_LEVELS:
            raise ValueError(
                f"analysis {formula.text!r} has {factor.text} with {len(levels):,} classes, and the limit is "
                f"{_MOST_LEVELS}; name it in groups instead"
            )
        return [Input(factor.text, level) for level in levels[1:]]

    by_factor = {factor: inputs(factor) for term in formula.terms for factor in term}
    if (
        count := sum(math.prod(len(by_factor[each]) for each in term) for term in formula.terms)
    ) > MOST_TERMS:
        raise ValueError(
            f"analysis {formula.text!r} has {count:,} coefficients, and the limit is {MOST_TERMS}"
        )
    return [
        each for term in formula.terms for each in itertools.product(*(by_factor[f] for f in sorted(term)))
    ]


def main_effects(columns: Iterable[int], rules: Rules, rows: Rows) -> Terms:
    terms, schema = Terms(), rules.schema
    for column in columns:
        cells = rows.values[:, column]
        if column < len(schema.modelled) and schema.column_at(column).kind in CATEGORICAL:
            terms += [(Input(column, level),) for level in _levels(cells)[1:_MOST_OTHER_LEVELS]]
        elif column not in schema.keys and not np.isnan(cells).any():
            terms.append((Input(column, None, *_rounded_ends(cells)),))
    return terms


def with_others(
    terms: Terms, others: Terms, targets: Array, chosen: Array, rules: Rules, rows: Rows
) -> Terms:
    """With those `others` that forward selection takes for `targets` [chosen rows, outputs]."""
    some = slice(None, None, len(chosen) * (len(terms) + len(others)) // _SCREENED_CELLS + 1)
    design, base = design_of(others, rules, rows), matrix(design_of(terms, rules, rows), rows, chosen[some])
    x, targets = np.nan_to_num(matrix(design, rows, chosen[some])[:, 1:], posinf=0, neginf=0), targets[some]
    basis = np.linalg.qr(np.nan_to_num(base, posinf=0, neginf=0))[0]
    x, targets = (each - basis @ (basis.T @ each) for each in (x, targets))
    taken, least = list(terms), _LEAST_GAIN + 2 * math.log(max(x.shape[1] / _MOST_OTHERS, 1))
    for _ in range(min(_MOST_OTHERS, len(x) // _ROWS_PER_OTHER, x.shape[1])):
        sizes = (x**2).sum(0)
        shares = ((targets.T @ x) ** 2 / ((targets**2).sum(0)[:, None] + 1e-300)).max(0) / (
            sizes + 1e-6 * len(x)
        )
        if len(x) * shares[best := shares.argmax()] < least:
            break
        direction = x[:, best] / np.sqrt(sizes[best])
        x, targets = (each - np.outer(direction, direction @ each) for each in (x, targets))
        taken.append(design.terms[best])
    return taken


def _levels(cells: Array) -> Sequence[float]:
    """The commonest first."""
    values, counts = np.unique(cells[np.isfinite(cells)], return_counts=True)
    return values[(-counts).argsort(kind="stable")].tolist()


def _rounded_ends(cells: Array) -> tuple[float, float]:
    """A little beyond all but the extremes, so that one wild cell cannot rule a slope."""
    low, high = np.quantile(cells, [_TAIL, 1 - _TAIL])
    margin = (high - low) or np.ptp(cells)
    return float(low - margin), float(high + margin)
