"""The parts behind the page, and its tables, figures and plot."""

from statistics import fmean, geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from vadfast.experiments.output import table

from ..data.tables import SHORT, WIDE
from ..harness.results import Record
from ..harness.running import Part
from ..harness.text import capitalised, duration, percent_less, sized, times
from . import fills, pipelines
from .pipelines import PEER

_NARROW = ("airfoil", "california", "concrete", "dry_bean", "letter", "magic")
PARTS = {
    "large": Part(pipelines.large, list(pipelines.FILES)),
    "categories": Part(fills.categories, ("penguins", "titanic", "adult", "nhanes")),
    "narrow": Part(fills.narrow, _NARROW),
    "wide": Part(fills.wide, WIDE + SHORT),
    "drift": Part(pipelines.drift, list(pipelines.PERIODS)),
    "update": Part(pipelines.update, ["flights"]),
    "unseen": Part(fills.unseen, _NARROW),
}
_PERIODS = {
    "flights": "Flights of January and February, and of July",
    "storms": "Storms before 1995, and after 2010",
}


def figures(cases: Record) -> dict[str, str]:
    return (
        _large(cases["large"])
        | _narrow(cases["narrow"])
        | _wide(cases["wide"])
        | _categories(cases["categories"])
        | _new_rows(cases["unseen"], cases["drift"], cases["update"]["flights"])
    )


def _means(tables: Record) -> Record:
    """By method, the geometric mean of each figure over the tables."""
    runs = [each["methods"] for each in tables.values()]
    return {
        method: {key: geometric_mean(run[method][key] for run in runs) for key in own}
        for method, own in runs[0].items()
    }


def _errors_and_times(tables: Record) -> str:
    rows = {sized(name, each["shape"]): each["methods"] for name, each in tables.items()}
    rows["Geometric mean"] = means = _means(tables)
    cells = (
        [label, *(f"{run['error']:.3f} ({duration(run['seconds'])})" for run in methods.values())]
        for label, methods in rows.items()
    )
    return table(["Table", *map(capitalised, means)], cells)


def _large(tables: Record) -> dict[str, str]:
    ours, peer = _means(tables).values()
    flights, flights_peer = tables["flights"]["methods"].values()
    runs = [each["methods"].values() for each in tables.values()]
    return {
        "large_table": _errors_and_times(tables),
        "large_less_error": percent_less(ours["error"], peer["error"]),
        "large_time": times(ours["seconds"] / peer["seconds"]),
        "large_worst_time": times(max(own["seconds"] / other["seconds"] for own, other in runs)),
        "flights_less_error": percent_less(flights["error"], flights_peer["error"]),
        "flights_speed": times(flights_peer["seconds"] / flights["seconds"]),
        "flights_filling_speed": times(flights_peer["filling"] / flights["filling"]),
    }


def _narrow(tables: Record) -> dict[str, str]:
    means = _means(tables)
    ours, forest = means["vadfast balanced"], means["chained forest"]
    return {
        "narrow_table": _errors_and_times(tables),
        "narrow_less_error": percent_less(ours["error"], forest["error"]),
        "narrow_speed": times(forest["seconds"] / ours["seconds"]),
    }


def _wide(tables: Record) -> dict[str, str]:
    def wins(names: tuple[str, ...]) -> str:
        runs = (tables[name]["methods"] for name in names)
        return str(sum(min(run, key=lambda method: run[method]["error"]) == "vadfast" for run in runs))

    return {"wide_table": _errors_and_times(tables), "survey_wins": wins(WIDE), "short_wins": wins(SHORT)}


def _categories(tables: Record) -> dict[str, str]:
    forms = {"error": "{:.3f}".format, "rate": "{:.3f}".format, "seconds": duration}
    rows = {sized(name, each["shape"]): each["methods"] for name, each in tables.items()}
    rows["Geometric mean"] = _means(tables)
    header = [
        "Table",
        "Numeric error: vadfast",
        "Forest",
        "Error rate: vadfast",
        "Forest",
        "Time: vadfast",
        "Forest",
    ]
    cells = (
        [label, *(form(run[key]) for key, form in forms.items() for run in methods.values())]
        for label, methods in rows.items()
    )
    return {"categories_table": table(header, cells)}


def _new_rows(unseen: Record, drift: Record, update: Record) -> dict[str, str]:
    ratios = [each["unseen"] / each["trained"] for each in unseen.values()]
    header = ["Fitted on, and used on", "vadfast: mean", "Worst column", "Peer: mean", "Worst column"]
    rows = (
        [_PERIODS[name], *(f"{figure:.2f}" for run in methods.values() for figure in run.values())]
        for name, methods in drift.items()
    )
    return {
        "unseen_ratio": f"{fmean(ratios):.3f}",
        "unseen_worst": f"{max(ratios):.3f}",
        "drift_table": table(header, rows),
        "update_time": f"{update['update']['seconds'] / update['new fit']['seconds']:.0%}",
        "update_error": f"{update['update']['error']:.3f}",
        "new_fit_error": f"{update['new fit']['error']:.3f}",
    }


def plot(narrow: Record, large: Record) -> Figure:
    figure = Figure(figsize=(8.6, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    label = {"textcoords": "offset points", "ha": "center", "size": 8.5}

    points = {name: (each["seconds"], each["error"]) for name, each in _means(narrow).items()}
    del points["column means"]
    for name, point in points.items():
        left.scatter(*point, color="tab:blue" if name.startswith("vadfast") else "tab:gray")
        below = name == "vadfast balanced"  # its neighbour's label is above
        left.annotate(name, point, xytext=(0, -13 if below else 6), **label)
    left.set_title(f"{len(narrow)} numeric tables, geometric mean", size=10)
    left.set_ylabel("error (lower is better)")

    for name, each in large.items():
        ours, peer = ((run["seconds"], run["error"]) for run in each["methods"].values())
        right.plot(*zip(ours, peer, strict=True), color="lightgray", zorder=0)
        marks = right.scatter(*ours, color="tab:blue"), right.scatter(*peer, color="tab:gray")
        right.annotate(name, peer, xytext=(0, 6), **label)
    right.legend(marks, ["vadfast", PEER], frameon=False, fontsize=8.5, loc="lower left")
    right.set_title(f"{len(large)} large tables with keys", size=10)

    for axes in (left, right):
        axes.set(xscale="log", xlabel="CPU seconds to fit and fill")
        axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
        axes.margins(0.15)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


PLOTS = {"accuracy.png": plot}
