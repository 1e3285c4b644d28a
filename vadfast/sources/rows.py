"""Old names, kept until their users import from data.table.

`Rows(X, mask, schema)` is now `open_source(X, mask).read_as(schema)`, and its `chunks` takes the device.
"""

from ..data.table import LEAST_CHUNK_ROWS
from ..data.table import Source as Rows

__all__ = ["LEAST_CHUNK_ROWS", "Rows"]
