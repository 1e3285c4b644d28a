"""Puts the sections together as a page."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..io.atomic import replacing
from ..sources.rows import Rows
from . import measures, sections
from .distributions import distributions
from .markup import Markup, join, tag
from .style import STYLE

_TITLE = "Imputation report"
_START = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


@dataclass(frozen=True, repr=False)
class Report:
    """Made by `Model.report`. A notebook shows it, and `html` is the whole page."""

    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, atomically. It needs no network and holds no scripts."""
        with replacing(path) as temporary:
            temporary.write_bytes(self.html.encode())

    def __repr__(self) -> str:
        return "<vadfast report: save it as an .html file, or show it in a notebook>"

    def _repr_html_(self) -> str:
        # A frame keeps the two style sheets apart. Without the base, its links would open the notebook.
        page = self.html.replace("<head>", '<head><base href="about:srcdoc">', 1)
        return str(tag("iframe", srcdoc=page, title=_TITLE, style="width:100%;height:44rem;border:0"))


def make_report(
    table: Rows,
    history: Mapping[str, Any],
    draw_rows: Callable[[Tensor, Tensor, int], Tensor],
    about: str,
) -> Report:
    """`draw_rows(values, known, draws)` gives the model's draws, and `about` describes it in a line."""

    def draw(values: np.ndarray, known: np.ndarray, draws: int) -> np.ndarray:
        return draw_rows(torch.tensor(values), torch.tensor(known), draws).numpy()

    gaps = measures.count_gaps(table)
    sample = measures.take_sample(table, gaps)
    parts = {
        "Overview": sections.overview(table, gaps),
        "Pattern of gaps": sections.pattern(table, gaps, sample),
        "Training": sections.training(history),
        "Distributions": distributions(table, gaps, sample, draw),
        "Held-out error": sections.errors(table, gaps, history),
        "Coverage": sections.coverage(table, gaps, sample, draw),
    }
    ids = {title: title.lower().replace(" ", "-") for title in parts}
    page = join(
        Markup(_START),
        tag("title", _TITLE),
        tag("style", Markup(STYLE)),
        Markup("</head><body>"),
        tag("header", tag("h1", _TITLE), tag("p.note", about)),
        tag("nav", *(tag("a", title, href=f"#{ids[title]}") for title in parts)),
        tag("main", *(tag("section", tag("h2", title), parts[title], id=ids[title]) for title in parts)),
        Markup("</body></html>\n"),
    )
    return Report(str(page))
