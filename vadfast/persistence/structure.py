"""A model's rules, groups, time and analyses to arrays and JSON, and back. docs/format.md describes them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.schema import Schema
from ..rules.rules import Rules
from ..structure.states.chains import Chain, coefficient_count
from ..structure.structure import Structure
from .analysis import pack_analysis, read_analysis
from .arrays import reading
from .states import pack_states, read_states
from .storage import Arrays


def pack(structure: Structure) -> tuple[Arrays, dict[str, Any]]:
    if not (structure.rules or structure.links_rows or structure.analysis):
        return {}, {}
    arrays, states = pack_states(structure.states) if structure.states else (Arrays(), None)
    more, analysis = pack_analysis(structure.analysis) if structure.analysis else ({}, None)
    for index, chain in enumerate(structure.chains):
        more |= {f"chain.{index}.classes": np.stack([chain.values, chain.shares])}
        more |= {f"chain.{index}.coefficients": np.ascontiguousarray(chain.coefficients)}
    about: dict[str, Any] = {
        "rules": list(map(list, structure.rules.statements)),
        "groups": list(structure.groups),
        "time": structure.time,
        "constant": list(map(list, structure.constant)),
        "unanswered": list(structure.unanswered),
        "monotone": list(map(list, structure.monotone)),
        "chains": [[each.column, each.step] for each in structure.chains],
        "states": states,
        "analysis": analysis,
    }
    return arrays | more, {"structure": about}


def unpack(arrays: Arrays, info: dict[str, Any], schema: Schema) -> Structure:
    """`schema` is the ensemble's, with the context's columns."""
    if "structure" not in info:
        return Structure(Rules(schema))
    with reading():
        about = info["structure"]
        states = read_states(arrays, **about["states"]) if about["states"] else None
        context, groups = states.axes.shape[1] if states else 0, tuple(about["groups"])
        own = replace(schema, columns=schema.columns[: len(schema.columns) - context])
        constant = tuple(map(tuple, about["constant"]))
        places = [*groups, *(place for _, place, _ in about["rules"])]
        indices = [
            *(each for level in constant for each in level),
            *(column for column, _ in about["chains"]),
        ]
        indices += states.features.linear.column.tolist() if states else ()
        for given, count in ((places, len(own.columns)), (indices, len(own.modelled))):
            if not all(isinstance(each, int) and 0 <= each < count for each in given):
                raise ValueError("its rules or groups name no column")
        if len(constant) != len(groups) or (states and (states.levels < -max(len(groups), 1)).any()):
            raise ValueError("its levels of groups do not match")
        rules, rates = Rules(own, tuple(map(tuple, about["rules"]))), tuple(about["unanswered"])
        if len(rates) != len(rules.optional) or not all(0 < rate <= 1 for rate in rates):
            raise ValueError("its rates of nonresponse do not match its rules")
        monotone = tuple((column, sign) for column, sign in about["monotone"])
        if not {*monotone} <= {(column, sign) for column in range(len(own.numeric)) for sign in (-1, 1)}:
            raise ValueError("a column that never falls is no number")
        chains = tuple(_chain(arrays, f"chain.{i}.", own, *each) for i, each in enumerate(about["chains"]))
        analysis = read_analysis(arrays, about["analysis"], rules, context) if about["analysis"] else None
        structure = Structure(
            rules, groups, about["time"], constant, states, rates, monotone, chains, analysis
        )
        if structure.extended_schema != schema or (states and not structure.links_rows):
            raise ValueError("its context does not match its columns")
        return structure


def _chain(arrays: Arrays, prefix: str, schema: Schema, column: int, step: float) -> Chain:
    (values, shares), coefficients = arrays[f"{prefix}classes"], arrays[f"{prefix}coefficients"]
    classes = len(schema.column_at(column).categories)
    if not (
        0 < step < math.inf
        and ({*values} <= {*range(classes)} if classes else len(values) == 2)
        and (np.diff(values) > 0).all()
        and (shares > 0).all()
        and coefficients.shape[1:] == (coefficient_count(len(values)),)
        and len(coefficients) > 1
        and all(np.isfinite(each).all() for each in (values, shares, coefficients))
    ):
        raise ValueError("a chain of its categories is not valid")
    return Chain(column, values, shares, step, coefficients)
