"""What every format gives: its rows in blocks, each with what it takes to write it back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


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

    def values(self, block: Block, filled: pa.Table) -> pa.Table:
        """What goes into a file whose cells have types."""
        return filled

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        """What goes into a text file of another format."""
        return self.values(block, filled)

    def with_kept(self, block: Block, table: pa.Table) -> pa.Table:
        """Puts back the observed cells that the model cannot read, and so was shown as gaps."""
        return table

    def gap_counts(self) -> list[int]:
        return [sum(counts) for counts in zip(*map(gap_counts, self.batches()), strict=True)]


def gap_counts(table: pa.Table) -> list[int]:
    return [pc.sum(pc.is_null(column, nan_is_null=True), min_count=0).as_py() for column in table.columns]
