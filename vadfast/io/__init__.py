"""Users' files to Arrow tables (`readers`), and filled tables back to files like them (`writers`).

`outputs` and `npy` do not import Arrow, so that arrays never wait for it.
"""

import importlib
from typing import Any

_MODULES = {"read_parquet": "readers", "writing": "writers", "File": "base", "Part": "base"}


def __getattr__(name: str) -> Any:
    """For callers that do not yet import these names from their modules."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
