"""Regression formulas, as R and statsmodels write them. They are parsed, and never run.

A formula is only there to keep its terms, so more do no harm. An interaction brings its main effects, and
a term that is taken away stays.
"""

import ast
import graphlib
import itertools
import re
from dataclasses import dataclass
from typing import Any

from ..data.schema import CATEGORICAL, Schema
from ..rules.parser import QUOTED, parse
from ..rules.rules import Rules
from .models import SCALES

_MOST_LETTERS, _MOST_TERMS, _MOST_DEGREE = 10_000, 500, 6
_RANDOM_EFFECT = re.compile(r"\([^()|]*\|[^()]*\)")  # such as (1 | school), which is for `groups`


@dataclass(frozen=True, order=True)
class Factor:
    text: str  # an expression, as in rules
    is_class: bool = False  # whether each of its values has an effect of its own


Term = frozenset[Factor]


@dataclass(frozen=True)
class Formula:
    text: str
    outcome: int  # its place in a row; of a Cox model, the time's
    terms: tuple[Term, ...]
    scale: str = ""
    event: str = ""  # of a Cox model, the condition for an event


def check_analysis(analysis: Any) -> list[str]:
    texts = [] if analysis is None else list(analysis) if isinstance(analysis, list | tuple) else [analysis]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(
            f"analysis must be a formula such as 'y ~ arm * age', or a list of them, not {analysis!r}"
        )
    return texts


def read_formulas(texts: list[str], rules: Rules) -> list[Formula]:
    """Those of one outcome become one, with all their terms. Each comes after those of its predictors."""
    schema = rules.schema
    found: dict[int, Formula] = {}
    for formula in (_Reader(text, schema).formula() for text in texts):
        first = found.get(formula.outcome, formula)
        terms = tuple(dict.fromkeys(first.terms + formula.terms))
        found[formula.outcome] = Formula(
            first.text, first.outcome, terms, first.scale, first.event or formula.event
        )
    if derived := [each for each in found.values() if each.outcome in rules.targets("derived")]:
        raise ValueError(
            f"analysis {derived[0].text!r} has a derived outcome; name the columns behind it instead"
        )
    graph = graphlib.TopologicalSorter[int]()
    for outcome, formula in found.items():
        factors = {factor.text for term in formula.terms for factor in term}
        graph.add(
            outcome,
            *(column for text in sorted(factors) for column in parse(text, schema, "analysis").node.columns),
        )
    try:
        return [found[column] for column in graph.static_order() if column in found]
    except graphlib.CycleError:
        raise ValueError(
            "the analyses' outcomes predict each other in a cycle; name only one of them"
        ) from None


class _Reader:
    def __init__(self, text: str, schema: Schema) -> None:
        self._text, self._schema, self._argument = text, schema, f"analysis {text[:80]!r}"
        self._quoted: list[str] = []

    def formula(self) -> Formula:
        if len(self._text) > _MOST_LETTERS:
            raise self._error(f"is longer than the limit of {_MOST_LETTERS:,} characters")
        code = re.sub(r"\b(np|numpy|math|as)\.(?=\w+\()", "", QUOTED.sub(self._hidden, self._text))
        sides = _RANDOM_EFFECT.sub("1", code).replace(":", "*").replace("^", "**").split("~")
        if len(sides) != 2 or not all(map(str.strip, sides)):
            raise self._error("must have an outcome, one ~ and the terms, as in 'y ~ arm * age'")
        try:
            left, right = (ast.parse(f"({each}\n)", mode="eval").body for each in sides)
            terms = self._terms(right)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise self._error("cannot be read. Put a name with spaces or signs in `backticks`") from error
        name, arguments = _call(left)
        if name == "Surv" and len(arguments) == 2:
            event = self._source(arguments[1])
            parse(event, self._schema, self._argument)
            formula = Formula(self._text, self._column(arguments[0]), terms, event=event)
        elif name and name in SCALES and len(arguments) == 1:
            formula = Formula(self._text, self._column(arguments[0]), terms, scale=name)
        else:
            formula = Formula(self._text, self._column(left), terms)
        if (formula.scale or formula.event) and self._schema.column_at(formula.outcome).kind in CATEGORICAL:
            raise self._error("needs a number as its outcome")
        for factor in {factor for term in terms for factor in term}:
            if formula.outcome in parse(factor.text, self._schema, self._argument).node.columns:
                raise self._error("has its outcome among its terms")
        return formula

    def _terms(self, node: ast.expr) -> tuple[Term, ...]:
        added: list[ast.expr] = []
        while isinstance(node, ast.BinOp) and isinstance(
            node.op, ast.Add | ast.Sub
        ):  # in a loop, as sums are long
            added, node = [node.right, *added], node.left
        if added:
            return self._limited([term for each in (node, *added) for term in self._terms(each)])
        match node:
            case ast.Constant(value=0 | 1):
                return ()
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return self._terms(node.operand)
            case ast.BinOp(op=ast.Mult() | ast.Div()):
                return self._crossed(self._terms(node.left), self._terms(node.right))
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(degree))) if 0 < degree <= _MOST_DEGREE:
                # Of one column, that is only the column to R and statsmodels, but its writer meant the power.
                if len(terms := self._terms(node.left)) == 1:
                    return self._powers(node.left, degree)
                crossed = terms
                for _ in range(degree - 1):
                    crossed = self._crossed(crossed, terms)
                return crossed
        name, arguments = _call(node)
        if name in ("C", "factor", "strata") and arguments:
            return (self._term(self._source(arguments[0]), is_class=True),)
        if name in ("center", "scale", "standardize") and arguments:
            return self._terms(arguments[0])
        if (
            name == "poly"
            and len(arguments) == 2
            and isinstance(degree := getattr(arguments[1], "value", 0), int)
        ):
            return self._powers(arguments[0], min(max(degree, 1), _MOST_DEGREE))
        return (self._term(self._source(node)),)

    def _crossed(self, left: tuple[Term, ...], right: tuple[Term, ...]) -> tuple[Term, ...]:
        return self._limited([*left, *right, *(a | b for a, b in itertools.product(left, right))])

    def _powers(self, node: ast.expr, degree: int) -> tuple[Term, ...]:
        text = self._source(node)
        return self._term(text), *(self._term(f"({text}) ** {power}") for power in range(2, degree + 1))

    def _limited(self, terms: list[Term]) -> tuple[Term, ...]:
        if len(distinct := tuple(dict.fromkeys(terms))) > _MOST_TERMS:
            raise self._error(f"has more than the limit of {_MOST_TERMS} terms")
        return distinct

    def _term(self, text: str, is_class: bool = False) -> Term:
        expression = parse(text, self._schema, self._argument)
        if not expression.node.columns:
            raise self._error(f"has the term {text!r}, which is no column")
        return frozenset([Factor(text, is_class or bool(expression.labels) or expression.type == "text")])

    def _column(self, node: ast.expr) -> int:
        text = self._source(node)
        if not re.fullmatch(r"\w+|`[^`]*`", text):
            raise self._error(
                "needs as its outcome a column, its log or sqrt, or Surv(time, event). Make any other a "
                "column of its own"
            )
        [column] = parse(text, self._schema, self._argument).node.columns
        return column

    def _hidden(self, found: re.Match[str]) -> str:
        self._quoted.append(found[0])
        return f" _quoted_{len(self._quoted) - 1} "

    def _source(self, node: ast.expr) -> str:
        """As an expression of the rules' language."""
        while _call(node)[0] == "I" and len(_call(node)[1]) == 1:
            node = _call(node)[1][0]

        def restored(found: re.Match[str]) -> str:
            quoted = self._quoted[int(found[2])]
            return f"`{quoted[1:-1]}`" if found[1] else quoted + found[3]

        return re.sub(r"(\bQ\()?_quoted_(\d+)(\)?)", restored, ast.unparse(node))

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._argument} {problem}")


def _call(node: ast.expr) -> tuple[str, list[ast.expr]]:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id, node.args
    return "", []
