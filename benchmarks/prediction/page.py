"""The parts behind the page, and its tables and figures."""

from collections.abc import Sequence
from pathlib import Path

from vadfast.experiments.output import table
from vadfast.experiments.supervised import METHODS, TABLES
from vadfast.experiments.toys import TOYS

from ..harness.results import Record
from ..harness.running import Part
from ..harness.text import duration, times
from ..reproduction.experiments import reproduce
from . import gaps, regressors

_DEFAULT = "vad separate"
_EFFECTS = {
    "none": "Nothing",
    "one": "A gap in one number",
    "short": "The same, with 300 rows",
    "number": "The same, in a regression (RMSE)",
    "category": "A gap in the category",
    "interaction": "A gap times another column's value",
    "pair": "Whether exactly one of two cells is missing",
    "self-masking": "Nothing, but high values go missing more often",
}


def classifiers(name: str, data: Path) -> Record:
    """By table and method."""
    runs = reproduce(name, data).set_index(["table", "method"])
    return {each: runs.loc[each].to_dict("index") for each in (*TABLES, *TOYS)}


PARTS = {
    "classifiers": Part(classifiers, ["supervised"]),
    "gaps": Part(gaps.gaps, list(gaps.TABLES)),
    "regressors": Part(regressors.regressors, ("california", "wine_white", "airfoil", "concrete")),
}


def figures(cases: Record) -> dict[str, str]:
    tables = cases["classifiers"]["supervised"]
    pairs = [(tables[name][_DEFAULT], tables[name]["boosting"]) for name in TABLES]
    slower = [ours["fit_seconds"] / boosting["fit_seconds"] for ours, boosting in pairs]
    effects = ([label, *_lowest_in_bold(cases["gaps"][name], "{:.3f}")] for name, label in _EFFECTS.items())
    regressions = (
        [name, f"{each['rows']:,}", *_lowest_in_bold(each["errors"], "{:#.3g}"), f"{each['coverage']:.0%}"]
        for name, each in cases["regressors"].items()
    )
    return {
        "classifiers_table": _classifiers(tables, TABLES),
        "toys_table": _classifiers(tables, TOYS),
        "classifier_wins": str(sum(ours["log_loss"] < boosting["log_loss"] for ours, boosting in pairs)),
        "classifier_least_time": times(min(slower)),
        "classifier_most_time": times(max(slower)),
        "gaps_table": table(
            ["What else the label depends on", "Default", "`use_gaps=False`", "Boosting", "Stopped"], effects
        ),
        "regressors_table": table(["Table", "Training rows", "vadfast", "Boosting", "Coverage"], regressions),
    }


def _lowest_in_bold(losses: Record, form: str) -> list[str]:
    texts, lowest = map(form.format, losses.values()), form.format(min(losses.values()))
    return [f"**{text}**" if text == lowest else text for text in texts]


def _classifiers(tables: Record, names: Sequence[str]) -> str:
    def column(runs: Record) -> list[str]:
        losses = _lowest_in_bold({method: runs[method]["log_loss"] for method in METHODS}, "{:.3f}")
        rest = (f"{runs[each]['accuracy']:.3f}, {duration(runs[each]['fit_seconds'])}" for each in METHODS)
        return list(map("{}, {}".format, losses, rest))

    return table(["Method", *names], zip(METHODS, *(column(tables[name]) for name in names), strict=True))
