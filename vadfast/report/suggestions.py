"""Signs that a table needs a rule or groups. The report and the command line both point them out."""

from collections.abc import Callable, Iterator

import numpy as np

from ..data.arrays import to_numpy
from ..data.identifiers import names_identifier
from ..data.notices import terms
from ..data.schema import listed
from ..data.table import Source, Table
from ..structure.structure import Structure

_MOST_CLASSES, _MOST_INDICATORS = 30, 256
_LEAST_EXPECTED = 10  # observed cells that a class would have, were it like the other rows
_LEAST_REPEATS = 0.1  # of an identifier's cells
_FILLED_CELLS, _LEAST_FILLED_ROWS = 50_000, 100
_MARGIN = 0.01  # of a column's range


def suggestions(source: Source, structure: Structure, fill: Callable[[np.ndarray], np.ndarray]) -> list[str]:
    """Sentences. `fill` gives the means of rows that each stand alone."""
    schema, numeric = structure.schema, len(structure.schema.numeric)
    pairs = [
        (numeric + index, code)
        for index, count in enumerate(schema.classes)
        for code in range(count if count <= _MOST_CLASSES else 0)
    ][:_MOST_INDICATORS]
    columns, codes = np.array(pairs, np.int64).reshape(-1, 2).T
    observed = np.zeros((1 + len(pairs), 1 + len(schema.modelled)))  # in all rows, and then in each class
    low, high = np.full((2, numeric), np.nan)
    incomplete: list[np.ndarray] = []
    wanted = max(_FILLED_CELLS // len(schema.modelled), _LEAST_FILLED_ROWS)
    for _, chunk in source.chunks():
        values, ones = to_numpy(chunk), np.ones((len(chunk), 1), np.float32)
        observed += np.hstack([ones, values[:, columns] == codes]).T @ np.hstack([ones, ~np.isnan(values)])
        low = np.fmin(low, np.fmin.reduce(values[:, :numeric]))
        high = np.fmax(high, np.fmax.reduce(values[:, :numeric]))
        if room := wanted - sum(map(len, incomplete)):
            incomplete.append(values[np.isnan(values).any(1)][:room])
    censored = np.unique(source.limits().columns)  # whose fills rightly lie beyond the observed values
    low[censored] = high[censored] = np.nan
    return [
        *_unasked(structure, pairs, observed),
        *_repeated_identifiers(structure, next(source.batches())),
        *_beyond(structure, np.concatenate(incomplete), fill, low, high),
    ]


def _unasked(structure: Structure, pairs: list[tuple[int, int]], observed: np.ndarray) -> Iterator[str]:
    """Each column is named once, under the class that explains most of its gaps."""
    rules, schema, sizes, counts = structure.rules, structure.schema, observed[:, :1], observed[:, 1:]
    expected = sizes[1:] * counts[0] / (sizes[0] - sizes[1:]).clip(min=1)
    expected = np.where(counts[1:] == 0, expected, 0)
    expected[:, rules.targets("where", "derived")] = 0
    found: dict[int, list[str | int]] = {}
    for index in np.flatnonzero((expected >= _LEAST_EXPECTED).any(0)).tolist():
        found.setdefault(int(expected[:, index].argmax()), []).append(rules.name(index))
    for pair, names in sorted(found.items()):
        column = schema.columns[schema.modelled[pairs[pair][0]]]
        yield (
            f"{listed(names)} {'is' if len(names) == 1 else 'are'} empty wherever {column.name!r} is "
            f"{column.categories[pairs[pair][1]]!r}. If that was not asked, say so with {terms().where}."
        )


def _repeated_identifiers(structure: Structure, batch: Table) -> Iterator[str]:
    schema = structure.schema
    if structure.groups or not (schema.named and batch.named):
        return
    for place, name in enumerate(batch.names):
        if schema.kinds.get(name) == "passthrough" and names_identifier(str(name)):
            try:
                codes = batch.codes(place)
            except TypeError:  # such as lists
                continue
            cells, distinct = int((codes >= 0).sum()), len(np.unique(codes[codes >= 0]))
            if distinct > 1 and cells - distinct >= _LEAST_REPEATS * cells:
                yield (
                    f"The identifier {name!r} repeats: {cells:,} rows have {distinct:,} values. If those "
                    f"rows belong together, name it with {terms().groups}, and if they are copies, drop them."
                )


def _beyond(
    structure: Structure,
    rows: np.ndarray,
    fill: Callable[[np.ndarray], np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
) -> Iterator[str]:
    if not len(rows):
        return
    numbers, margin = fill(rows)[:, : len(low)], _MARGIN * (high - low)
    outside = ((numbers < low - margin) | (numbers > high + margin)).any(0)
    ruled = [column for column in structure.rules.targets("derived", "low", "high") if column < len(low)]
    outside[[*ruled, *structure.schema.keys]] = False
    outside[[index + half for index in structure.schema.cosines for half in (0, 1)]] = False
    if names := structure.schema.numeric_names(outside):
        yield (
            f"Some fills of {listed(names)} lie beyond every observed value. If they are impossible, "
            f"use {terms().bounds}, or {terms().where} if the question does not apply."
        )
