"""The command line's table of what was filled in each column, and how well."""

import math
from collections.abc import Iterator

from ..data.schema import CATEGORICAL
from ..interface import Model
from ..model.history import CATEGORICAL_ERRORS, NUMERIC_ERRORS
from .parser import printable

_MOST_LINES, _MOST_RULES = 100, 20
_SPANS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def column_lines(model: Model, names: list[str], counts: dict[str, list[int]]) -> Iterator[str]:
    """`counts` has numbers of gaps for each of the file's columns, under their headings."""
    known = {str(name).strip(): (place, kind) for place, (name, kind) in enumerate(model.schema.items())}
    rows = [["column", "kind", *counts, "expected error", "of mean or mode"]]
    for index, (name, *gaps) in enumerate(zip(names, *counts.values(), strict=True)):
        place, kind = known.get(name.strip()) or known.get(str(index), (0, "passthrough"))
        if (any(gaps) or len(names) <= _MOST_LINES) and len(rows) <= _MOST_LINES:
            shown = name if name.isprintable() else repr(name)
            rows.append([shown, kind, *(f"{count:,}" for count in gaps), *_errors(model, place, kind)])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
    if unlisted := len(names) + 1 - len(rows):
        yield f"and {unlisted:,} more columns"


def rule_lines(model: Model) -> list[str]:
    rules = model.rules
    unlisted = [f"and {len(rules) - _MOST_RULES:,} more rules, which --report lists"] * (
        len(rules) > _MOST_RULES
    )
    return [*(printable(f"Rule: {each}") for each in rules[:_MOST_RULES]), *unlisted]


def _errors(model: Model, place: int, kind: str) -> list[str]:
    if kind == "passthrough":
        return ["", ""]
    rate = kind in (*CATEGORICAL, "key")
    keys = CATEGORICAL_ERRORS if rate else NUMERIC_ERRORS
    errors = [float(model.history[key][place]) for key in keys]
    if math.isnan(errors[0]):
        return ["unknown", ""]
    if rate:
        return [f"{error:.0%} wrong" for error in errors]
    if kind == "date":
        unit = next((unit for unit, seconds in _SPANS.items() if max(errors) >= seconds), "seconds")
        return [f"{error / _SPANS[unit]:,.1f} {unit}" for error in errors]
    return [f"{error:,.0f}" if 100 <= error < 1e9 else f"{error:.3g}" for error in errors]
