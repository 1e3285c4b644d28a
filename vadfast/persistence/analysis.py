"""A model's analyses to arrays and JSON, and back. docs/format.md describes them."""

import math
from typing import Any

import numpy as np

from ..analysis.designs import node_of
from ..analysis.models import SCALES, Analysis, Conditional, Design, Input
from ..rules.rules import Rules
from .storage import Arrays


def pack_analysis(analysis: Analysis) -> tuple[Arrays, dict[str, Any]]:
    arrays, models = Arrays(), []
    for index, each in enumerate(analysis.conditionals):
        own = {
            "table": each.table,
            "parameters": each.parameters,
            "scaling": [each.design.centres, each.design.spreads],
        }
        arrays |= {f"analysis.{index}.{name}": np.array(array, order="C") for name, array in own.items()}
        terms = [[_listed(part) for part in term] for term in each.design.terms]
        fields = ("kind", "column", "is_outcome", "scale", "event")
        models.append({name: getattr(each, name) for name in fields} | {"terms": terms})
    return arrays, {"formulas": list(analysis.formulas), "models": models}


def _listed(part: Input) -> list[Any]:
    return list(part if math.isfinite(part.low) else part[:2])


def _input(source: str | int, level: float | None, *ends: float) -> Input:
    return Input(source, level if level is None else float(level), *map(float, ends))


def read_analysis(arrays: Arrays, about: dict[str, Any], rules: Rules, context: int) -> Analysis:
    models = (
        _conditional(arrays, f"analysis.{i}.", rules, context, **each)
        for i, each in enumerate(about["models"])
    )
    return Analysis(tuple(map(str, about["formulas"])), tuple(models))


def _conditional(
    arrays: Arrays, prefix: str, rules: Rules, context: int, terms: list[Any], **fields: Any
) -> Conditional:
    inputs = tuple(tuple(_input(*part) for part in term) for term in terms)
    nodes = {part.source: node_of(part.source, rules) for term in inputs for part in term}
    nodes |= {fields["event"]: node_of(fields["event"], rules, is_event=True)} if fields["event"] else {}
    table, parameters, (centres, spreads) = (
        arrays[prefix + name] for name in ("table", "parameters", "scaling")
    )
    model = Conditional(
        design=Design(inputs, nodes, centres, spreads), table=table, parameters=parameters, **fields
    )
    size, own = 1 + len(inputs), len(rules.schema.modelled)
    sizes = {"normal": size + 1, "grid": size * table.shape[-1], "cox": size + len(table)}
    if not (
        all(
            each.dtype == np.float64 and np.isfinite(each).all()
            for each in (table, parameters, centres, spreads)
        )
        and table.size > 0
        and table.shape[:-1] == ((2,) if model.kind == "grid" else ())
        and parameters.ndim == 2
        and len(parameters) > 2
        and parameters.shape[1] == sizes[model.kind]
        and centres.shape == (len(inputs),)
        and all(inputs)
        and (spreads > 0).all()
        and type(model.column) is int
        and 0 <= model.column < own
        and all(0 <= column < own + context for column in model.design.columns)
        and model.scale in SCALES
        and bool(model.event) == (model.kind == "cox")
    ):
        raise ValueError("a model of its analyses is not valid")
    return model
