"""An old name, kept until the report imports `Source` from data.table."""

from ..data.table import Source as Rows

__all__ = ["Rows"]
