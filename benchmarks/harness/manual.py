"""Writes the results into the manual, at marks that a reader does not see.

A figure is the word before its mark, as in `0.27<!--row_ms--> ms`. A table or a paragraph follows its mark,
which has a line of its own, after one blank line.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from matplotlib.figure import Figure

from vadfast.experiments.output import table

from .pages import PAGES, PARTS, PLOTS, SLOW_PARTS
from .results import ROOT, Results

MARK = re.compile(r"<!--(\w+)-->")
_FIGURE = re.compile(r"[^\s(*>]+<!--(\w+)-->")
_BLOCK = re.compile(r"^<!--(\w+)-->\n\n(?:.+\n)+", re.MULTILINE)
_CORES = 2  # for which the manual gives the time of a run


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def figures(results: Results) -> dict[str, str]:
    cases = {name: part["cases"] for name, part in results.items()}
    found = {name: text for page in PAGES for name, text in page.figures(cases).items()}
    return found | _provenance(results) | _minutes(results)


def _provenance(results: Results) -> dict[str, str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, part in sorted(results.items()):
        groups.setdefault((part["commit"], part["machine"]), []).append(f"`{name}`")
    rows = ([", ".join(names), *where] for where, names in groups.items())
    return {"provenance": table(["Parts", "Commit", "Machine"], rows)}


def _minutes(results: Results) -> dict[str, str]:
    """On the wall clock. The cases of a part that is not alone share the cores."""
    minutes = {
        name: results[name]["seconds"] / 60 / (1 if part.alone else _CORES) for name, part in PARTS.items()
    }
    slow = sum(map(minutes.pop, SLOW_PARTS))
    return {"benchmark_minutes": f"{sum(minutes.values()):.0f}", "paper_minutes": f"{slow:.0f}"}


def with_figures(text: str, found: Mapping[str, str]) -> str:
    text = _BLOCK.sub(lambda mark: f"<!--{mark[1]}-->\n\n{found[mark[1]]}\n", text)
    return _FIGURE.sub(lambda mark: f"{found[mark[1]]}<!--{mark[1]}-->", text)


def plot_digest(plot: Callable[..., Figure], results: Results) -> str:
    """Of what a plot shows: the parts that its parameters name. A picture's own bytes vary by machine."""
    shown = [results[name]["cases"] for name in inspect.signature(plot).parameters]
    return hashlib.sha256(json.dumps(shown).encode()).hexdigest()[:16]


def rewrite(results: Results) -> None:
    found = figures(results)
    for page in pages():
        page.write_text(with_figures(page.read_text("utf-8"), found), "utf-8")
    for name, plot in PLOTS.items():
        figure = plot(*(results[part]["cases"] for part in inspect.signature(plot).parameters))
        figure.savefig(
            ROOT / "docs" / "images" / name, dpi=110, metadata={"Comment": plot_digest(plot, results)}
        )
