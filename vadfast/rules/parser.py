"""The language of rules: a small part of Python, which is parsed and never run."""

import ast
import hashlib
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial

import numpy as np

from ..data.notices import terms
from ..data.schema import CATEGORICAL, Column, Label, Schema, bare_key, listed
from . import operations as op
from .clocks import to_clock, to_instant
from .expressions import Node, apply, at_most, chain, constant, table

_MOST_LETTERS, _MOST_TERMS, _MOST_LEVELS = 10_000, 1000, 50
_DAY = 86400
QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


def _floor_divide(a: Node, b: Node) -> Node:
    return apply(op.FLOOR, apply(op.DIVIDE, a, b))


def _power(base: Node, exponent: Node) -> Node:
    """With a constant exponent it is made of rising functions, which the solver can invert."""
    if exponent.inputs or exponent.column is not None or not 0 < (size := abs(exponent.constant)) < math.inf:
        return apply(op.POWER, base, exponent)
    power = apply(op.rising_power(size), base if size % 2 else apply(op.ABS, base))
    return power if exponent.constant > 0 else apply(op.DIVIDE, constant(1), power)


def _round(x: Node, digits: Node | None = None) -> Node:
    scale = apply(op.POWER, constant(10), digits or constant(0))
    return apply(op.DIVIDE, apply(op.ROUND, apply(op.MULTIPLY, x, scale)), scale)


def _unequal(a: Node, b: Node) -> Node:
    return apply(op.NOT, apply(op.EQUAL, a, b))


_ARITHMETIC: dict[type, Callable[[Node, Node], Node]] = {
    ast.Add: partial(apply, op.ADD),
    ast.Sub: partial(apply, op.SUBTRACT),
    ast.Mult: partial(apply, op.MULTIPLY),
    ast.Div: partial(apply, op.DIVIDE),
    ast.FloorDiv: _floor_divide,
    ast.Mod: lambda a, b: apply(op.SUBTRACT, a, apply(op.MULTIPLY, b, _floor_divide(a, b))),
    ast.Pow: _power,
}
_EQUALITIES: dict[type, Callable[[Node, Node], Node]] = {
    ast.Eq: partial(apply, op.EQUAL),
    ast.NotEq: _unequal,
}
_COMPARISONS: dict[type, Callable[[Node, Node], Node]] = _EQUALITIES | {
    ast.Lt: partial(apply, op.LESS),
    ast.LtE: at_most,
    ast.Gt: lambda a, b: apply(op.LESS, b, a),
    ast.GtE: lambda a, b: at_most(b, a),
}
# Each has the least and the most arguments that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Node], int, float]] = {
    **{
        name: (partial(apply, getattr(op, name.upper())), 1, 1)
        for name in ("abs", "sqrt", "log", "log10", "exp", "floor", "ceil")
    },
    "log1p": (lambda x: apply(op.LOG, apply(op.ADD, x, constant(1))), 1, 1),
    "round": (_round, 1, 2),
    "min": (partial(chain, op.MIN), 2, math.inf),
    "max": (partial(chain, op.MAX), 2, math.inf),
    "year": (partial(apply, op.YEAR), 1, 1),
    "days": (partial(apply, op.MULTIPLY, constant(_DAY)), 1, 1),
    "hours": (partial(apply, op.MULTIPLY, constant(3600)), 1, 1),
    "minutes": (partial(apply, op.MULTIPLY, constant(60)), 1, 1),
}


@dataclass(frozen=True, eq=False)
class Expression:
    node: Node
    type: str = "number"  # or "condition", "date" or "text"
    labels: tuple[Label, ...] = ()  # the texts that it can give
    literal: Label | None = None  # a constant, as it was written
    zone: str = ""  # of a date, if it has times of day by a zone's clock


def parse(text: object, schema: Schema, argument: str) -> Expression:
    """`argument` says where the text came from, for errors. A column's bare name needs no backticks."""
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be an expression in a string, such as 'age >= 18', not {text!r}")
    if len(text) > _MOST_LETTERS:
        raise ValueError(f"{argument} is longer than the limit of {_MOST_LETTERS:,} characters")
    parser = _Parser(schema, argument)
    if text in schema.kinds:
        return parser.column(text)
    try:
        return parser.visit(ast.parse(f"({QUOTED.sub(parser.unquoted, text)}\n)", mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        if isinstance(error, RecursionError | MemoryError) or "too many nested" in str(error):
            raise parser.too_large() from None
        raise ValueError(
            f"{argument} cannot be read as an expression: {text[:200]!r}. Write it as in Python, with == for "
            "equality, and put a column's name in `backticks` if it has spaces or signs"
        ) from error


def column_at(index: int, schema: Schema) -> Expression:
    """A category whose labels are all numbers is a number, whether or not its file had them as text."""
    column, cell = schema.columns[schema.modelled[index]], Node(column=index)
    if column.kind not in CATEGORICAL:
        type = "date" if column.storage.startswith(("date", "timestamp")) else "number"
        # A column of local midnights holds days of the calendar, which are whole days apart all year.
        return Expression(cell, type, zone=column.zone if column.step < _DAY else "")
    numbers = list(map(_as_number, column.categories))
    is_text = any(map(math.isnan, numbers))
    entries = np.array([*(map(_text_id, column.categories) if is_text else numbers), math.nan])
    type = "text" if is_text else "condition" if column.kind == "boolean" else "number"
    return Expression(table(entries, cell), type, column.categories)


def why_unusable(column: Column) -> str:
    """Why no rule can read or govern the column, and the cure."""
    if column.period:
        return f"wraps around; make it a number with {terms().kinds_usage}"
    what = {"key": "a key; make it a category", "passthrough": "passed through; set its kind"}.get(
        column.kind
    )
    return f"is {what} with {terms().kinds_usage}" if what else ""


def _as_number(label: Label) -> float:
    key = bare_key(label)
    return float(key) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", key) else math.nan


def _text_id(label: Label) -> float:
    """48 bits of a hash, which a float holds exactly."""
    return float(
        int.from_bytes(hashlib.blake2b(bare_key(label).encode(errors="replace"), digest_size=6).digest())
    )


def _constant(value: float, type: str = "number") -> Expression:
    return Expression(constant(value), type)


def _applied(function: Callable[..., Node], type: str, *parts: Expression) -> Expression:
    return Expression(
        function(*(part.node for part in parts)), type, zone=_zone_of(*parts) * (type == "date")
    )


def _zone_of(*parts: Expression) -> str:
    return max(part.zone for part in parts)


def _calculated(operator: ast.operator, left: Expression, right: Expression) -> Expression:
    """A span is the time that passes, whatever the clocks do meanwhile."""
    function, is_sum = _ARITHMETIC[type(operator)], isinstance(operator, ast.Add | ast.Sub)
    is_date = is_sum and [left.type, right.type].count("date") == 1
    if not (is_sum and (zone := _zone_of(left, right))):
        return _applied(function, "date" if is_date else "number", left, right)
    result = function(
        *(to_instant(each.node, zone) if each.type == "date" else each.node for each in (left, right))
    )
    return Expression(to_clock(result, zone), "date", zone=zone) if is_date else Expression(result)


_not, _any, _all = partial(apply, op.NOT), partial(chain, op.OR), partial(chain, op.AND)


class _Parser(ast.NodeVisitor):
    def __init__(self, schema: Schema, argument: str) -> None:
        self._schema, self._argument = schema, argument
        self._quoted: dict[str, str] = {}
        self._level = 0

    def visit(self, node: ast.AST) -> Expression:
        self._level += 1
        if self._level > _MOST_LEVELS:
            raise self.too_large()
        result: Expression = super().visit(node)
        self._level -= 1
        return result

    def too_large(self) -> ValueError:
        return self._error(
            f"is past the limit of {_MOST_TERMS:,} terms in a row, or of {_MOST_LEVELS} levels of nesting"
        )

    def unquoted(self, found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        self._quoted[key := f"_quoted_{len(self._quoted)}"] = found[1]
        return f" {key} "

    @cached_property
    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, column in enumerate(self._schema.columns):
            own = str(column.name)
            # Python normalises names, and scikit-learn calls an array's columns x0, x1 and so on.
            aliases = [own.strip(), unicodedata.normalize("NFKC", own)]
            places |= dict.fromkeys(
                [*aliases, str(place), f"x{place}"] if own in (str(place), f"x{place}") else aliases, place
            )
        return places | {str(column.name): place for place, column in enumerate(self._schema.columns)}

    def column(self, name: str) -> Expression:
        places = self._places
        if name not in places:
            raise self._error(
                f"names column {name!r}, but {terms().table} has only {listed(list(self._schema.kinds))}. "
                "Put text in quotes, and a name with spaces or signs in `backticks`"
            )
        if reason := why_unusable(self._schema.columns[places[name]]):
            raise self._error(f"uses column {name!r}, which {reason}")
        return column_at(self._schema.modelled.index(places[name]), self._schema)

    def generic_visit(self, node: ast.AST) -> Expression:
        raise self._error(
            f"has {ast.unparse(node)[:60]!r}, which a rule cannot. It can use columns, constants, "
            f"arithmetic, comparisons, in, and, or, not, if-else, and the functions {', '.join(_FUNCTIONS)}. "
            "Put a name with a point or other signs in `backticks`"
        )

    def visit_Name(self, node: ast.Name) -> Expression:
        return self.column(self._quoted.get(node.id, node.id))

    def visit_Constant(self, node: ast.Constant) -> Expression:
        if isinstance(value := node.value, str):
            return replace(_constant(_text_id(value), "text"), labels=(value,), literal=value)
        if isinstance(value, int | float):
            return replace(
                _constant(float(value), "condition" if isinstance(value, bool) else "number"), literal=value
            )
        return self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Expression:
        if isinstance(node.op, ast.Not):
            return _applied(_not, "condition", self._condition(node.operand))
        if isinstance(node.op, ast.Invert):
            return self.generic_visit(node)
        number = self._number(node.operand).node
        return Expression(
            apply(op.SUBTRACT, constant(0), number) if isinstance(node.op, ast.USub) else number
        )

    def visit_BinOp(self, node: ast.BinOp) -> Expression:
        """A long sum is a deep tree, so its left side is followed in a loop."""
        steps = [node]
        while isinstance(steps[-1].left, ast.BinOp):
            steps.append(steps[-1].left)
        if len(steps) >= _MOST_TERMS:
            raise self.too_large()
        left = self.visit(steps[-1].left)
        for step in reversed(steps):
            if type(step.op) not in _ARITHMETIC:
                return self.generic_visit(step)
            right = self.visit(step.right)
            left, right = self._as_number(self._like(left, right)), self._as_number(self._like(right, left))
            left = _calculated(step.op, left, right)
        return left

    def visit_BoolOp(self, node: ast.BoolOp) -> Expression:
        return _applied(
            _all if isinstance(node.op, ast.And) else _any, "condition", *map(self._condition, node.values)
        )

    def visit_Compare(self, node: ast.Compare) -> Expression:
        left, tests = self.visit(node.left), []
        for test, second in zip(node.ops, node.comparators, strict=True):
            items = second.elts if isinstance(second, ast.List | ast.Tuple | ast.Set) else []
            if isinstance(test, ast.In | ast.NotIn) and items and second is node.comparators[-1]:
                found = _any(*(self._compared(left, ast.Eq, self.visit(each)) for each in items))
                tests.append(found if isinstance(test, ast.In) else _not(found))
            elif type(test) in _COMPARISONS:
                tests.append(self._compared(left, type(test), left := self.visit(second)))
            else:
                return self.generic_visit(node)
        return Expression(_all(*tests), "condition")

    def visit_IfExp(self, node: ast.IfExp) -> Expression:
        yes, no = self.visit(node.body), self.visit(node.orelse)
        if (yes.type == "text") != (no.type == "text"):
            raise self._error("gives text in one branch of an if-else, and a number in the other")
        chosen = _applied(partial(apply, op.CHOICE), yes.type, self._condition(node.test), yes, no)
        return replace(chosen, labels=yes.labels + no.labels)

    def visit_Call(self, node: ast.Call) -> Expression:
        if not isinstance(node.func, ast.Name) or node.func.id not in _FUNCTIONS or node.keywords:
            return self.generic_visit(node)
        function, least, most = _FUNCTIONS[node.func.id]
        if not least <= len(node.args) <= most:
            raise self._error(f"gives {node.func.id} the wrong number of arguments")
        parts = list(map(self._number, node.args))
        return _applied(function, parts[0].type if node.func.id in ("min", "max") else "number", *parts)

    def _compared(self, left: Expression, test: type, right: Expression) -> Node:
        left, right = self._like(left, right), self._like(right, left)
        if test not in _EQUALITIES or left.type != right.type:
            left, right = self._as_number(left), self._as_number(right)
        return _COMPARISONS[test](left.node, right.node)

    def _like(self, part: Expression, other: Expression) -> Expression:
        """A constant in the type of what it meets: '2020-01-31' as a date, or 1 as the label '1'."""
        value = part.literal
        if value is None or other.literal is not None:
            return part
        if other.type == "text":
            if bare_key(value) not in map(bare_key, other.labels):
                raise self._error(f"has {value!r} where the categories are {listed(list(other.labels))}")
            return _constant(_text_id(value), "text")
        if isinstance(value, str) and other.type == "date":
            try:
                return _constant(
                    (datetime.fromisoformat(value) - datetime(1970, 1, 1)).total_seconds(), "date"
                )
            except (TypeError, ValueError):
                raise self._error(f"has {value!r} where a date belongs, such as '2024-01-31'") from None
        return part if math.isnan(number := _as_number(value)) else _constant(number)

    def _number(self, node: ast.expr) -> Expression:
        return self._as_number(self.visit(node))

    def _as_number(self, part: Expression) -> Expression:
        if part.type == "text":
            raise self._error("treats text as a number; test text with ==, != or in")
        return part

    def _condition(self, node: ast.expr) -> Expression:
        return as_condition(self.visit(node), self._argument)

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._argument} {problem}")


def as_condition(part: Expression, argument: str) -> Expression:
    """As in Python, a number is true unless it is 0."""
    if part.type in ("text", "date"):
        raise ValueError(f"{argument} has a {part.type} where a condition belongs; compare it with something")
    return part if part.type == "condition" else Expression(_unequal(part.node, constant(0)), "condition")
