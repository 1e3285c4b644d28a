"""What `fit` trains on: a table in memory, which for a large X is a subsample, and a way through all of X."""

import zlib
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.schema import Schema
from ..data.subsample import Sampler
from ..data.table import Chunks, Source, Table
from .inputs import open_source
from .schema_inference import given_kinds, place_of, with_inferred_schema, with_new_categories


def most_rows(columns: int) -> int:
    return min(max(2**25 // columns, 2**16), 2**18)


@dataclass(frozen=True)
class TrainingData:
    """X as training reads it.

    Attributes:
        table: All of X if it has at most `most_rows`, and otherwise a subsample of about that many.
        rows: How many X has.
        positions: The subsample's rows in X, sorted. It is None if `table` is all of X.
    """

    source: Source
    table: Table
    rows: int
    positions: np.ndarray | None

    def chunks(self) -> Chunks:
        """Every row of X, under the table's schema."""
        if self.positions is None:
            yield from self.table.chunks()
        else:
            for batch in self.source.batches():
                yield from batch.under(self.table.schema).chunks()

    def under_schema(self) -> Source:
        return self.table if self.positions is None else self.source.read_as(self.table.schema)

    def glimpse(self) -> tuple[int, int]:
        """Enough to tell that X has been replaced: its length, and a checksum of its first rows."""
        _, values = next(self.chunks())
        return self.rows, zlib.crc32(values.nan_to_num(np.inf).cpu().numpy().tobytes())


def training_data(
    X: Any,
    mask: Any,
    kinds: Any,
    random: np.random.Generator,
    schema: Schema | None = None,
    amounts: Container[Any] | None = (),
    groups: Any = None,
    adds_categories: bool = False,
) -> TrainingData:
    """With a `schema`, X is read as the model that has it reads new rows.

    Args:
        amounts: The columns that other options treat as numbers, so that they are not taken for categories.
            None stands for all.
        groups: A column that is passed through, unless `kinds` names it.
        adds_categories: Whether the `schema` gains those that X has and it lacks.
    """
    source = open_source(X, mask, kinds=kinds, schema=schema)
    if schema is None:
        given = given_kinds(source, kinds)
        if groups is not None and given[place := place_of(source, groups, "groups")] is None:
            given[place], kinds = "passthrough", {**(kinds or {}), groups: "passthrough"}
    else:
        given = ["passthrough"] * len(source.names)
        for place, column in schema.match(source.names, source.named).items():
            given[place] = column.kind
    if source.rows <= (size := most_rows(len(given))):
        table, positions = source.whole(), None
    else:
        table = source.subsample(Sampler(source.rows, given, size, random))
        positions = np.asarray(table.positions) if table.rows < source.rows else None
    amounts = source.names if amounts is None else amounts
    whole = None if positions is None else source
    if schema is None:
        table = with_inferred_schema(table, kinds, amounts, whole)
    else:
        table = table.read_as(with_new_categories(schema, table, whole) if adds_categories else schema)
    return TrainingData(source, table, source.rows, positions)
