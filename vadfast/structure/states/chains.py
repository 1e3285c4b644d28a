"""Categories that last, such as a job status, are drawn as Markov chains between their observed cells.

A Gaussian state would let them flicker. The chance of the next class is a conditional logit on the last one,
on the time between them, on what the row's other cells say, and on the group's earlier classes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...analysis.logit import fit_logit, normal_draws, softmax
from ..layout import Layout

MOST_CLASSES, _MOST_PAIRED = 64, 12  # with more than the second, all changes into a class are alike
_LEAST_PAIRS, _LEAST_KAPPA = 30, 0.5  # the agreement of consecutive cells, beyond chance
_DESIGN_CELLS, _DRAWS = 1 << 23, 32
_SHARED = 4  # coefficients that all classes share
_RIDGE, _PAIR_RIDGE = 0.05, 2.0

Chances = Callable[[np.ndarray], np.ndarray]  # from rows to [rows, classes], given their other cells alone


@dataclass(frozen=True, eq=False)
class Chain:
    column: int
    values: np.ndarray  # [classes] in rising order
    shares: np.ndarray  # [classes]
    step: float  # the usual time between rows
    coefficients: np.ndarray  # [1 + draws, coefficients] the estimate, and draws from its posterior


def coefficient_count(classes: int) -> int:
    return _SHARED + classes + (classes**2 if classes <= _MOST_PAIRED else classes)


class Paths:
    """One column of some rows, in the order of their groups and times."""

    def __init__(self, chain: Chain, values: np.ndarray, layout: Layout, chances: Chances) -> None:
        self._chain, self._rows = chain, layout.timed_order
        cells, groups = values[self._rows, chain.column], layout.groups[self._rows]
        self._is_gap, self._classes = (
            np.isnan(cells),
            np.searchsorted(chain.values, cells).clip(max=len(chain.values) - 1),
        )
        self._is_seen = chain.values[self._classes] == cells  # a class that is new to the chain is neither
        self._follows = np.append(False, (groups[1:] == groups[:-1]) & (self._is_seen | self._is_gap)[:-1])
        lapses = np.diff(layout.times[self._rows], prepend=0) / chain.step
        self._lapses = np.log(lapses.clip(0.1, 100))
        self._evidence = np.zeros((len(cells), len(chain.values)), np.float32)
        self.weigh(np.flatnonzero(self._is_gap), chances)

        # The shares of the classes that the group showed before the row before.
        counts = np.zeros((len(cells) + 2, len(chain.values)), np.float32)
        counts[2 + np.flatnonzero(self._is_seen), self._classes[self._is_seen]] = 1
        counts, places = counts.cumsum(0), np.arange(len(cells))
        starts = np.maximum.accumulate(places * np.append(False, groups[1:] != groups[:-1]))
        counts = (counts[places] - counts[starts + 1]).clip(min=0)
        self._past = np.log((counts / chain.shares + 1) / (counts.sum(1, keepdims=True) + 1))

    def weigh(self, places: np.ndarray, chances: Chances) -> None:
        """Takes in what the other cells of these rows say."""
        if len(places):
            self._evidence[places] = np.log(chances(self._rows[places]).clip(1e-3) / self._chain.shares)

    @property
    def pairs(self) -> np.ndarray:
        """The places of the observed cells that follow one."""
        return np.flatnonzero(self._follows & self._is_seen & np.roll(self._is_seen, 1))

    def kappa(self) -> float:
        agreement = (self._classes[self.pairs] == self._classes[self.pairs - 1]).mean()
        return float(1 - (1 - agreement) / (1 - self._chain.shares @ self._chain.shares))

    def examples(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[places, classes, coefficients] and the class of each."""
        count, before = len(self._chain.values), self._classes[places - 1]
        identity, stays = np.eye(count), np.eye(count)[before]
        shared = [stays, stays * self._lapses[places, None], self._evidence[places], self._past[places]]
        own = stays[:, :, None] * identity
        if count <= _MOST_PAIRED:
            own = (stays[:, None, :, None] * identity[:, None]).reshape(len(places), count, -1)
        parts = np.stack(shared, axis=2), np.broadcast_to(identity, (len(places), count, count)), own
        return np.concatenate(parts, axis=2), self._classes[places]

    def completed(
        self, cells: np.ndarray, draw: int | None = None, chance: np.ndarray | None = None
    ) -> np.ndarray:
        """The column with its gaps drawn by each row's uniform `chance`, or else each at its likeliest."""
        chain, count = self._chain, len(self._chain.values)
        coefficients = chain.coefficients[0 if draw is None else 1 + draw % (len(chain.coefficients) - 1)]
        gaps, leads = np.flatnonzero(self._is_gap), np.append(self._follows[1:], False)
        leads &= np.append((self._is_gap | self._is_seen)[1:], False)
        known = np.eye(count)[self._classes] * self._is_seen[:, None]
        later = known.copy()  # the chance of the later observed cells, given each class
        for places in _by_distance(gaps[::-1], leads & np.roll(self._is_gap, -1)):
            later[places], on = 1, places[leads[places]]
            later[on] = np.einsum("rij,rj->ri", self._transitions(on + 1, coefficients), later[on + 1])
            later[on] /= later[on].sum(1, keepdims=True)
        for places in _by_distance(gaps, self._follows & np.roll(self._is_gap, 1)):
            known[places] = np.exp(self._evidence[places]) * chain.shares * later[places]
            on = places[self._follows[places]]
            steps = self._transitions(on, coefficients) * later[on, None]
            known[on] = np.einsum("ri,rij->rj", known[on - 1], steps / steps.sum(2, keepdims=True))
            known[places] /= known[places].sum(1, keepdims=True)
            if chance is not None:
                drawn = (known[places].cumsum(1)[:, :-1] < chance[self._rows[places], None]).sum(1)
                known[places] = np.eye(count)[drawn]
        cells = cells.copy()
        cells[self._rows[gaps]] = chain.values[known[gaps].argmax(1)]
        return cells

    def _transitions(self, places: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """[places, from, to]"""
        count = len(self._chain.values)
        (stay, lapse, evidence, past), into, own = np.split(coefficients, [_SHARED, _SHARED + count])
        logits = into + evidence * self._evidence[places] + past * self._past[places]
        stays = (stay + lapse * self._lapses[places])[:, None, None] * np.eye(count)
        pairs = own.reshape(count, count) if count <= _MOST_PAIRED else np.diag(own)
        return softmax(logits[:, None] + stays + pairs) + 1e-12


def _by_distance(gaps: np.ndarray, continues: np.ndarray) -> list[np.ndarray]:
    """The first gap of every run, then the second, and so on."""
    steps = np.arange(len(gaps))
    distances = steps - np.maximum.accumulate(steps * ~continues[gaps])
    return np.split(gaps[distances.argsort(kind="stable")], np.bincount(distances).cumsum()[:-1])


def fit_chain(
    column: int,
    classes: np.ndarray,
    values: np.ndarray,
    layout: Layout,
    chances: Callable[[np.ndarray], np.ndarray],  # from rows of values, as `Chances`
    random: "np.random.Generator",
) -> Chain | None:
    """None if the column does not last."""
    counts, size = (values[:, column, None] == classes).sum(0) + 0.5, coefficient_count(len(classes))
    chain = Chain(column, classes, counts / counts.sum(), layout.usual_step, np.zeros((2, size)))
    paths = Paths(chain, values, layout, lambda rows: np.tile(chain.shares, (len(rows), 1)))
    if len(paths.pairs) < _LEAST_PAIRS or not paths.kappa() >= _LEAST_KAPPA:
        return None
    places = random.permutation(paths.pairs)[: _DESIGN_CELLS // (size * len(classes))]
    patterns = np.isnan(values[np.isnan(values[:, column])])

    def like_gaps(rows: np.ndarray) -> np.ndarray:
        """A gap's row may lack much else, and the chain must learn how far it can go by itself."""
        hidden = patterns[random.integers(len(patterns), size=len(rows))] if len(patterns) else False
        return chances(np.where(hidden, np.nan, values[rows]))

    paths.weigh(places, like_gaps)
    ridge = np.where(np.arange(size) < _SHARED + len(classes), _RIDGE, _PAIR_RIDGE)
    estimate, precision = fit_logit(*paths.examples(places), ridge)
    coefficients = np.vstack([estimate, normal_draws(estimate, precision, _DRAWS, random)])
    return Chain(column, classes, chain.shares, chain.step, coefficients)
