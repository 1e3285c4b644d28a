"""An old name, kept until persistence calls `new_frame`."""

from typing import Any

from ..schema import Schema
from .libraries import new_frame


class BlankFrameTable:
    def __init__(self, rows: int, schema: Schema, container: str) -> None:
        self._schema, self._container = schema, container

    def finish(self, values: Any) -> Any:
        return new_frame(values, self._schema, self._container)
