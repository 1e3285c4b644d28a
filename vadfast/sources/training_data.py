"""What `fit` trains on: a table in memory, which for a large X is a subsample, and a way through all of X."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..data.schema import Schema
from ..data.subsample import Sampler
from ..data.table import Source, Table
from ..data.tensors import TensorChunks, as_tensors
from ..kernels.randomness import generator
from .censoring import substituted
from .inputs import open_source
from .schema_inference import (
    NO_HINTS,
    Hints,
    given_kinds,
    place_of,
    with_inferred_schema,
    with_new_categories,
)


def most_rows(columns: int) -> int:
    return min(max(2**25 // columns, 2**16), 2**18)


@dataclass(frozen=True)
class TrainingData:
    """X as training reads it.

    Attributes:
        table: All of X if it has at most `most_rows`, and otherwise a subsample of about that many.
        rows: How many X has.
        positions: The subsample's rows in X, sorted. It is None if `table` is all of X.
        logged: The columns with detection limits that are best modelled as logarithms.
        censored: The table with gaps at its detection limits, if it has values there.
        order: X's rows by group and time, if it has those.
    """

    source: Source
    table: Table
    rows: int
    positions: np.ndarray | None
    logged: tuple[int, ...] = field(default=(), kw_only=True)
    censored: Table | None = field(default=None, kw_only=True)
    order: np.ndarray | None = field(default=None, kw_only=True)

    @property
    def observed(self) -> "TrainingData":
        """With X's own columns and cells, and nothing that was made up for training."""
        return replace(self, table=self.censored, censored=None) if self.censored else self

    def with_substitutes(self, seed: int) -> "TrainingData":
        """With a value in each cell that is beyond a detection limit."""
        table, logged = substituted(self.table, generator(seed, "substitutes"))
        return self if table is self.table else replace(self, table=table, logged=logged, censored=self.table)

    def tables(self) -> Iterator[Table]:
        """Every row of X, under the table's schema."""
        if self.positions is None:
            yield self.table
            return
        for batch in self.source.batches():
            table = batch.under(self.table.schema)
            yield (
                substituted(table, generator(batch.positions[0], "substitutes")).table
                if self.censored
                else table
            )

    def chunks(self) -> TensorChunks:
        for table in self.tables():
            yield from as_tensors(table.chunks())

    def under_schema(self) -> Source:
        return self.table if self.positions is None else self.source.read_as(self.table.schema)

    def glimpse(self) -> tuple[int, int]:
        """Enough to tell that X has been replaced: its length, and a checksum of its first rows."""
        _, values = next(self.observed.chunks())
        return self.rows, zlib.crc32(values.nan_to_num(np.inf).cpu().numpy().tobytes())


def training_data(
    X: Any,
    mask: Any,
    kinds: Any,
    random: np.random.Generator,
    schema: Schema | None = None,
    hints: Hints = NO_HINTS,
    groups: Sequence[Any] = (),
    adds_categories: bool = False,
) -> TrainingData:
    """With a `schema`, X is read as the model that has it reads new rows.

    Args:
        groups: Columns that are passed through, unless `kinds` names them.
        adds_categories: Whether the `schema` gains those that X has and it lacks.
    """
    source = open_source(X, mask, kinds=kinds, schema=schema)
    if schema is None:
        given = given_kinds(source, kinds)
        for name in groups:
            if given[place := place_of(source, name, "groups")] is None:
                given[place], kinds = "passthrough", {**(kinds or {}), name: "passthrough"}
    else:
        given = ["passthrough"] * len(source.names)
        for place, column in schema.match(source.names, source.named).items():
            given[place] = column.kind
    if source.rows <= (size := most_rows(len(given))):
        table, positions = source.whole(), None
    else:
        table = source.subsample(Sampler(source.rows, given, size, random))
        positions = np.asarray(table.positions) if table.rows < source.rows else None
    whole = None if positions is None else source
    if schema is None:
        table = with_inferred_schema(table, kinds, hints, whole)
    else:
        table = table.read_as(with_new_categories(schema, table, whole) if adds_categories else schema)
    return TrainingData(source, table, source.rows, positions)
