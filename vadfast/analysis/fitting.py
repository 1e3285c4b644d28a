"""Fits the models of `models.py` by data augmentation, which draws the gaps and the parameters in turn.

The chain starts from the ensemble's draws. The columns that are in no analysis keep those.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..rules.rules import Rules
from .choice import choose_fits
from .formula import Formula
from .gibbs import Rows, sweep
from .models import Analysis

_BURN_IN, _SAMPLES = 16, 48


def fit_analysis(
    formulas: Sequence[Formula], rules: Rules, draws: Sequence[Rows], random: np.random.Generator
) -> Analysis:
    """`draws` are of the same training rows."""
    rows = draws[0]._replace(values=draws[0].values.copy())
    fits = choose_fits(formulas, rules, rows, random)
    models, drawn = (
        [each.model for each in fits],
        [each.model.column for each in fits if each.model.kind != "cox"],
    )
    others = np.setdiff1d(np.arange(rows.values.shape[1]), drawn)
    # A model that reads no gap has the same posterior throughout.
    varies = np.append(~rows.observed.all(0), np.ones(rows.values.shape[1] - rows.observed.shape[1], bool))
    is_chained = [
        varies[[*each.design.columns, *[each.column] * (not each.is_outcome)]].any() for each in models
    ]
    estimates, samples = [], []
    for step in range(_BURN_IN + _SAMPLES):
        rows.values[:, others] = draws[step % len(draws)].values[:, others]
        for fit, is_new in zip(fits, is_chained, strict=True):
            if is_new or not step:
                fit.update(rows)
        estimates.append([fit.estimate for fit in fits])
        samples.append([fit.drawn(random) for fit in fits])
        if any(is_chained):
            sweep(
                [fit.model for fit in fits],
                samples[-1],
                rows,
                random.random((len(rows.values), 2 * len(fits))),
            )
    conditionals = []
    for index, fit in enumerate(fits):
        centre, own = (np.array([each[index] for each in steps[_BURN_IN:]]) for steps in (estimates, samples))
        conditionals.append(replace(fit.model, parameters=np.vstack([centre.mean(0), own])))
    return Analysis(tuple(each.text for each in formulas), tuple(conditionals))
