"""A table that is read a batch at a time, and never held whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

    from .frames.frame import Source

BATCH_CELLS = 1 << 20
# Each column of a batch has a fixed cost, so a wide table gets more cells.
LEAST_BATCH_ROWS = 2048


def batch_rows(columns: int) -> int:
    return max(LEAST_BATCH_ROWS, BATCH_CELLS // max(columns, 1))


class Stream(ABC):
    rows: int
    schema: "pa.Schema"

    @abstractmethod
    def batches(self) -> Iterator["pa.Table"]:
        """All rows in order, anew at each call. Every batch has some rows, and `schema`."""

    def numbered(self) -> Iterator[tuple[range, "pa.Table"]]:
        start = 0
        for batch in self.batches():
            yield range(start, start + len(batch)), batch
            start += len(batch)

    def sources(self) -> Iterator["Source"]:
        from .frames.frame import Source

        return (Source(batch, None, rows) for rows, batch in self.numbered())

    def whole(self) -> "Source":
        import pyarrow as pa

        from .frames.frame import Source

        return Source(pa.concat_tables(self.batches()), None)
