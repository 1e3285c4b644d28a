"""Small text files for the tests of the reader."""

import pyarrow as pa

from vadfast.io import readers
from vadfast.io.options import ReadOptions


def opened(path, **options):
    source = readers.read(path, ReadOptions(**options))
    source.table = pa.concat_tables(source.batches())
    return source


def column(*cells):
    """A file whose column x has these cells."""
    return "".join(
        f"{row};{cell}\n" for row, cell in zip(["n", *range(len(cells))], ["x", *cells], strict=True)
    )
