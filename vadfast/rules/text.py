"""A model's rules in words, as `Model.rules` lists them."""

import keyword
import math
from collections.abc import Iterator
from datetime import datetime, timedelta

from ..data.schema import CATEGORICAL, Column, Schema
from .constraints import Found, Implication, Linear
from .rules import Rules

_MOST_CLAUSES, _MOST_VALUES = 4, 12  # that are spelled out
_FORMS = {"where": "{} is asked where {}", "derived": "{} == {}", "low": "{} >= {}", "high": "{} <= {}"}


def name_of(column: Column) -> str:
    """As an expression has it."""
    name = f"x{column.name}" if isinstance(column.name, int) else column.name
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def stated_texts(rules: Rules) -> Iterator[str]:
    for rule in rules.rules:
        yield _FORMS[rule.kind].format(name_of(rules.schema.column_at(rule.target)), rule.text)


def found_text(rule: Found, schema: Schema) -> str:
    """The rule has its columns' places in the table."""
    columns = [schema.columns[place] for place in rule.columns]
    return _linear(rule, columns) if isinstance(rule, Linear) else _implication(rule, *columns)


def range_text(column: Column, low: float, high: float) -> str:
    name = name_of(column)
    if low == high:
        return f"{name} == {_value(column, low)}"
    # An end that is left out lies a hair beside a short number.
    under, over = ("<" if _is_open(end) else "<=" for end in (low, high))
    if math.isinf(high):
        return f"{name} {under.replace('<', '>')} {_value(column, low)}"
    return (
        f"{'' if math.isinf(low) else f'{_value(column, low)} {under} '}{name} {over} {_value(column, high)}"
    )


def values_text(column: Column) -> str:
    if len(column.codes) > _MOST_VALUES:
        return f"{name_of(column)} is one of {len(column.codes):,} values"
    return f"{name_of(column)} in [{', '.join(_value(column, code) for code in column.codes)}]"


def _linear(rule: Linear, columns: list[Column]) -> str:
    left, right = (
        " + ".join(name_of(each) for each, own in zip(columns, rule.signs, strict=True) if own == sign)
        for sign in (1, -1)
    )
    if math.isinf(rule.high):
        return f"{right} <= {left}"
    middle, slack = (rule.low + rule.high) / 2, (rule.high - rule.low) / 2
    middle = round(middle, -math.floor(math.log10(slack))) if slack else middle
    constant = f" {'+' if middle > 0 else '-'} {abs(middle):.12g}" if middle else ""
    rounding = f", to within {slack:.1g}" if slack > 1e-4 else ""
    return f"{left} == {right + constant if right else f'{middle:.12g}'}{rounding}"


def _implication(rule: Implication, source: Column, target: Column) -> str:
    clauses = rule.clauses.T.tolist()
    if len(clauses) > _MOST_CLAUSES:
        is_function = not rule.excludes and all(low == high for *_, low, high in clauses)
        verb = "determines" if is_function else "limits"
        return f"{name_of(source)} {verb} {name_of(target)} in {len(clauses):,} cases"
    parts = []
    for first, last, low, high in clauses:
        then = range_text(target, low, high)
        if rule.excludes:
            then = f"{name_of(target)} != {_value(target, low)}"
        parts.append(f"if {range_text(source, first, last)} then {then}")
    return "; ".join(parts)


def _is_open(end: float) -> bool:
    return end != _short(end) and abs(end - _short(end)) <= 2e-12 * abs(end) + 2e-300


def _short(value: float) -> float:
    return float(f"{value:.10g}") if abs(value) > 2e-300 else 0.0


def _value(column: Column, value: float) -> str:
    if column.kind in CATEGORICAL:
        return repr(column.categories[int(value)])
    if column.storage.startswith(("date", "timestamp")) and abs(value) < 6e10:
        moment = datetime(1970, 1, 1) + timedelta(seconds=round(value))
        return repr(str(moment).removesuffix(" 00:00:00"))
    return f"{_short(value):.10g}"
