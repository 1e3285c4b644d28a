"""The parts behind the page, and its tables and figures."""

from statistics import geometric_mean

from vadfast.experiments.output import table

from ..data.tables import NARROW, WIDE
from ..harness.results import Record
from ..harness.running import Part
from ..harness.text import capitalised, duration, sized, times
from . import analyses, cells, groups, guide, rules, slopes

PARTS = {
    "slopes": Part(slopes.slopes, list(slopes.STUDIES)),
    "groups": Part(groups.groups, list(groups.STUDIES)),
    "rules": Part(rules.rules, list(rules.STUDIES)),
    "analyses": Part(analyses.analyses, list(analyses.STUDIES)),
    "twenty-draws": Part(cells.twenty_draws, ("airfoil", "concrete", "gss_spending")),
    "products": Part(slopes.products, ["deng_lumley"]),
    "not-at-random": Part(slopes.not_at_random, ["means"]),
    "guide": Part(guide.guide, ["survey"]),
    "cells": Part(cells.cells, NARROW + WIDE),
}
_STUDIES = {
    "trial": "A randomised trial with 60 other columns, in which 40% of the outcomes are lost",
    "survey_trial": "Such a trial among people in nhanes, with 26 of their real answers as the other columns",
    "cutoff": "A straight line whose upper half is entirely missing",
    "small": "A table of only 50 rows, with half of the predictor missing",
    "exposure": "A logistic regression on an exposure that is known for only some rows",
    "sparse_links": "Six slopes among 100 sparsely linked columns",
}
_TERMS = {"square": "A square in a linear model", "cox": "A log hazard ratio in a Cox model"}
_RULES = {"none": "None", "found": "Those that `fit` finds", "stated": "Those and the stated ones"}


def figures(cases: Record) -> dict[str, str]:
    means = cases["not-at-random"]["means"]
    return (
        _slopes(cases["slopes"])
        | _analyses(cases["analyses"])
        | _cells(cases["cells"])
        | _twenty_draws(cases["twenty-draws"])
        | _rules(cases["rules"])
        | _groups(cases["groups"])
        | _guide(cases["guide"]["survey"])
        | {"products_bias": f"{cases['products']['deng_lumley']['bias']:.2f}"}
        | {"mnar_draws": f"{-means['draws']:.2f}", "mnar_complete": f"{-means['complete rows']:.2f}"}
    )


def _ratio(run: Record) -> str:
    return f"{run['ratio']:.3f} ± {run['error']:.3f}"


def _slopes(studies: Record) -> dict[str, str]:
    def of(run: Record | None) -> list[str]:
        return [_ratio(run), f"{run['coverage']:.0%}", f"{run['width']:.3f}"] if run else ["not run", "", ""]

    header = [
        "Study",
        "Repetitions",
        "vadfast: ratio",
        "Coverage",
        "Width",
        "mice: ratio",
        "Coverage",
        "Width",
    ]
    rows = (
        [_STUDIES[name], str(each["repetitions"]), *of(each["vadfast"]), *of(each.get("mice"))]
        for name, each in studies.items()
    )
    widths = [each["vadfast"]["width"] / each["mice"]["width"] for each in studies.values() if "mice" in each]
    return {
        "slopes_table": table(header, rows),
        "slopes_bias": f"{max(abs(each['vadfast']['ratio'] - 1) for each in studies.values()):.1%}",
        "slopes_width": f"{geometric_mean(widths):.2f}",
    }


def _analyses(studies: Record) -> dict[str, str]:
    rows = (
        [term, _ratio(studies[name]), f"{studies[name]['coverage']:.0%}"] for name, term in _TERMS.items()
    )
    return {
        "analyses_table": table(["Term", "Estimate over the full data's", "Coverage of 95% intervals"], rows),
        "few_clusters_coverage": f"{studies['few_clusters']['coverage']:.0%}",
    }


def _cells(tables: Record) -> dict[str, str]:
    def share(value: float | None) -> str:
        return "none" if value is None else f"{value:.1%}"

    distances = {name: each["energy"]["vadfast"] / each["energy"]["CART"] for name, each in tables.items()}
    header = [
        "Table",
        "Coverage of all cells",
        "Of continuous cells",
        "The same, with 300 rows",
        "Energy distance",
    ]
    rows = (
        [name, *map(share, (*each["usual"].values(), each["few"]["continuous"])), f"{distances[name]:.2f}"]
        for name, each in tables.items()
    )
    coverages = [each["usual"]["all"] for each in tables.values()]
    return {
        "cells_table": table(header, rows),
        "least_coverage": f"{min(coverages):.0%}",
        "most_coverage": f"{max(coverages):.0%}",
        "energy_ratio": f"{geometric_mean(distances.values()):.2f}",
    }


def _twenty_draws(tables: Record) -> dict[str, str]:
    methods = {"vadfast": "vadfast", "cart": "mice, CART", "default": "mice, default"}
    rows = (
        [sized(name, each["shape"]), *(duration(each[key]) for key in methods)]
        for name, each in tables.items()
    )
    speeds = {
        f"{key}_speed": times(geometric_mean(each[key] / each["vadfast"] for each in tables.values()))
        for key in ("cart", "default")
    }
    return {"twenty_draws_table": table(["Table", *methods.values()], rows)} | speeds


def _rules(studies: Record) -> dict[str, str]:
    rows = (
        [_RULES[name], f"{each['impossible']:,}", duration(each["seconds"])]
        for name, each in studies["survey"].items()
    )
    return {
        "rules_table": table(["Rules", "Impossible cells", "Time to draw"], rows),
        "false_rules": str(studies["false_rules"]["tables with a rule"]),
        "limits_ratio": f"{studies['limits']['ratio']:.3f}",
        "limits_error": f"{studies['limits']['error']:.3f}",
    }


def _groups(studies: Record) -> dict[str, str]:
    def rows(study: str, forms: dict[str, str]) -> list[list[str]]:
        runs = ((name, studies[study][name]) for name in ("with", "without"))
        return [
            [capitalised(name), *(form.format(run[key]) for key, form in forms.items())] for name, run in runs
        ]

    schools = rows("schools", {"correlation": "{:+.3f}", "slope": "{:.3f}", "coverage": "{:.0%}"})
    panel = rows("panel", {"spread": "{:.2f}", "changed": "{:.0%}"})
    outages = (
        [name, *(f"{error:.3f}" for error in each.values())] for name, each in studies["sensors"].items()
    )
    return {
        "schools_table": table(
            ["`groups`", "Correlation, less the full data's", "Slope", "Coverage"], schools
        ),
        "schools_full_coverage": f"{studies['schools']['with']['full coverage']:.0%}",
        "panel_table": table(
            ["`groups` and `time`", "Spread, over the full data's", "Degrees that change"], panel
        ),
        "sensors_table": table(["Outage", "Linear interpolation", "Without `time`", "With `time`"], outages),
    }


def _guide(survey: Record) -> dict[str, str]:
    printed = {
        f"survey_{name}": "\n".join(["```text", *survey[name], "```"]) for name in ("pooled", "shifts")
    }
    counts = {f"survey_{name}": f"{survey[name]:,}" for name in ("adults", "complete")}
    return printed | counts | {"survey_slope": f"{survey['slope']:.2f}"}
