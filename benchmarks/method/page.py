"""The parts behind the pages, and their tables and figures."""

from collections.abc import Iterable
from statistics import geometric_mean

from vadfast.experiments.output import table

from ..harness.results import Record
from ..harness.running import Part
from ..harness.text import duration, times
from .ablation import GROUPS, SIMULATED, ablation
from .posteriors import posteriors

_REAL = [name for group in GROUPS.values() for name in group]
PARTS = {
    "ablation": Part(ablation, [*_REAL, *SIMULATED, "large"]),
    "posteriors": Part(posteriors, ("concrete", "letter", "wine_white")),
}
_GLOSSES = {
    "curves": "in the transform",
    "factor-em": "at initialisation",
    "more-latents": "for a wide table",
    "contrasts": "of the categories",
    "copies": "of a row are held out together",
    "sized-fall": "of the learning rates",
    "more-samples": "after a restart",
    "bank-resampling": "picks each entry from four",
    "bank-means": "in place of refining every row",
    "shrinkage": "towards a column's mean",
    "bent-copies": "as second features of skewed numbers",
    "pooled-weights": "share evidence between columns",
    "causes": "of gaps",
    "rounding": "to a column's values",
    "widening": "of the residuals",
}


def figures(cases: Record) -> dict[str, str]:
    amortised = rise(cases["ablation"], ["large"], "amortisation", "time")
    return {
        "ablation_table": _ablation(cases["ablation"]),
        "amortisation_time": f"{amortised:.0f}%",
        "posteriors_table": _posteriors(cases["posteriors"]),
    }


def rise(tables: Record, names: Iterable[str], heuristic: str, figure: str) -> float:
    """In percent, without the heuristic, as a geometric mean over the tables of those `names`."""
    ratios = (tables[name][heuristic][figure] / tables[name]["none"][figure] for name in names)
    return 100 * (geometric_mean(ratios) - 1)


def _ablation(tables: Record) -> str:
    def row(heuristic: str) -> list[str]:
        rises = [rise(tables, names, heuristic, "error") for names in GROUPS.values()]
        rises.append(rise(tables, _REAL, heuristic, "CRPS"))
        simulated = {
            f"{name}: {figure}": rise(tables, [name], heuristic, figure)
            for name in SIMULATED
            for figure in ("error", "CRPS")
        }
        largest = max(simulated, key=lambda each: abs(simulated[each]))
        change = f"{largest} {simulated[largest]:+.0f}" if round(simulated[largest]) else ""
        label = f"`{heuristic}` {_GLOSSES.get(heuristic, '')}".strip()
        return [label, *(f"{each:z.1f}" for each in rises), change]

    header = ["Heuristic", "Error: narrow", "Wide", "Mixed", "CRPS", "Largest change on a simulated table"]
    return table(header, (row(name) for name in tables[_REAL[0]] if name != "none"))


def _posteriors(tables: Record) -> str:
    def row(name: str, each: Record) -> list[str]:
        runs = each["adam"], each["metropolis"]
        inferring = (f"{times(1000 * run['row'])} ms" for run in runs)
        fitting = (f"{run['error']:.3f} ({duration(run['fitting'])})" for run in runs)
        return [name, *inferring, f"{each['ess']:.0f}", *fitting]

    header = ["Table", "`infer`: Adam", "Metropolis", "Its `ess`", "`fit`: Adam", "Metropolis"]
    return table(header, map(row, tables, tables.values()))
