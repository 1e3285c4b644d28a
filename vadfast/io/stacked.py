"""A table and its draws as one long table, in the form that R's `mice::as.mids` takes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.frames.cells import family
from ..data.notices import warn
from ..data.schema import listed
from .base import Block, File, are_open, replaced_limits
from .spool import Spool
from .strings import TEXT, matches, without

_KEYS = (".imp", ".id")


class StackedFile(File):
    """Its parts arrive a batch of rows at a time, and leave a table at a time, so it keeps them on disk."""

    def __init__(self, source: File, draws: int) -> None:
        if taken := [name for name in _KEYS if name in source.schema.names]:
            raise ValueError(f"the table already has a column named {listed(taken)}, which --long adds")
        self.path, self.rows = source.path, source.rows * (1 + draws)
        self.schema = pa.schema([*(pa.field(name, pa.int64()) for name in _KEYS), *source.typed_schema()])
        self._parts, self._places = Spool(), defaultdict[int, list[int]](list)
        self._source, self._like_gaps = source, set[str]()
        self._limited: dict[str, None] = {}  # the names of the columns with detection limits

    def add(self, number: int, block: Block, filled: pa.Table) -> None:
        """The next rows of a draw. Those of the first also give table 0, which is the one with the gaps."""
        values = self._source.values(block, filled)
        for column in values.columns:
            if family(column.type) == "text":
                texts = pc.unique(column.cast(TEXT))
                self._like_gaps.update(texts.filter(matches(texts, "^(NA_*)?$")).to_pylist())
        gaps = {number: [pc.is_null(column, nan_is_null=True) for column in filled.columns]}
        if number == 1:
            pairs = dict(zip(filled.column_names, zip(block.table, filled, strict=True), strict=True))
            gaps[0] = [are_open(*pair) for pair in pairs.values()]
            self._limited |= {name: None for name, pair in pairs.items() if replaced_limits(*pair).true_count}
        for each, flags in gaps.items():
            part = self._source.with_kept(block, _with_gaps(values, flags))
            self._places[each].append(self._parts.append(part))

    def warn_of_limits(self) -> None:
        """Table 0 must have a gap wherever the draws differ, since that is how R finds the filled cells."""
        if self._limited:
            warn(
                f"the detection limits in {listed(list(self._limited))} are gaps where .imp is 0, so keep "
                f"{self.path} for the limits themselves"
            )

    def blocks(self) -> Iterator[Block]:
        for number in sorted(self._places):
            start = 1
            for table in map(self._parts.at, self._places[number]):
                keys = np.full(len(table), number), np.arange(start, start + len(table))
                start += len(table)
                yield Block(pa.table([*keys, *table.columns], self.schema.names), None)

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        return pa.table([each.cast(TEXT).fill_null(self._gap) for each in filled.columns], self.schema.names)

    @cached_property
    def _gap(self) -> str:
        """R reads NA as a gap even in quotes, and by default it reads an empty cell of text as a category."""
        spellings = itertools.chain(["NA", ""], ("NA" + "_" * count for count in itertools.count(1)))
        if (gap := next(each for each in spellings if each not in self._like_gaps)) != "NA":
            warn(f'NA is a value here, so gaps are written as "{gap}". In R, pass na.strings = "{gap}"')
        return gap


def _with_gaps(filled: pa.Table, gaps: list[pa.Array]) -> pa.Table:
    columns = [
        new if family(new.type) == "other" else without(new, own)
        for new, own in zip(filled.columns, gaps, strict=True)
    ]
    return pa.table(columns, filled.column_names)
