"""A table and its draws as one long table, in the form that R's `mice::as.mids` takes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..data.schema import listed
from .base import Block, File
from .csv.blocks import Spool
from .strings import TEXT

_KEYS = (".imp", ".id")


class StackedFile(File):
    """Its parts arrive a batch of rows at a time, and leave a table at a time, so it keeps them on disk."""

    def __init__(self, source: File, draws: int) -> None:
        if taken := [name for name in _KEYS if name in source.schema.names]:
            raise ValueError(f"the table already has a column named {listed(taken)}, which --long adds")
        self.path, self.rows = source.path, source.rows * (1 + draws)
        self.schema = pa.schema([*(pa.field(name, pa.int64()) for name in _KEYS), *source.schema])
        self._parts, self._places = Spool(), defaultdict[int, list[int]](list)

    def add(self, number: int, table: pa.Table) -> None:
        """The next rows of a table. Number 0 is the one with the gaps."""
        self._places[number].append(self._parts.append(table))

    def blocks(self) -> Iterator[Block]:
        for number in sorted(self._places):
            start = 1
            for table in map(self._parts.at, self._places[number]):
                keys = np.full(len(table), number), np.arange(start, start + len(table))
                start += len(table)
                yield Block(pa.table([*keys, *table.columns], self.schema.names), None)

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        """R would read an empty cell of text as a category."""
        return pa.table([column.cast(TEXT).fill_null("NA") for column in filled.columns], self.schema.names)
