"""Finds the rules that a training table obeys, and drops those that new rows break."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.ranks import Ranks
from ..data.tensors import read_tensor
from ..kernels.randomness import generator
from ..regressions.stage import Regressions
from ..rules.constraints import Found
from ..rules.finding.relations import confirmed, find_relations
from ..rules.finding.sums import MOST_PARTS
from ..sources.training_data import TrainingData
from .validation.copies import are_copies

_MOST_ROWS, _MOST_CELLS, _LEAST_ROWS = 16_384, 1 << 20, 1024  # that are searched
_MOST_TOTALS = 64


def find_rules(data: TrainingData, regressions: Regressions, seed: int, ranks: Ranks) -> tuple[Found, ...]:
    """The rank with the most rows searches a sample of them, and then every row of every rank is checked."""
    table, found = data.observed.table, None
    if ranks.index == ranks.lead:
        size = min(_MOST_ROWS, max(_MOST_CELLS // table.columns, _LEAST_ROWS))
        places = generator(seed, "rules").permutation(table.rows)[:size]
        rows, places = (
            read_tensor(table, places).cpu(),
            places if data.positions is None else data.positions[places],
        )
        # A row's copies are no further evidence. Rows that are alike by chance, as counts are, remain.
        is_new = ~are_copies(rows)
        sequence = places if data.order is None else data.order.argsort()[places]
        found = find_relations(rows.numpy()[is_new], sequence[is_new], table.schema, _totals(regressions))
    return still_true(ranks.gather(found)[ranks.lead] or (), data, ranks)


def still_true(found: Sequence[Found], data: TrainingData, ranks: Ranks) -> tuple[Found, ...]:
    chunks = (values.cpu().numpy() for _, values in data.observed.chunks())
    return confirmed(found, chunks, data.observed.table.schema, ranks)


def _totals(regressions: Regressions) -> Iterator[tuple[int, list[int]]]:
    """The numbers that the normal all but determines, each with its partners, by their places in X."""
    found, places = [], np.array(regressions.schema.modelled)
    for block in regressions.blocks:
        features, precision = block.features, block.normal.precision.cpu().numpy()
        is_number = ((features.level < 0) & ~features.is_bent).cpu().numpy()
        own, sureness = places[features.column.cpu().numpy()], precision.diagonal()
        for total in np.flatnonzero(is_number & (block.is_own & block.normal.are_determined).cpu().numpy()):
            partial = np.abs(precision[total]) / np.sqrt(sureness) * is_number
            order = [
                each for each in (-partial).argsort()[: MOST_PARTS + 1] if each != total and is_number[each]
            ]
            found.append((-sureness[total], int(own[total]), own[order].tolist()))
    return ((total, partners) for _, total, partners in sorted(found)[:_MOST_TOTALS])
