"""`Model.rules`."""

import math

from ..data.values.ranges import MOST_LEVELS
from ..rules.text import found_text, name_of, range_text, stated_texts, values_text
from ..structure.imputer import Imputer
from ..structure.structure import Structure


def listed_rules(imputer: Imputer, structure: Structure) -> list[str]:
    """Without the two inferred bounds that nearly every table has: that of 0, and a short scale's ends."""
    schema, transform, solver = structure.schema, imputer.transform, imputer.solver
    stated, found = list(stated_texts(structure.rules)), [found_text(each, schema) for each in solver.kept]
    for index, sign in structure.monotone:
        found.append(f"{name_of(schema.column_at(index))} never {'falls' if sign > 0 else 'rises'} over time")
    ends = zip(schema.numeric, transform.bounds.T.tolist(), transform.is_natural.T.tolist(), strict=False)
    for place, (low, high), is_natural in ends:
        column = schema.columns[place]
        given = (-math.inf if is_natural[0] else low), (math.inf if is_natural[1] else high)
        is_derived = schema.index_of[column.name] in structure.rules.targets("derived")
        if any(map(math.isfinite, given)) and not is_derived:
            stated.append(range_text(column, *given))
        if column.codes:
            found.append(values_text(column))
        elif (
            is_natural[1] and high < math.inf and not (column.kind == "integer" and high < low + MOST_LEVELS)
        ):
            found.append(range_text(column, low, high))
    return stated + found
