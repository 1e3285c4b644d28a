"""Gives the report and its suggestions what they need of a model."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..data.notices import UnseenCategoryWarning
from ..data.table import Source
from ..report import Report, make_report
from ..report.suggestions import suggestions
from ..structure.draws import draws
from ..structure.means import means
from .runner import Runner


def report_on(
    runner: Runner, X: Any, mask: Any, history: Mapping[str, Any], about: str, rules: list[str]
) -> Report:
    def draw_rows(values: np.ndarray, whole: np.ndarray, n: int) -> np.ndarray:
        drawn = np.empty((n, *values.shape))
        for draw, cells in draws(runner.completion().chunk(values), n, 0, None, whole):
            drawn[draw] = cells
        return drawn

    with runner.imputer.working():
        source = runner.open(X, mask)
        return make_report(source, history, draw_rows, about, _suggestions(runner, source), rules)


def suggestions_for(runner: Runner, X: Any) -> list[str]:
    with runner.imputer.working(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UnseenCategoryWarning)  # filling gives it
        return _suggestions(runner, runner.open(X, None))


def _suggestions(runner: Runner, source: Source) -> list[str]:
    completion = runner.completion()
    return suggestions(source, runner.structure, lambda rows: means(completion.chunk(rows)))
