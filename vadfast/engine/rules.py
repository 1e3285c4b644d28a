"""A model's rules as the engine takes them. Their columns are places in the ensemble's rows."""

import numpy as np

from ..rules.constraints import Constraint, Implication, Linear
from ..rules.domains import Axis, Network
from ..rules.expressions import Node, rounded
from ..rules.formulas import Formula
from ..rules.solver import Leeway, Solver
from ..structure.structure import Structure
from .record import Record, ragged

_ANY = Axis(-np.inf, np.inf)  # for a context's column, which no rule reads


def rules_record(solver: Solver, structure: Structure) -> Record:
    rules, places = solver.rules, structure.places
    leeways = [Leeway(rounding, stated) for stated in (False, True) for rounding in (False, True)]
    everything = range(len(places))
    definitions = [
        {
            "target": places[rule.target],
            "is_derived": rule.kind == "derived",
            "expression": _expression(
                rounded(
                    rule.expression, rules.schema.column_at(rule.target).spacing * (rule.kind == "derived")
                ),
                places,
            ),
        }
        for rule in rules.rules
        if rule.kind in ("where", "derived")
    ]
    follow_ups = [
        {"is_asked": _expression(rules.partial_columns[column][0], places), "rate": rate}
        for column, rate in zip(rules.optional, structure.unanswered, strict=False)
    ]
    return {
        "stated": len(rules.rules),
        "free": places_of(solver.free(solver.network(Leeway())), structure),
        "is_stated": flags_of(rules.columns, structure),
        "is_condition": flags_of(rules.condition_columns, structure),
        "networks": [
            _network(solver.network(each, everything), structure) for each in leeways[: 4 if rules else 1]
        ],
        "twins": [{"constraints": np.array(each, np.int64)} for each in solver.twins],
        "definitions": definitions,
        "follow_ups": follow_ups,
    }


def places_of(columns: list[int], structure: Structure) -> np.ndarray:
    return np.array([structure.places[column] for column in columns], np.int64)


def flags_of(columns: list[int], structure: Structure) -> np.ndarray:
    flags = np.zeros(len(structure.places) + structure.context_columns, bool)
    flags[places_of(columns, structure)] = True
    return flags


def _network(network: Network, structure: Structure) -> Record:
    by_place = {structure.places[column]: axis for column, axis in network.axes.items()}
    axes = [by_place.get(place, _ANY) for place in range(len(by_place) + structure.context_columns)]
    levels, level_starts = ragged([() if axis.levels is None else axis.levels for axis in axes])
    return {
        "ends": np.array([[axis.low for axis in axes], [axis.high for axis in axes]], float),
        "spreads": np.array([axis.spread for axis in axes], float),
        "spacings": np.array([axis.spacing for axis in axes], float),
        "levels": levels,
        "level_starts": level_starts,
        "constraints": [_constraint(each, structure) for each in network.constraints],
    }


def _constraint(constraint: Constraint, structure: Structure) -> Record:
    record = {
        "columns": places_of(constraint.columns, structure),
        "constants": np.array(constraint.constants, float),
        "repeats": constraint.repeats,
    }
    if isinstance(constraint, Linear):
        return record | {
            "signs": np.array(constraint.signs, float),
            "low": constraint.low,
            "high": constraint.high,
        }
    if isinstance(constraint, Implication):
        sources, targets = np.array(constraint.clauses, float, order="C").reshape(2, 2, -1)
        return record | {"sources": sources, "targets": targets, "excludes": bool(constraint.excludes)}
    assert isinstance(constraint, Formula)
    difference = constraint.difference and _expression(constraint.difference, structure.places)
    return record | {
        "condition": _expression(constraint.condition, structure.places),
        "difference": difference,
    }


def _expression(root: Node, places: list[int]) -> list[Record]:
    numbers = {node: number for number, node in enumerate(root.nodes)}

    def record(node: Node) -> Record:
        if node.operation:
            name, table = node.operation.name, node.operation.table
        elif node.column is None:
            name, table = "constant", node.constant
        else:
            name, table = "flag" if node.is_flag else "cell", ()
        column = -1 if node.column is None else places[node.column]
        inputs = [numbers[each] for each in node.inputs]
        return {"name": name, "table": np.array(table, float), "inputs": inputs, "column": column}

    return list(map(record, root.nodes))
