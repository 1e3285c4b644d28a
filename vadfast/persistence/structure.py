"""A model's rules, groups and time to arrays and JSON, and back. docs/format.md describes them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..data.memory import CPU
from ..data.schema import Schema
from ..rules.rules import Rules
from ..structure.calendar import LINE, SIZES
from ..structure.scales import Scales
from ..structure.states import StateModel
from ..structure.structure import Structure
from .arrays import Reader, reading, to_arrays
from .regressions import read_features, tensors_of
from .storage import Arrays

_MATRICES = ("period", "effects", "loadings", "lifetimes", "noise", "axes")


def pack(structure: Structure) -> tuple[Arrays, dict[str, Any]]:
    if not (structure.rules or structure.links_rows):
        return {}, {}
    about: dict[str, Any] = {
        "rules": list(map(list, structure.rules.statements)),
        "groups": structure.groups,
        "time": structure.time,
        "constant": list(structure.constant),
        "unanswered": list(structure.unanswered),
        "monotone": list(map(list, structure.monotone)),
        "states": None,
    }
    if not (states := structure.states):
        return {}, {"structure": about}
    sizes = {"features": len(states.features), "components": len(states.loadings)}
    about["states"] = sizes | {"context": structure.context_columns, "cycles": list(states.cycles)}
    tensors = tensors_of(states.features.linear, "features.")
    tensors |= {name: getattr(states, name) for name in _MATRICES} | {"bends": states.features.bends}
    return to_arrays(tensors, "states."), {"structure": about}


def unpack(arrays: Arrays, info: dict[str, Any], schema: Schema) -> Structure:
    """`schema` is the ensemble's, with the context's columns."""
    if "structure" not in info:
        return Structure(Rules(schema))
    with reading():
        about = info["structure"]
        states = about["states"] and _states(Reader(arrays, CPU), **about["states"])
        own = replace(
            schema, columns=schema.columns[: len(schema.columns) - (states.axes.shape[1] if states else 0)]
        )
        places = [about["groups"] or 0, *(place for _, place, _ in about["rules"])]
        indices = [*about["constant"], *(states.features.linear.column.tolist() if states else ())]
        for given, count in ((places, len(own.columns)), (indices, len(own.modelled))):
            if not all(isinstance(each, int) and 0 <= each < count for each in given):
                raise ValueError("its rules or groups name no column")
        rules = Rules(own, tuple(map(tuple, about["rules"])))
        rates = tuple(about["unanswered"])
        if len(rates) != len(rules.optional) or not all(0 < rate <= 1 for rate in rates):
            raise ValueError("its rates of nonresponse do not match its rules")
        monotone = tuple((column, sign) for column, sign in about["monotone"])
        if not {*monotone} <= {(column, sign) for column in range(len(own.numeric)) for sign in (-1, 1)}:
            raise ValueError("a column that never falls is no number")
        structure = Structure(
            rules, about["groups"], about["time"], tuple(about["constant"]), states or None, rates, monotone
        )
        if structure.extended_schema != schema or (states and not structure.links_rows):
            raise ValueError("its context does not match its columns")
        return structure


def _states(take: Reader, features: int, components: int, context: int, cycles: list[str]) -> StateModel:
    terms = LINE + sum(SIZES[name] for name in cycles)
    shapes = [
        (2,),
        (terms, features),
        (components, features),
        (components,),
        (features, features),
        (features, context),
    ]
    matrices = {
        name: take(f"states.{name}", np.float64, *shape)
        for name, shape in zip(_MATRICES, shapes, strict=True)
    }
    linear = read_features(take, "states.features.")
    bends = take("states.bends", np.float64, 4, features)
    states = StateModel(Scales(linear, bends), tuple(cycles), **matrices)
    finite = [
        states.period,
        states.effects,
        states.loadings,
        states.noise,
        states.axes,
        linear.centre,
        bends,
    ]
    positive = len(linear) == features and (states.lifetimes > 0).all() and (linear.scale > 0).all()
    if (
        not (positive and all(each.isfinite().all() for each in finite))
        or torch.linalg.cholesky_ex(states.noise).info
    ):
        raise ValueError("its states have a number that is out of range")
    return states
