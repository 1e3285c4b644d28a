"""Judges group-bys on cells that their levels were made without."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .lookup import CONSTANT_GRADES, GRADES, Lookup, Votes

_MOST_MISSES = 0.01  # of an exact level's cells
_MOST_EXACT_ERROR = 0.1  # of the model's squared error
_ODDS = np.append(0, 2.0 ** np.arange(-5, 10))
_PRIOR_CELLS = 2.0  # in each grade, at which the model was right and the vote a typical error away
_LEAST_GAIN = 0.002  # of the model's squared error in the column
_CLEARLY = 2.5  # standard errors


def with_exact_grades(
    lookups: list[Lookup], truth: np.ndarray, shown: np.ndarray, is_open: np.ndarray
) -> list[Lookup]:
    """The arrays are [rows, columns]. A lookup must fill open cells that those before it do not."""
    is_hidden, result = np.isnan(shown) & ~np.isnan(truth), []
    hidden, is_left = is_hidden.sum(0), is_hidden & is_open
    for lookup in lookups:
        agreement = lookup.levels.agreement()
        design, is_exact, adds = lookup.design, np.zeros_like(lookup.is_exact), False
        for target, votes in enumerate(lookup.votes(shown)):
            column = design.targets[target]
            votes = _known(votes, truth[:, column])
            errors = truth[votes.rows, column] - votes.values
            unit = design.units[target]
            squares = (errors != 0) / unit if design.is_class[target] else (errors / unit) ** 2
            is_exact[target] = _exact_grades(votes, errors != 0, squares)
            is_exact[target, 0] &= agreement[target] >= 1 - _MOST_MISSES
            rows = votes.rows[is_exact[target, votes.grades]]
            if is_left[rows, column].sum() > _LEAST_GAIN * hidden[column]:
                is_left[rows, column], adds = False, True
        result.append(replace(lookup, is_exact=is_exact & adds))
    return result


def _exact_grades(votes: Votes, misses: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """bool [GRADES]. More cells that agree are no weaker evidence, so a grade may lean on those above it."""
    is_exact = np.zeros(GRADES, bool)
    for grade in reversed(range(CONSTANT_GRADES)):
        own, pooled = votes.grades == grade, (grade <= votes.grades) & (votes.grades < CONSTANT_GRADES)
        # A level with the commonest value tells little, since a rare event's levels agree by chance.
        telling = pooled.sum() - np.unique(votes.values[pooled], return_counts=True)[1].max(initial=0)
        is_accurate = misses[pooled].sum() + 0.5 <= _MOST_MISSES * telling
        is_accurate &= misses[own].sum() <= _MOST_MISSES * own.sum()
        is_exact[grade] = is_accurate and own.any() and squares[own].mean() <= _MOST_EXACT_ERROR
    return is_exact


def _known(votes: Votes, truth: np.ndarray) -> Votes:
    kept = ~np.isnan(truth[votes.rows]) & (votes.grades < GRADES - 1)
    return Votes._make(part[kept] for part in votes)


class Blend:
    """One column's predictions as votes are added. A class has the Brier score for its squared error.

    `truth` is [rows], and NaN where there is nothing to predict. The model's `expectation` is [rows] for a
    number, and [rows, classes] for a category. That of a key has no classes.
    """

    def __init__(self, truth: np.ndarray, expectation: np.ndarray) -> None:
        self._truth, self._expectation = truth, expectation.copy()
        self.is_key = expectation.shape[1:] == (0,)
        self._total = np.ones(len(truth))  # of the odds so far
        self._votes: list[tuple[np.ndarray, np.ndarray]] = []  # classes and odds, each [rows]
        rows = np.flatnonzero(~np.isnan(truth))
        if expectation.ndim == 1:
            self.loss = float(np.square(truth - expectation)[rows].sum())
        else:
            self._norm = np.square(expectation).sum(1)
            self.loss = float((1 - 2 * self._chance(rows, truth[rows]) + self._norm[rows]).sum())
        self._typical, self._gain = self.loss / max(len(rows), 1), 0.0

    @property
    def share_left(self) -> float:
        """Of the model's squared error."""
        return max(1 - self._gain / self.loss, 0) if self._gain else 1

    def best_odds(self, votes: Votes) -> tuple[np.ndarray, float]:
        """[GRADES], and their gain. Both are 0 unless that is beyond chance."""
        votes = _known(votes, self._truth)
        along, squares = self._steps(votes)
        share = _ODDS[:, None] / (_ODDS[:, None] + self._total[votes.rows])  # [odds, cells]
        gains = share * (2 * along - share * squares)
        by_grade = gains @ (votes.grades[:, None] == np.arange(GRADES))
        best = (by_grade - _PRIOR_CELLS * self._typical * (_ODDS / (1 + _ODDS))[:, None] ** 2).argmax(0)
        gains = gains[best[votes.grades], np.arange(len(along))]
        gain = float(gains.sum())
        if not gain > max(_CLEARLY * np.linalg.norm(gains), _LEAST_GAIN * self.loss):
            return np.zeros(GRADES), 0
        return _ODDS[best], gain

    def add(self, votes: Votes) -> np.ndarray:
        """With their best odds, which it returns."""
        (odds, gain), votes = self.best_odds(votes), _known(votes, self._truth)
        self._gain += gain
        rows, own = votes.rows, odds[votes.grades]
        share = own / (own + self._total[rows])
        if self._expectation.ndim == 1:
            self._expectation[rows] += share * (votes.values - self._expectation[rows])
        else:
            chance, rest = self._chance(rows, votes.values), 1 - share
            self._norm[rows] = rest**2 * self._norm[rows] + 2 * rest * share * chance + share**2
            classes, all_odds = np.zeros((2, len(self._truth)))
            classes[rows], all_odds[rows] = votes.values, own
            self._votes.append((classes, all_odds))
        self._total[rows] += own
        return odds

    def _steps(self, votes: Votes) -> tuple[np.ndarray, np.ndarray]:
        """[cells] the step to the vote times the step to the truth, and the square of the first."""
        rows, truth = votes.rows, self._truth[votes.rows]
        if self._expectation.ndim == 1:
            step = votes.values - self._expectation[rows]
            return step * (truth - self._expectation[rows]), step**2
        voted, true, norm = self._chance(rows, votes.values), self._chance(rows, truth), self._norm[rows]
        return (votes.values == truth) - voted - true + norm, 1 - 2 * voted + norm

    def _chance(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        own = 0 if self.is_key else self._expectation[rows, classes.astype(np.int64)]
        votes = sum(odds[rows] * (voted[rows] == classes) for voted, odds in self._votes)
        return (own + votes) / self._total[rows]


def with_odds(lookups: list[Lookup], shown: np.ndarray, blends: dict[int, Blend]) -> list[Lookup]:
    """Each column takes its lookups in turn, from the one that gains most alone."""
    result = [replace(each, odds=np.zeros_like(each.odds)) for each in lookups]
    offers: dict[int, list[tuple[float, Votes, np.ndarray]]] = {column: [] for column in blends}
    for lookup in result:
        for place, votes in _worth_trying(lookup, shown, blends):
            column, odds = lookup.design.columns[place], lookup.odds[place]
            if gain := blends[column].best_odds(votes)[1]:
                offers[column].append((gain, votes, odds))
    for column, blend in blends.items():
        for _, votes, odds in sorted(offers[column], key=lambda offer: -offer[0]):
            odds[:] = blend.add(votes)
    return result


def _worth_trying(lookup: Lookup, shown: np.ndarray, blends: dict[int, Blend]) -> Iterator[tuple[int, Votes]]:
    """By their places in its columns. Only a key, which has no other model, repays many candidates."""
    yield from enumerate(lookup.votes(shown))
    for source, column in enumerate(lookup.design.sources.tolist()):
        if lookup.candidates[source].are_few or (blends[column].is_key and len(lookup.design.sources) == 1):
            yield len(lookup.design.targets) + source, lookup.source_votes(shown, source)
