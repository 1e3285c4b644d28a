"""Puts the sections together as a page."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.table import Source
from ..io.outputs import replacing
from . import sections
from .distributions import distributions
from .markup import tag
from .profile import Draw, Profile
from .style import STYLE

_TITLE = "Imputation report"
_HEAD = (
    '<head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    f"<title>{_TITLE}</title><style>{STYLE}</style></head>"
)


@dataclass(frozen=True, repr=False)
class Report:
    """A page on a table's gaps and how well a model fills them, as `Model.report` returns it.

    A notebook shows it in place, and `save` writes it to a file.

    Attributes:
        html: The whole page.

    Examples:
        >>> import numpy as np
        >>> import vadfast
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
        >>> X[::4, 0] = np.nan
        >>> report = vadfast.fit(X, epochs=5).report(X)
        >>> "<h2>Coverage</h2>" in report.html
        True
        >>> report.save("report.html")
    """

    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file, atomically. It needs no network and holds no scripts.

        Examples:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> vadfast.fit(X, epochs=2, effort="fast").report(X).save("report.html")
        """
        with replacing(path) as temporary:
            temporary.write_bytes(self.html.encode())

    def __repr__(self) -> str:
        return "<vadfast report: save it as an .html file, or show it in a notebook>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's style sheet apart from the notebook's. Without the base element, the
        # page's links would open the notebook inside that frame.
        page = self.html.replace("<head>", '<head><base href="about:srcdoc">', 1)
        return str(tag("iframe", srcdoc=page, title=_TITLE, style="width:100%;height:44rem;border:0"))


def make_report(
    table: Source,
    history: Mapping[str, Any],
    draw_rows: Draw,
    about: str,
    advice: Sequence[str] = (),
    rules: Sequence[str] = (),
) -> Report:
    """The report on a table. The model gives its history, draws, a line `about` itself, advice and rules."""
    profile = Profile(table, draw_rows)
    parts = {
        "Overview": sections.overview(profile),
        **({"Suggestions": tag("ul", *(tag("li", line) for line in advice))} if advice else {}),
        **({"Rules": sections.rules(rules)} if rules else {}),
        "Pattern of gaps": sections.pattern(profile),
        "Training": sections.training(history),
        "Distributions": distributions(profile),
        "Held-out error": sections.errors(profile, history),
        "Coverage": sections.coverage(profile),
    }
    ids = {title: title.lower().replace(" ", "-") for title in parts}
    header = tag("header", tag("h1", _TITLE), tag("p.note", about))
    nav = tag("nav", *(tag("a", title, href=f"#{ids[title]}") for title in parts))
    main = tag("main", *(tag("section", tag("h2", title), parts[title], id=ids[title]) for title in parts))
    return Report(f'<!DOCTYPE html>\n<html lang="en">{_HEAD}<body>{header}{nav}{main}</body></html>\n')
