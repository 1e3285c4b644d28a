"""Opens whatever a user passes as X.

The modules for frames and files are imported only when one arrives, so that arrays do not wait for Arrow.
"""

import os
from collections.abc import Mapping
from typing import Any

from ..data.schema import Schema
from ..data.table import Source, check_shape, is_frame
from .array import ArrayTable

_STREAMS = ("__arrow_c_stream__", "collect_batches", "scanner", "scan_batches")
_IN_MEMORY = {
    ("pandas", "DataFrame"),
    ("pandas", "Series"),
    ("polars", "DataFrame"),
    ("polars", "Series"),
    ("pyarrow", "Table"),
}


def is_stream(X: Any) -> bool:
    """A frame in memory gives an Arrow stream too, but comes back in its own container."""
    if not any(hasattr(type(X), name) for name in _STREAMS):
        return False
    return _IN_MEMORY.isdisjoint(
        (each.__module__.partition(".")[0], each.__name__) for each in type(X).__mro__
    )


def open_source(
    X: Any, mask: Any = None, *, kinds: Any = None, schema: Schema | None = None, allow_empty: bool = False
) -> Source:
    """X with its form checked. `allow_empty` lets a frame have no rows.

    A text file has no types, so it is parsed as the model's `schema` says, or else as the user's `kinds` do.
    """
    source: Source
    if Source in type(X).__mro__:  # one that has been opened already
        source = X
    elif isinstance(
        X, str | os.PathLike
    ):  # or a File, which the command line has opened with its own options
        from .file import FileSource, opened

        if mask is not None:
            raise ValueError("mask cannot go with a path; in the file, make the gaps null or NaN")
        source = FileSource(opened(X, kinds, schema))
    elif is_stream(X):
        from ..io.spooled import SpooledStream
        from .stream import StreamSource

        if mask is not None:
            raise ValueError("mask cannot go with a stream; in it, make the gaps null or NaN")
        source = StreamSource(SpooledStream(X))
    elif isinstance(X, Mapping) or (isinstance(X, list | tuple) and X and isinstance(X[0], Mapping)):
        from ..data.frames.records import Records
        from .frame import FrameTable

        if mask is not None:
            raise ValueError("mask cannot go with dicts; leave a gap's key out, or make it None")
        single = isinstance(X, Mapping)
        source = FrameTable(Records([X] if isinstance(X, Mapping) else X, schema, single))
    elif is_frame(X) or is_frame(mask):
        from .frame import FrameTable, mask_array

        source = FrameTable(X, mask) if is_frame(X) else ArrayTable(X, mask_array(mask))
    else:
        source = ArrayTable(X, mask)
    if source.rows or not (allow_empty and (is_frame(X) or is_stream(X))):
        check_shape((source.rows, len(source.names)))
    return source
