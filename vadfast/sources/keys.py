"""Counts the levels of keys in the whole of a large table, of which a subsample shows only some."""

from typing import cast

import numpy as np
import pyarrow as pa

from ..data.frames import cells
from ..data.frames.kinds import is_free_text
from ..data.identifiers import names_people
from ..data.schema import MOST_LEVELS, Column, key_column
from ..data.table import Source, Table
from .frame import FrameTable

Described = tuple[Column, str]  # as `Table.describe` gives it

_MOST_COUNTED = 4 * MOST_LEVELS  # beyond this, the rarest so far are forgotten


def with_all_levels(
    found: list[Described], given: list[str | None], sample: Table, whole: Source
) -> list[Described]:
    """Text that hardly repeats in the `sample` may yet be a key of the whole."""
    keys = {}
    for place, ((column, reason), kind) in enumerate(zip(found, given, strict=True)):
        if column.is_key or kind == "key" or (kind == "category" and column.kind == "passthrough"):
            keys[place] = column
        elif is_free_text(reason) and not names_people(str(column.name)):
            counts = np.bincount(sample.codes(place) + 1)[1:]
            # Each other row of a level is in the sample by the chance of its share.
            others = counts @ (counts - 1) / counts.sum() * whole.rows / sample.rows
            keys |= {place: column} if others >= 1 else {}
    counted = counted_in(whole, keys)
    return [
        counted[place] if place in keys and counted[place][0].is_key else each
        for place, each in enumerate(found)
    ]


def counted_in(source: Source, keys: dict[int, Column]) -> dict[int, Described]:
    """Each of the columns at those places as a key, in one pass."""
    parts: dict[int, list[pa.Table]] = {place: [] for place in keys}
    for batch in source.batches() if keys else ():
        for place, tables in parts.items():
            labels, counts = cells.counted(cast(FrameTable, batch).array(place))
            if len(labels):
                tables.append(pa.table({"label": labels, "count": counts}))
            if sum(map(len, tables)) > 2 * _MOST_COUNTED:
                tables[:] = [
                    _summed(tables).sort_by([("count", "descending"), ("label", "ascending")])[:_MOST_COUNTED]
                ]
    return {place: _as_key(keys[place], tables) for place, tables in parts.items()}


def _summed(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables, promote_options="permissive")
    table = table.group_by("label", use_threads=False).aggregate([("count", "sum")])
    return pa.table({"label": table["label"], "count": table["count_sum"]})


def _as_key(column: Column, tables: list[pa.Table]) -> Described:
    table = (
        _summed(tables).sort_by("label")
        if tables
        else pa.table({"label": [], "count": pa.array([], pa.int64())})
    )
    return key_column(
        column, table["count"].to_numpy(), lambda places: cells.labels_of(table["label"].take(places))
    )
