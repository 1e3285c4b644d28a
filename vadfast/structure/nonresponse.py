"""What an empty follow-up question says of a condition that is itself in doubt.

Those who were not asked all leave it empty, and only some of those who were. So a draw that makes the
question asked is weighted by the chance that an asked question goes unanswered. Without this, a filter that
is true for 8% of such rows was drawn true in 17%.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from ..data.ranks import Ranks
from ..rules.rules import Rules

_PRIOR_ROWS = 5  # that take the rate of the rows whose condition is known
_LEAST_RATE = 0.02


def conditions(rules: Rules, values: np.ndarray) -> np.ndarray:
    """[rows, optional columns] 1 where each was asked, 0 where not, and NaN where the gaps decide it."""
    stated = {rule.target: rule.expression for rule in rules.rules if rule.kind == "where"}
    known = rules.determined(values)
    return np.stack([stated[column](known) for column in rules.optional], axis=1)


def unanswered_rates(
    rules: Rules,
    values: np.ndarray,
    draw: Callable[[np.ndarray, np.ndarray], Iterable[np.ndarray]],
    ranks: Ranks,
) -> tuple[float, ...]:
    """For each optional column, among the asked rows whose condition is in doubt.

    `draw` takes rows with their answers hidden, and the same rows whole. It tells how many were asked.
    """
    asked, answered = conditions(rules, values), ~np.isnan(values[:, rules.optional])
    in_doubt = np.isnan(asked)
    hidden, rows = values.copy(), in_doubt.any(1)
    hidden[:, rules.optional] = np.where(in_doubt, np.nan, values[:, rules.optional])
    expected = np.zeros(len(rules.optional))
    if rows.any():
        drawn = np.stack([~np.isnan(each[:, rules.optional]) for each in draw(hidden[rows], values[rows])])
        expected = (drawn & in_doubt[rows]).mean(0).sum(0)
    counts = [(asked == 1).sum(0), ((asked == 1) & answered).sum(0), expected, (in_doubt & answered).sum(0)]
    sure, sure_answers, expected, answers = ranks.sum(torch.from_numpy(np.stack(counts)))
    usual = (sure_answers + 0.5) / (sure + 1)
    return tuple(
        (1 - (answers + _PRIOR_ROWS * usual) / (expected + _PRIOR_ROWS)).clamp(min=_LEAST_RATE).tolist()
    )
