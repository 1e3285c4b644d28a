"""The section that sets each column's observed values beside the draws for its gaps."""

import math

import numpy as np

from ..data.schema import Column
from . import charts
from .axes import column_ticks, extent
from .markup import Markup, count, figure, join, legend, percent, tag
from .profile import Profile

_MOST_BINS = 24
_MOST_CATEGORIES = 8


def distributions(profile: Profile) -> Markup:
    figures = []
    for index, (observed, drawn) in profile.observed_and_drawn().items():
        column, gaps = profile.columns[index], profile.gaps[index]
        note = f"{count(gaps, 'gap')} ({percent(gaps / profile.rows)})"
        if not len(drawn):
            why = (
                "It was empty in training, or was not asked in these rows"
                if len(observed)
                else "It had no observed cell in training"
            )
            chart = tag("p.note", f"{why}, so it stays missing.")
        elif column.categories:
            chart = _categories(column, observed, drawn)
        else:
            chart = _numbers(column, observed, drawn)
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
    shares = _shares(np.arange(len(labels) + 1), observed, drawn)[:, :-1]
    if len(labels) > _MOST_CATEGORIES:
        common, rare = np.split(np.argsort(-shares.max(0), kind="stable"), [_MOST_CATEGORIES - 1])
        labels = [*(labels[code] for code in np.sort(common)), f"({len(rare)} others)"]
        shares = np.column_stack([shares[:, np.sort(common)], shares[:, rare].sum(1)])
    return charts.paired_bars(labels, shares)


def _numbers(column: Column, observed: np.ndarray, drawn: np.ndarray) -> Markup:
    low, high = extent(observed, drawn)
    step, size = column.spacing, max(abs(low), abs(high))
    if high - low <= size * 1e-13:  # The values are all equal, or too close for floats to divide.
        edges = low + np.arange(-4.5, 5) * (max(step, size * 1e-12) if step else size / 10 or 1)
    elif step > size * 1e-13:  # The values lie on a grid, and each bin holds equally many of its points.
        values = round((high - low) / step) + 1
        width = math.ceil(values / _MOST_BINS)
        edges = low + step * (width * np.arange(math.ceil(values / width) + 1) - 0.5)
    else:
        edges = np.linspace(0 if 0 < low < high / 10 else low, high, _MOST_BINS + 1)
    shares = _shares(edges, observed, drawn)
    constant = low == high and column.kind != "date"
    ticks = {low: f"{low:,.12g}"} if constant else column_ticks(column, edges[0], edges[-1])
    off = [f"{percent(s)} {name}" for s, name in zip(shares[:, -1], charts.PAIR, strict=True) if s]
    chart = charts.histogram(edges, shares[:, :-1], ticks)
    return join(chart, tag("p.aside", f"Off the scale: {', '.join(off)}")) if off else chart


def _shares(edges: np.ndarray, observed: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """The [2, bins + 1] share of each sample in each bin, and lastly outside them all."""
    counts = np.array([np.histogram(each, edges)[0] for each in (observed, drawn)])
    sizes = np.array([[len(observed)], [len(drawn)]])
    return np.hstack([counts, sizes - counts.sum(1, keepdims=True)]) / sizes.clip(1)
