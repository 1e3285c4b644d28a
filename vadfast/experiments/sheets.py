"""Sheets of digits."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from .output import write_figure
from .trials import MODELS, Trials

DIGITS = 14  # in a row
_SIDE = 28


def digit_sheet(trials: Trials, ratios: Sequence[float]) -> None:
    """The first test digits: hidden, filled by each model, and true."""
    rows = {}
    for ratio in ratios:
        truth, mask = (each[:DIGITS] for each in trials.data.part("test", ratio, trials.job.seed))
        rows[f"{ratio:.0%} hidden"] = np.where(mask, truth, np.nan)
        for name in MODELS:
            if model := trials.model(trials.options(name, ratio), ratio):
                rows[f"{name}, {ratio:.0%}"] = model.impute(truth, mask)
    write_figure(trials.job, "mnist-digits", sheet(rows | {"true": truth}))


def sheet(rows: Mapping[str, np.ndarray]) -> Figure:
    """A labelled line for each [digits, 784] array. Gaps are blue."""
    digits = np.stack(list(rows.values())).reshape(len(rows), -1, _SIDE, _SIDE)
    figure = Figure(figsize=(0.4 * DIGITS + 1.8, 0.4 * len(rows) + 0.1), layout="constrained")
    axes = figure.subplots()
    colours = colormaps["gray_r"].with_extremes(bad="#a9c8e8")
    pixels = digits.transpose(0, 2, 1, 3).reshape(len(rows) * _SIDE, -1)
    axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.set_yticks((np.arange(len(rows)) + 0.5) * _SIDE, list(rows))
    axes.set_xticks([])
    return figure
