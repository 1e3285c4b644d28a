"""One self-contained HTML page on a table's gaps and how well a model fills them."""

from .page import Report, make_report

__all__ = ["Report", "make_report"]
