"""The user's rules: when a question is asked, what a cell equals, and what bounds it."""

import graphlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..data.bounds import read_bounds
from ..data.schema import CATEGORICAL, Name, Schema, bare_key, listed
from . import operations as op
from .expressions import TRUE, Node, apply, at_most, chain, constant, rounded
from .formulas import Formula, Partial, with_existence
from .operations import Array
from .parser import as_condition, column_at, parse, why_unusable

SIDES = ("low", "high")
_KINDS = ("derived", *SIDES, "where")  # in the order in which a column's rules are applied
_DATE_OR_CLOCK = re.compile(r"\s*(\d{4}-\d\d-\d\d|\d\d?:\d\d)")
_EXACT = 1e-11  # of a cell's size, or of its column's spread
_ROUNDED = 0.02  # of a column's spread; an observed BMI is not its weight over its squared height exactly
# A row of the list that a model saves: the kind of rule, the place of its column, and its expression.
Statement = tuple[str, int, str]


@dataclass(frozen=True, eq=False)
class Rule:
    kind: str  # "where", "derived", "low" or "high"
    target: int  # the place in a row of the column that it governs
    expression: Node  # for a categorical target, a derived one gives class numbers
    text: str


@dataclass(frozen=True, eq=False)
class Rules:
    """Rows are float64, in the user's units."""

    schema: Schema
    statements: tuple[Statement, ...] = ()
    rules: list[Rule] = field(init=False)  # each after the rules of the columns that it reads

    def __post_init__(self) -> None:
        rules = [self._compiled(*statement) for statement in self.statements]
        graph = graphlib.TopologicalSorter[int]()
        for rule in rules:
            graph.add(rule.target, *rule.expression.columns)
        try:
            turns = {column: turn for turn, column in enumerate(graph.static_order())}
        except graphlib.CycleError as error:
            circle = " -> ".join(repr(self.name(column)) for column in error.args[1])
            raise ValueError(f"the rules form a cycle, {circle}; state each relation once") from None
        rules.sort(key=lambda rule: (turns[rule.target], _KINDS.index(rule.kind)))
        object.__setattr__(self, "rules", rules)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def name(self, column: int) -> Name:
        return self.schema.column_at(column).name

    def targets(self, *kinds: str) -> list[int]:
        return sorted({rule.target for rule in self.rules if rule.kind in kinds})

    @cached_property
    def columns(self) -> list[int]:
        """All that the rules govern or read."""
        return sorted({column for rule in self.rules for column in (rule.target, *rule.expression.columns)})

    @cached_property
    def condition_columns(self) -> list[int]:
        """Those that decide whether a question is asked."""
        return sorted(
            {column for rule in self.rules if rule.kind == "where" for column in rule.expression.columns}
        )

    @cached_property
    def optional(self) -> list[int]:
        """The columns that are asked only under a condition."""
        return self.targets("where")

    def applied(self, rows: Array, gaps: Array) -> Array:
        """The rows with their derived `gaps` computed, and those emptied that were not asked."""
        rows = rows.copy() if self.rules else rows
        for rule in self.rules:
            cells = rows[:, rule.target]
            if rule.kind == "where":
                cells[gaps[:, rule.target] & (rule.expression(rows) != 1)] = math.nan
            elif rule.kind == "derived":
                value = rounded(rule.expression, self.schema.column_at(rule.target).spacing)(rows)
                np.copyto(
                    cells, np.where(np.isfinite(value), value + 0.0, math.nan), where=gaps[:, rule.target]
                )
        return rows

    def determined(self, rows: Array) -> Array:
        """The rows with the derived cells that their observed ones give, and NaN in all other gaps."""
        return self.applied(rows, np.isnan(rows)) if self.targets("derived") else rows

    @cached_property
    def partial_columns(self) -> dict[int, Partial]:
        """Those that are optional or derived, as `with_existence` takes them."""
        columns: dict[int, Partial] = {}
        for rule in self.rules:
            cell, observed = Node(column=rule.target), Node(column=rule.target, is_flag=True)
            exists, value = with_existence(rule.expression, columns)
            if rule.kind == "derived":
                value = rounded(value, self.schema.column_at(rule.target).spacing)
                exists = exists if exists is TRUE else apply(op.OR, observed, exists)
                columns[rule.target] = exists, Node(op.CHOICE, (observed, cell, value))
            elif rule.kind == "where":
                is_computable, cell = columns.get(rule.target, (TRUE, cell))
                is_asked = chain(op.AND, is_computable, exists, value)
                columns[rule.target] = apply(op.OR, observed, is_asked), cell
        return columns

    def formulas(self, spreads: Array, allows_rounding: bool) -> list[Formula]:
        """One for each rule. An observed cell may differ from its formula only if this `allows_rounding`."""
        return [self._formula(rule, spreads[rule.target], allows_rounding) for rule in self.rules]

    def title(self, rule: Rule) -> str:
        what = {"where": "condition for", "derived": "formula for", "low": "lower bound of"}
        return f"the {what.get(rule.kind, 'upper bound of')} {self.name(rule.target)!r}"

    def _formula(self, rule: Rule, spread: float, allows_rounding: bool) -> Formula:
        exists, value = with_existence(rule.expression, self.partial_columns)
        cell, is_gap = Node(column=rule.target), apply(op.NOT, Node(column=rule.target, is_flag=True))
        if rule.kind == "where":
            return Formula(apply(op.OR, is_gap, apply(op.AND, exists, value)))
        if rule.kind in SIDES:
            has_cell, cell = self.partial_columns.get(rule.target, (TRUE, cell))
            holds = at_most(value, cell) if rule.kind == "low" else at_most(cell, value)
            applies = apply(op.AND, exists, has_cell)
            return Formula(holds if applies is TRUE else apply(op.OR, apply(op.NOT, applies), holds))
        column, difference = self.schema.column_at(rule.target), apply(op.SUBTRACT, cell, value)
        rounding = 0 if column.kind in CATEGORICAL else column.spacing / 2 or _ROUNDED * spread
        slack = apply(op.MULTIPLY, constant(_EXACT), apply(op.ABS, cell))
        slack = apply(op.ADD, slack, constant(_EXACT * spread + rounding * allows_rounding))
        holds = apply(op.AND, exists, at_most(apply(op.ABS, difference), slack))
        return Formula(apply(op.OR, is_gap, holds), difference)

    def _compiled(self, kind: str, place: int, text: str) -> Rule:
        schema, column = self.schema, self.schema.columns[place]
        argument = f"{'bounds' if kind in SIDES else kind}[{column.name!r}]"
        if reason := why_unusable(column):
            raise ValueError(f"{argument} is for a column that {reason}")
        target = schema.modelled.index(place)
        expression, own = parse(text, schema, argument), column_at(target, schema)
        if kind == "where":
            return Rule(kind, target, as_condition(expression, argument).node, text)
        if kind not in ("derived", *SIDES) or (kind in SIDES and column.kind in CATEGORICAL):
            raise ValueError(f"{argument} is not a rule for a column of the kind {column.kind!r}")
        if (expression.type == "text") != (own.type == "text"):
            raise ValueError(f"{argument} gives a {expression.type}, but the column holds a {own.type}")
        if column.kind not in CATEGORICAL:
            return Rule(kind, target, expression.node, text)
        known = set(map(bare_key, column.categories))
        if own.type == "text" and (
            strange := [each for each in expression.labels if bare_key(each) not in known]
        ):
            raise ValueError(
                f"{argument} can give {listed(strange)}, but the categories are "
                f"{listed(list(column.categories))}"
            )
        return Rule(kind, target, Node(op.class_of(own.node.constant[:-1]), (expression.node,)), text)


def split_bounds(bounds: Any) -> tuple[Any, dict[tuple[str, Any], str]]:
    """`bounds` with None for each side that is an expression, and those expressions by side and column."""
    if not isinstance(bounds, Mapping):
        return bounds, {}
    constant, expressions = dict(bounds), dict[tuple[str, Any], str]()
    for name, pair in bounds.items():
        if isinstance(pair, tuple | list) and len(pair) == 2:
            own = {side: end for side, end in zip(SIDES, pair, strict=True) if _is_expression(end)}
            constant[name] = tuple(
                None if side in own else end for side, end in zip(SIDES, pair, strict=True)
            )
            expressions |= {(side, name): end for side, end in own.items()}
    return constant, expressions


def _is_expression(end: Any) -> bool:
    try:
        float(end)
    except ValueError:
        return isinstance(end, str) and not _DATE_OR_CLOCK.match(end)
    except (TypeError, RuntimeError):
        pass
    return False


def read_rules(schema: Schema, where: Any, derived: Any, bounds: Any) -> Rules:
    """A constant bound on a derived column is a rule too, since it binds the columns behind it."""
    constant, expressions = split_bounds(bounds)
    statements: list[Statement] = [
        (side, schema.place(name, "bounds"), end) for (side, name), end in expressions.items()
    ]
    for kind, given in (("where", where), ("derived", derived)):
        statements += [(kind, schema.place(name, kind), text) for name, text in (given or {}).items()]
    computed = {place for kind, place, _ in statements if kind == "derived"}
    for side, ends in zip(SIDES, read_bounds(constant, schema).tolist(), strict=True):
        own = zip(schema.numeric, ends, strict=True)
        statements += [
            (side, place, repr(end)) for place, end in own if place in computed and math.isfinite(end)
        ]
    rules = Rules(schema, tuple(sorted(statements, key=lambda statement: statement[:2])))
    for rule in rules.rules:
        _check_zones(rule, schema)
    return rules


def _check_zones(rule: Rule, schema: Schema) -> None:
    """A datetime counts by its own clock, so a difference between two zones would be hours off."""
    compared = {*rule.expression.columns, *[rule.target] * (rule.kind != "where")}
    if len(zones := {schema.column_at(column).zone for column in compared} - {""}) > 1:
        raise ValueError(
            f"the rule for {schema.column_at(rule.target).name!r} mixes the time zones "
            f"{listed(sorted(zones))}; convert its columns to one"
        )
