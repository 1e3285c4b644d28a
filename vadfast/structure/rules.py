"""Rules between the columns of a row: when a question is asked, what a cell equals, and what bounds it."""

import graphlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..data.bounds import read_bounds
from ..data.notices import terms, warn
from ..data.schema import CATEGORICAL, Name, Schema, bare_key, listed
from .expressions import Expression, as_condition, column_at, parse

SIDES = ("low", "high")
_DATE_OR_CLOCK = re.compile(r"\s*(\d{4}-\d\d-\d\d|\d\d?:\d\d)")
# A row of the list that a model saves: the kind of rule, the place of its column, and its expression. The
# kind "after" has another column's place instead. It is a lower bound that `fit` found between timestamps.
Statement = tuple[str, int, str | int]


@dataclass(frozen=True, eq=False)
class Rule:
    kind: str  # "where", "derived", "low" or "high"
    target: int  # the place in a row of the column that it governs
    expression: Expression  # for a categorical target, a derived one gives class numbers
    is_stated: bool = True


@dataclass(frozen=True, eq=False)
class Rules:
    """Rows are float64 on the CPU, in the user's units."""

    schema: Schema
    statements: tuple[Statement, ...] = ()
    rules: list[Rule] = field(init=False)  # each after the rules of the columns that it reads

    def __post_init__(self) -> None:
        rules = [self._compiled(*statement) for statement in self.statements]
        rules += [_inputs_exist(rule) for rule in rules if rule.kind == "derived"]
        graph = graphlib.TopologicalSorter[int]()
        for rule in rules:
            graph.add(rule.target, *sorted(rule.expression.columns))
        try:
            turns = {column: turn for turn, column in enumerate(graph.static_order())}
        except graphlib.CycleError as error:
            circle = " -> ".join(repr(self.name(column)) for column in error.args[1])
            raise ValueError(f"the rules form a cycle, {circle}; state each relation once") from None
        steps = ("derived", *SIDES, "where")
        object.__setattr__(
            self, "rules", sorted(rules, key=lambda rule: (turns[rule.target], steps.index(rule.kind)))
        )

    def __bool__(self) -> bool:
        return bool(self.rules)

    def name(self, column: int) -> Name:
        return self.schema.columns[self.schema.modelled[column]].name

    def targets(self, *kinds: str) -> list[int]:
        return sorted({rule.target for rule in self.rules if rule.kind in kinds})

    @cached_property
    def columns(self) -> list[int]:
        """All that the rules govern or read."""
        return sorted({column for rule in self.rules for column in (rule.target, *rule.expression.columns)})

    @cached_property
    def optional(self) -> list[int]:
        """The columns that are asked only under a condition."""
        return sorted({rule.target for rule in self.rules if rule.kind == "where" and rule.is_stated})

    @cached_property
    def spacings(self) -> Tensor:
        return torch.tensor(
            [self.schema.columns[place].spacing for place in self.schema.modelled], dtype=torch.float64
        )

    def applied(self, rows: Tensor, gaps: Tensor, rounded: bool = True) -> Tensor:
        """The rows with each rule imposed on its own column's `gaps`."""
        rows = rows.clone()
        for rule in self.rules:
            value, cells = rule.expression(rows), rows[:, rule.target]
            if rounded and rule.kind != "where" and (spacing := float(self.spacings[rule.target])):
                rounding = {"derived": torch.round, "low": torch.ceil, "high": torch.floor}[rule.kind]
                value = rounding(value / spacing) * spacing + 0.0
            if rule.kind == "where":
                value = cells.where(value == 1, math.nan)
            elif rule.kind == "derived":
                value = value.where(value.isfinite(), math.nan)
            else:
                value = value.where(
                    (cells < value if rule.kind == "low" else cells > value) & value.isfinite(), cells
                )
            rows[:, rule.target] = value.where(gaps[:, rule.target], cells)
        return rows

    def determined(self, rows: Tensor) -> Tensor:
        """The rows with the derived cells that their observed ones give, and NaN in all other gaps."""
        return self.applied(rows, rows.isnan()) if self.targets("derived") else rows

    def excess(self, rows: Tensor, complete: bool = True) -> Tensor:
        """[rows, rules] by how much each is broken, or 0. A condition or a class is off by 1.

        In a `complete` row, a condition is still undecided only if it reads a question that was not asked.
        """
        amounts = []
        for rule in self.rules:
            value, cells = rule.expression(rows), rows[:, rule.target]
            if rule.kind == "where":
                amount = 1 - (value.nan_to_num(0) if complete else value) + 0 * cells
            elif rule.target >= len(self.schema.numeric):
                amount = (cells - value).abs().clamp(max=1)
            else:
                amount = (cells - value).clamp(
                    *{"low": (None, 0), "high": (0, None)}.get(rule.kind, (-math.inf, None))
                )
            amounts.append(amount.nan_to_num(0, 0, 0))
        return torch.stack(amounts, dim=1)

    def warn_if_broken(self, counts: Tensor) -> None:
        """`counts` [rules] are of the rows whose observed cells break each."""
        titles = {
            "where": "the condition for",
            "derived": "the formula for",
            "low": "the lower bound of",
            "high": "the upper bound of",
        }
        found = [
            f"{count:,} break{'s' * (count == 1)} {titles[rule.kind]} {self.name(rule.target)!r}"
            for rule, count in zip(self.rules, counts.tolist(), strict=True)
            if count and rule.is_stated
        ]
        if found:
            warn(f"observed cells of {terms().table} break rules, and are kept: {'; '.join(found)}")

    def _compiled(self, kind: str, place: int, text: str | int) -> Rule:
        schema, column = self.schema, self.schema.columns[place]
        argument = f"{'bounds' if kind in SIDES else kind}[{column.name!r}]"
        if column.kind in ("passthrough", "key"):
            what = "a key; make it a category" if column.is_key else "a passed-through column; give it a kind"
            raise ValueError(f"{argument} is for {what} with {terms().kinds_usage}")
        target = schema.modelled.index(place)
        if kind == "after":
            return Rule("low", target, column_at(schema.modelled.index(int(text)), schema), is_stated=False)
        expression, own = parse(text, schema, argument), column_at(target, schema)
        if kind == "where":
            return Rule(kind, target, as_condition(expression, argument))
        if kind not in ("derived", *SIDES) or (kind in SIDES and column.kind in CATEGORICAL):
            raise ValueError(f"{argument} is not a rule for a column of the kind {column.kind!r}")
        if (expression.type == "text") != (own.type == "text"):
            raise ValueError(f"{argument} gives a {expression.type}, but the column holds a {own.type}")
        if column.kind not in CATEGORICAL:
            return Rule(kind, target, expression)
        known = set(map(bare_key, column.categories))
        if own.type == "text" and (
            strange := [each for each in expression.labels if bare_key(each) not in known]
        ):
            raise ValueError(
                f"{argument} can give {listed(strange)}, but the categories are "
                f"{listed(list(column.categories))}"
            )
        classes = torch.arange(len(column.categories), dtype=torch.float64)
        values, order = own(classes[:, None].expand(-1, target + 1)).sort()

        def as_class(rows: Tensor) -> Tensor:
            value = expression(rows).contiguous()
            nearest = torch.searchsorted(values, value).clamp_(max=len(values) - 1)
            return classes[order[nearest]].where(values[nearest] == value, math.nan)

        return Rule(kind, target, Expression(as_class, columns=expression.columns))


def _inputs_exist(derived: Rule) -> Rule:
    """Where a derived cell is observed, its formula has a value, so the questions in it were asked."""
    formula = derived.expression
    return Rule(
        "where",
        derived.target,
        Expression(lambda rows: 1 + 0 * formula(rows), "condition", formula.columns),
        False,
    )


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
    return Rules(schema, tuple(sorted(statements, key=lambda statement: statement[:2])))
