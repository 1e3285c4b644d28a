"""What every format gives: its rows in parts, each with what it takes to write it back."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..data.stream import Stream


@dataclass(frozen=True)
class Part:
    table: pa.Table  # null in the gaps; a part of a text file may have no rows
    original: Any  # the same cells as the file has them


class File(Stream):
    path: Path
    rows: int
    schema: pa.Schema

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """The whole file in order, anew at each call."""

    def batches(self) -> Iterator[pa.Table]:
        """All rows in order, anew at each call. Every batch has some rows, and `schema`."""
        return (part.table for part in self.parts() if len(part.table))

    def values(self, part: Part, filled: pa.Table) -> pa.Table:
        """What goes into a file whose cells have types."""
        return filled

    def cells(self, part: Part, filled: pa.Table) -> pa.Table:
        """What goes into a text file of another format."""
        return self.values(part, filled)

    def gap_counts(self) -> list[int]:
        return [sum(counts) for counts in zip(*map(gap_counts, self.batches()), strict=True)]


def gap_counts(table: pa.Table) -> list[int]:
    return [pc.sum(pc.is_null(column, nan_is_null=True), min_count=0).as_py() for column in table.columns]
