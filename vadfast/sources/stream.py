"""An Arrow stream as a source that can be read again. Its filled copies are streams too."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..data.table import Filling
from ..io.outputs import check_outputs
from ..io.spool import Spool
from ..io.spooled import restored, serialised
from ..io.writers import check_holds
from .file import FileSource


class StreamSource(FileSource):
    def filled(self, filling: Filling) -> list[Any]:
        """The copies are made together and may be read in any order, so they wait on disk."""
        spool, starts, schemas = Spool(), [list[int]() for _ in range(filling.n)], list[pa.Schema]()
        for _, tables in self._filled_blocks(filling):
            for own, table in zip(starts, tables, strict=True):
                own.append(spool.append(serialised(table)))
                schemas = [pa.unify_schemas([*schemas, table.schema], promote_options="default")]
        schema = schemas[0] if schemas else self._file.schema

        def batches(own: list[int]) -> Iterator[pa.RecordBatch]:
            for start in own:
                yield from restored(spool.at(start)).cast(schema).to_batches()

        return [pa.RecordBatchReader.from_batches(schema, batches(own)) for own in starts]

    def save(self, paths: Sequence[Path], filling: Filling) -> None:
        check_outputs(paths)
        check_holds(paths, self._file)
        self.save_copies(paths, filling)
