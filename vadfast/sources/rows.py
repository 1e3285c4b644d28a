"""Old names, kept until their users import from data.table."""

from ..data.table import LEAST_CHUNK_ROWS
from ..data.table import Source as Rows

__all__ = ["LEAST_CHUNK_ROWS", "Rows"]
