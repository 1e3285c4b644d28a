"""What `fit` trains on: a table that fits in memory, and a way through all the rows of one that does not."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..data.schema import CATEGORICAL, Schema
from ..data.stream import Stream, batch_rows
from ..data.table import Table
from .inputs import Opened, batches_of, fitted_table, given_kinds, open_input, read_as
from .subsample import Sampler

if TYPE_CHECKING:
    from ..data.frames.frame import Source


def most_rows(columns: int) -> int:
    return min(max(2**25 // columns, 2**16), 2**18)


@dataclass(frozen=True)
class TrainingData:
    """
    Attributes:
        table: The whole input if it has at most `most_rows`, else a sample of about that many, in its order.
        rows: Of the whole input.
        positions: The sample's rows in the input, sorted. None if `table` is whole.
    """

    table: Table
    rows: int
    positions: np.ndarray | None
    _tables: Callable[[], Iterator[Table]] = field(repr=False)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Every row of the input, as `Table.chunks` gives them under `table.schema`."""
        for table in self._tables():
            start = table.first_row
            for rows, values in table.chunks():
                yield slice(start + rows.start, start + rows.stop), values

    def glimpse(self) -> tuple[int, int]:
        """Enough to tell that the input has been replaced: its length, and a checksum of its first rows."""
        _, values = next(self.chunks())
        return self.rows, zlib.crc32(values.nan_to_num(np.inf).cpu().numpy().tobytes())


def training_data(
    X: Any, mask: Any, kinds: Any, random: np.random.Generator, schema: Schema | None = None
) -> TrainingData:
    """With a `schema`, X is read as the model that has it reads new rows, and `kinds` is not used."""
    opened = open_input(X, mask)
    sample, positions = working_sample(opened, kinds, random, schema)
    table = fitted_table(sample, kinds) if schema is None else read_as(sample, schema)
    if positions is None:
        return TrainingData(table, table.rows, None, lambda: iter([table]))
    return TrainingData(table, opened.rows, positions, lambda: batches_of(opened, table.schema))


def working_sample(
    opened: Opened, kinds: Any, random: np.random.Generator, schema: Schema | None
) -> tuple["Table | Source", np.ndarray | None]:
    given = given_kinds(opened, kinds, schema)
    if opened.rows <= most_rows(len(given)):
        return opened.whole() if isinstance(opened, Stream) else opened, None
    sampler = Sampler(opened.rows, len(given), most_rows(len(given)), random)
    if isinstance(opened, Table):
        return _sample_array(opened, given, sampler), sampler.positions()
    from .frame_subsample import sample_frame, sample_stream

    if isinstance(opened, Stream):
        return sample_stream(opened, given, sampler), sampler.positions()
    return sample_frame(opened, given, sampler), sampler.positions()


def _sample_array(table: Table, kinds: list[str | None], sampler: Sampler) -> Table:
    places = [place for place, kind in enumerate(kinds) if kind != "passthrough"]
    for rows in table.slices(batch_rows(len(kinds))):
        columns = table.read_places(rows, places if len(places) < len(kinds) else slice(None)).T.contiguous()
        for place, values in zip(places, columns.cpu().numpy(), strict=True):
            forced = sampler.forced[place]
            forced.count(rows.start, ~np.isnan(values))
            forced.numbers(rows.start, values)
            if kinds[place] in CATEGORICAL and forced.wants_categories:
                forced.categories(rows.start, values)
    return table.take(sampler.positions())
