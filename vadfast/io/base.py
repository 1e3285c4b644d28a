"""What every format gives: its rows in blocks, each with what it takes to write it back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..data.frames.cells import are_limits, family
from .strings import TEXT


@dataclass(frozen=True)
class Block:
    table: pa.Table  # null in the gaps; a block of a text file may have no rows
    original: Any  # the same cells as the file has them


class File(ABC):
    """A table on disk, which is read a block at a time."""

    path: Path
    rows: int
    schema: pa.Schema
    losses: Sequence[str] = ()  # what it holds that a copy in its own format would lack, such as "notes"

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """The whole file in order, anew at each call."""

    def __fspath__(self) -> str:
        return str(self.path)

    def batches(self) -> Iterator[pa.Table]:
        """All rows in order, anew at each call. Every batch has some rows, and `schema`."""
        return (block.table for block in self.blocks() if len(block.table))

    def typed(self, block: Block, filled: pa.Table) -> pa.Table:
        """With numbers in the columns that the model was shown as text only for their detection limits."""
        return filled

    def typed_schema(self) -> pa.Schema:
        empty = self.schema.empty_table()
        return self.typed(Block(empty, None), empty).schema

    def values(self, block: Block, filled: pa.Table) -> pa.Table:
        """What goes into a file whose cells have types."""
        return self.typed(block, filled)

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        """What goes into a text file of another format."""
        return self.values(block, filled)

    def with_kept(self, block: Block, table: pa.Table) -> pa.Table:
        """Puts back the observed cells that the model cannot read, and so was shown as gaps."""
        return table

    def markers(self, place: int) -> pa.Array:
        """The values that `--na` makes gaps in a column of numbers or dates."""
        return pa.nulls(0)

    def rounding(self, place: int, value: float) -> float:
        """The step to which a column's fills are rounded near this value, or 0."""
        type = self.schema.types[place]
        return 10.0**-type.scale if pa.types.is_decimal(type) else 0

    def gap_counts(self) -> list[int]:
        return [sum(counts) for counts in zip(*map(gap_counts, self.batches()), strict=True)]


def replaced_limits(before: pa.ChunkedArray, after: pa.ChunkedArray) -> pa.Array:
    """Which of a column's cells were detection limits, and are no longer. In a category, <18 stays."""
    if family(before.type) != "text" or before.equals(after):
        return pa.repeat(False, len(before))
    if (flags := are_limits(before.cast(TEXT).combine_chunks())).any():
        flags = flags & ~are_limits(after.cast(TEXT).combine_chunks())
    return pa.array(flags)


def are_open(before: pa.ChunkedArray, after: pa.ChunkedArray) -> pa.Array:
    """Which of a column's cells take their value from `after`: its gaps and its detection limits."""
    return pc.or_(pc.is_null(before, nan_is_null=True).combine_chunks(), replaced_limits(before, after))


def open_counts(before: pa.Table, after: pa.Table) -> list[int]:
    return [are_open(*each).true_count for each in zip(before.columns, after.columns, strict=True)]


def gap_counts(table: pa.Table) -> list[int]:
    return [pc.sum(pc.is_null(column, nan_is_null=True), min_count=0).as_py() for column in table.columns]
