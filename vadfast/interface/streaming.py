"""Fills an Arrow stream as it is read, for a model whose rows stand alone."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ..data.schema import Label, Name
from ..data.table import warn_of_unseen
from ..io.spooled import Stream
from ..sources.frame import FrameTable
from ..sources.reconciliation import StreamTypes

if TYPE_CHECKING:
    from .runner import Plan, Runner


def filled_stream(X: Any, runner: "Runner", plan: "Plan") -> pa.RecordBatchReader:
    stream, schema, completion = Stream(X), runner.structure.schema, runner.completion()
    empty = FrameTable(stream.schema.empty_table()).under(schema)
    types = StreamTypes(stream.schema, schema, plan(completion, empty))

    def batches() -> Iterator[pa.RecordBatch]:
        unseen = dict[Name, list[Label]]()
        for batch in stream.batches():
            table = FrameTable(batch, None, range(stream.rows - len(batch), stream.rows)).under(schema)
            warn_of_unseen({name: labels for name, labels in table.unseen().items() if name not in unseen})
            unseen |= table.unseen()
            table.positions = range(len(batch))  # from which its detection limits count
            with runner.imputer.working():
                [filled] = table.filled(plan(completion, table))
            yield from types.conform(batch, filled).to_batches()
        completion.warn_of_broken_rules()

    return pa.RecordBatchReader.from_batches(types.arrow_schema, batches())
