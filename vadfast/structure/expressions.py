"""The language of rules: a small part of Python, which is parsed and never run.

An expression maps rows, as the model has them, to float64 values. True is 1, and a gap makes a value NaN
unless the rest decides it, as in SQL. A date is its seconds, and a text is a number that stands for it.
"""

import ast
import hashlib
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import torch
from torch import Tensor

from ..data.notices import terms
from ..data.schema import CATEGORICAL, Label, Schema, bare_key, listed

_MOST_LETTERS = 10_000
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")
_ARITHMETIC: dict[type, Callable[..., Tensor]] = {
    ast.Add: torch.add,
    ast.Sub: torch.sub,
    ast.Mult: torch.mul,
    ast.Div: torch.div,
    ast.FloorDiv: lambda a, b: (a / b).floor(),
    ast.Mod: torch.remainder,
    ast.Pow: torch.pow,
}
_EQUALITIES = {ast.Eq: torch.eq, ast.NotEq: torch.ne}
_COMPARISONS = _EQUALITIES | {ast.Lt: torch.lt, ast.LtE: torch.le, ast.Gt: torch.gt, ast.GtE: torch.ge}


def _year(seconds: Tensor) -> Tensor:
    days = (seconds.nan_to_num(0, 0, 0) / 86400).floor().clamp(-1e9, 1e9).long().numpy().astype("M8[D]")
    return torch.from_numpy(days.astype("M8[Y]").astype(np.int64) + 1970.0) + 0 * seconds


def _round(x: Tensor, digits: Tensor | float = 0.0) -> Tensor:
    return (x * 10**digits).round() / 10**digits


# Each has the least and the most arguments that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], int, float]] = {
    **{
        name: (getattr(torch, name), 1, 1) for name in ("abs", "sqrt", "log", "log10", "exp", "floor", "ceil")
    },
    "round": (_round, 1, 2),
    "min": (lambda *values: torch.stack(values).amin(0), 2, math.inf),
    "max": (lambda *values: torch.stack(values).amax(0), 2, math.inf),
    "year": (_year, 1, 1),
    "days": (lambda x: 86400 * x, 1, 1),
    "hours": (lambda x: 3600 * x, 1, 1),
    "minutes": (lambda x: 60 * x, 1, 1),
}


@dataclass(frozen=True, eq=False)
class Expression:
    """Call it on `[rows, modelled columns]`.

    Attributes:
        type: "number", "condition", "date" or "text".
        columns: Those that it reads, by their places in such a row.
        labels: The texts that it can give.
    """

    evaluate: Callable[[Tensor], Tensor]
    type: str = "number"
    columns: frozenset[int] = frozenset()
    labels: tuple[Label, ...] = ()
    constant: Label | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        return self.evaluate(rows)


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
        return parser.visit(ast.parse(f"({_QUOTED.sub(parser.unquoted, text)}\n)", mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(
            f"{argument} cannot be read as an expression: {text[:200]!r}. Write it as in Python, with == for "
            "equality, and put a column's name in `backticks` if it has spaces or signs"
        ) from error


def column_at(index: int, schema: Schema) -> Expression:
    """A category whose labels are all numbers is a number, whether or not its file had them as text."""
    column, columns = schema.columns[schema.modelled[index]], frozenset([index])
    if column.kind not in CATEGORICAL:
        type = "date" if column.storage.startswith(("date", "timestamp")) else "number"
        return Expression(lambda rows: rows[:, index], type, columns)
    numbers = list(map(_as_number, column.categories))
    is_text = any(map(math.isnan, numbers))
    table = torch.tensor(
        [*(map(_text_id, column.categories) if is_text else numbers), math.nan], dtype=torch.float64
    )
    type = "text" if is_text else "condition" if column.kind == "boolean" else "number"
    return Expression(
        lambda rows: table[rows[:, index].nan_to_num(-1).long()], type, columns, column.categories
    )


def _as_number(label: Label) -> float:
    key = bare_key(label)
    return float(key) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", key) else math.nan


def _text_id(label: Label) -> float:
    """48 bits of a hash, which a float holds exactly."""
    return float(
        int.from_bytes(hashlib.blake2b(bare_key(label).encode(errors="replace"), digest_size=6).digest())
    )


def _constant(value: float, type: str = "number") -> Expression:
    return Expression(lambda rows: rows.new_full((len(rows),), value), type)


def _applied(function: Callable[..., Tensor], type: str, *parts: Expression) -> Expression:
    columns = frozenset().union(*(part.columns for part in parts))
    return Expression(lambda rows: function(*(part.evaluate(rows) for part in parts)), type, columns)


def _any(*flags: Tensor) -> Tensor:
    stacked = torch.stack(flags)
    return stacked.sum(0).masked_fill_((stacked == 1).any(0), 1)


def _all(*flags: Tensor) -> Tensor:
    return 1 - _any(*(1 - each for each in flags))


class _Parser(ast.NodeVisitor):
    def __init__(self, schema: Schema, argument: str) -> None:
        self._schema, self._argument = schema, argument
        self._quoted: dict[str, str] = {}

    def unquoted(self, found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        self._quoted[key := f"_quoted_{len(self._quoted)}"] = found[1]
        return f" {key} "

    def column(self, name: str) -> Expression:
        places: dict[str, int] = {}
        for place, column in enumerate(self._schema.columns):
            own = str(column.name)
            # Python normalises names, and scikit-learn calls an array's columns x0, x1 and so on.
            aliases = [own.strip(), unicodedata.normalize("NFKC", own)]
            places |= dict.fromkeys(
                [*aliases, str(place), f"x{place}"] if own in (str(place), f"x{place}") else aliases, place
            )
        places |= {str(column.name): place for place, column in enumerate(self._schema.columns)}
        if name not in places:
            raise self._error(
                f"names column {name!r}, but {terms().table} has only {listed(list(self._schema.kinds))}. "
                "Put text in quotes, and a name with spaces or signs in `backticks`"
            )
        if (kind := self._schema.columns[places[name]].kind) in ("passthrough", "key"):
            what = "a key; make it a category" if kind == "key" else "passed through; set its kind"
            raise self._error(f"uses column {name!r}, which is {what} with {terms().kinds_usage}")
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
            return replace(_constant(_text_id(value), "text"), labels=(value,), constant=value)
        if isinstance(value, int | float):
            return replace(
                _constant(float(value), "condition" if isinstance(value, bool) else "number"), constant=value
            )
        return self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Expression:
        if isinstance(node.op, ast.Not):
            return _applied(lambda flags: 1 - flags, "condition", self._condition(node.operand))
        if isinstance(node.op, ast.Invert):
            return self.generic_visit(node)
        return _applied(
            torch.neg if isinstance(node.op, ast.USub) else torch.clone, "number", self._number(node.operand)
        )

    def visit_BinOp(self, node: ast.BinOp) -> Expression:
        if type(node.op) not in _ARITHMETIC:
            return self.generic_visit(node)
        left, right = self.visit(node.left), self.visit(node.right)
        left, right = self._as_number(self._like(left, right)), self._as_number(self._like(right, left))
        is_date = isinstance(node.op, ast.Add | ast.Sub) and [left.type, right.type].count("date") == 1
        return _applied(_ARITHMETIC[type(node.op)], "date" if is_date else "number", left, right)

    def visit_BoolOp(self, node: ast.BoolOp) -> Expression:
        return _applied(
            _all if isinstance(node.op, ast.And) else _any, "condition", *map(self._condition, node.values)
        )

    def visit_Compare(self, node: ast.Compare) -> Expression:
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return _applied(_all, "condition", *(self._compared(node, *pair) for pair in pairs))

    def visit_IfExp(self, node: ast.IfExp) -> Expression:
        yes, no = self.visit(node.body), self.visit(node.orelse)
        if (yes.type == "text") != (no.type == "text"):
            raise self._error("gives text in one branch of an if-else, and a number in the other")
        chosen = _applied(
            lambda test, a, b: a.where(test == 1, b) + 0 * test, yes.type, self._condition(node.test), yes, no
        )
        return replace(chosen, labels=yes.labels + no.labels)

    def visit_Call(self, node: ast.Call) -> Expression:
        if not isinstance(node.func, ast.Name) or node.func.id not in _FUNCTIONS or node.keywords:
            return self.generic_visit(node)
        function, least, most = _FUNCTIONS[node.func.id]
        if not least <= len(node.args) <= most:
            raise self._error(f"gives {node.func.id} the wrong number of arguments")
        parts = list(map(self._number, node.args))
        return _applied(function, parts[0].type if node.func.id in ("min", "max") else "number", *parts)

    def _compared(self, whole: ast.AST, first: ast.expr, op: ast.cmpop, second: ast.expr) -> Expression:
        if (
            isinstance(op, ast.In | ast.NotIn)
            and isinstance(second, ast.List | ast.Tuple | ast.Set)
            and second.elts
        ):
            found = _applied(
                _any, "condition", *(self._compared(whole, first, ast.Eq(), each) for each in second.elts)
            )
            return found if isinstance(op, ast.In) else _applied(lambda flags: 1 - flags, "condition", found)
        if type(op) not in _COMPARISONS:
            return self.generic_visit(whole)
        left, right, test = self.visit(first), self.visit(second), _COMPARISONS[type(op)]
        left, right = self._like(left, right), self._like(right, left)
        if type(op) not in _EQUALITIES or left.type != right.type:
            left, right = self._as_number(left), self._as_number(right)
        return _applied(
            lambda a, b: test(a, b).double().masked_fill_(a.isnan() | b.isnan(), math.nan),
            "condition",
            left,
            right,
        )

    def _like(self, constant: Expression, other: Expression) -> Expression:
        """A constant in the type of what it meets: '2020-01-31' as a date, or 1 as the label '1'."""
        value = constant.constant
        if value is None or other.constant is not None:
            return constant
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
        return constant if math.isnan(number := _as_number(value)) else _constant(number)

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
    return part if part.type == "condition" else _applied(lambda x: (x != 0) + 0 * x, "condition", part)
