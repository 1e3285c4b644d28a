"""The section that sets each column's observed values beside the draws for its gaps."""

import math

import numpy as np

from ..data.schema import Column
from ..sources.rows import Rows
from . import charts, measures
from .axes import column_ticks, extent
from .markup import Markup, count, figure, join, legend, percent, tag
from .measures import Draw, Gaps, Sample

_MOST_BINS = 24
_MOST_CATEGORIES = 8


def distributions(table: Rows, gaps: Gaps, sample: Sample, draw: Draw) -> Markup:
    figures = []
    for index, (observed, drawn) in measures.observed_and_drawn(sample, gaps.shown, draw).items():
        column, missing = table.schema.columns[table.schema.modelled[index]], gaps.counts[index]
        note = f"{count(missing, 'gap')} ({percent(missing / table.rows)})"
        if np.isnan(drawn).any():
            chart = tag("p.note", "It had no observed cell in training, so it stays missing.")
        elif column.categories:
            chart = _categories(column, observed, drawn.ravel())
        else:
            chart = _numbers(column, observed, drawn.ravel())
        figures.append(figure(column.name, note, chart))
    if not figures:
        return tag("p", "No modelled column has a gap, so there is nothing to compare.")
    return join(
        tag(
            "p",
            "Each column's observed values, and the model's draws for its gaps, each as shares of its own "
            "total. ",
            tag("b", "They may rightly differ:"),
            " if older people skip a question more often, the imputed answers should look like older "
            "people's. Look for differences that you cannot explain, and for values that cannot occur.",
        ),
        legend(observed="observed", imputed="imputed"),
        tag("div.figures", *figures),
    )


def _categories(column: Column, observed: np.ndarray, drawn: np.ndarray) -> Markup:
    labels = list(map(str, column.categories))
    shares = np.array(
        [
            np.bincount(each.astype(int), minlength=len(labels)) / max(len(each), 1)
            for each in (observed, drawn)
        ]
    )
    if len(labels) > _MOST_CATEGORIES:
        common, rare = np.split(np.argsort(-shares.max(0), kind="stable"), [_MOST_CATEGORIES - 1])
        labels = [*(labels[code] for code in np.sort(common)), f"({len(rare)} others)"]
        shares = np.column_stack([shares[:, np.sort(common)], shares[:, rare].sum(1)])
    return charts.paired_bars(labels, *shares)


def _numbers(column: Column, observed: np.ndarray, drawn: np.ndarray) -> Markup:
    both, step = (observed, drawn), column.spacing
    low, high = extent(*both)
    size = max(abs(low), abs(high))
    if high - low <= size * 1e-13:  # one value, or too close to one for floats to divide
        edges = low + np.arange(-4.5, 5) * (max(step, size * 1e-12) if step else size / 10 or 1)
    elif step > size * 1e-13:  # each bin holds as many possible values as the next
        values = round((high - low) / step) + 1
        width = math.ceil(values / _MOST_BINS)
        edges = low + step * (width * np.arange(math.ceil(values / width) + 1) - 0.5)
    else:
        edges = np.linspace(0 if 0 < low < high / 10 else low, high, _MOST_BINS + 1)
    shares = [np.histogram(each, edges)[0] / max(len(each), 1) for each in both]
    constant = low == high and column.kind != "date"
    ticks = {low: f"{low:,.12g}"} if constant else column_ticks(column, edges[0], edges[-1])
    off = [
        f"{percent(share)} {name}"
        for name, each in zip(("observed", "imputed"), both, strict=True)
        if (share := ((each < edges[0]) | (each > edges[-1])).sum() / max(len(each), 1))
    ]
    chart = charts.histogram(edges, shares[0], shares[1], ticks)
    return join(chart, tag("p.aside", f"Off the scale: {', '.join(off)}")) if off else chart
