"""The learning rates over a run, and the checks that can end it early."""

import math
from statistics import fmean, geometric_mean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

_STEADY = 0.4  # the share of a whole run before the rates start to fall
_GROWTH = 1.3  # of the epochs from one check to the next
_WINDOW = 3  # checks
_AS_GOOD = 0.02  # nats a cell
_USUAL_GAIN = 0.04  # nats a cell from one window to the next, at which the fall keeps its length
# Factors of the fall's length. They save letter 1% of error, and magic a third of the run.
_SHORTEST_FALL, _LONGEST_FALL = 0.35, 1.6
_GENTLE = 0.15  # of the rates, where even the first check came too late; it saves sparse ratings 0.8%


class Schedule:
    """A short warm-up, steady rates, then a straight fall to zero.

    Unless the epochs are `fixed` they are a plan, and the steady part is checked for progress.
    """

    _peak = 1.0  # of the rates

    def __init__(self, epochs: int, batches: int, fixed: bool) -> None:
        self.epochs, self._batches, self._fixed = epochs, batches, fixed
        self._steady = _STEADY * epochs
        self._warm_up = max(1.0, min(0.02 * epochs * batches, 100))  # steps
        self.scores: dict[int, float] = {}  # by epochs done; lower is better

    def state(self) -> dict[str, Any]:
        """As JSON values."""
        return vars(self) | {"scores": list(self.scores.items())}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        schedule = cls.__new__(cls)
        vars(schedule).update(state, scores=dict(state["scores"]))
        return schedule

    def factors(self, epoch: int) -> Tensor:
        """[batches] float32."""
        step = np.arange(self._batches) + epoch * self._batches  # NumPy, which is quicker on so few
        falling = (self.epochs - step / self._batches) / (self.epochs - self._steady)
        factors = np.minimum(np.minimum(falling, (step + 1) / self._warm_up), 1, dtype=np.float32)
        return torch.from_numpy(self._peak * factors)

    def next_pause(self, epoch: int) -> int:
        """The number of epochs done when training should next be looked at."""
        check = math.ceil(max(_GROWTH * epoch, self._warm_up / self._batches / 4))
        return check if self.checks(check) else self.epochs

    def checks(self, epoch: int) -> bool:
        return not self._fixed and epoch < self._steady

    def stalled(self, noise: float) -> bool:
        """Whether the scores have risen more than `noise` above their best, or have stopped falling."""
        scores = list(self.scores.values())
        gain = self._recent_gain()
        flat = gain is not None and gain <= 0
        # A short budget can run out of checks before a steady rise exceeds the noise.
        is_last = self.next_pause(max(self.scores)) == self.epochs
        only_rose = is_last and min(scores[-2:]) > scores[0] + _AS_GOOD
        return flat or only_rose or min(scores[-2:]) > min(scores) + noise

    def size_fall(self) -> None:
        """After the last check: it is longer where the scores still gain fast, and shorter elsewhere."""
        if (gain := self._recent_gain()) is not None:
            factor = min(max(gain / _USUAL_GAIN, _SHORTEST_FALL), _LONGEST_FALL)
            self.epochs = math.ceil(self._steady + factor * (self.epochs - self._steady))

    def _recent_gain(self) -> float | None:
        """Of the last window of checks over the one before, or None if there have been too few."""
        warm = [score for epoch, score in self.scores.items() if epoch * self._batches >= self._warm_up]
        if len(warm) < 2 * _WINDOW:
            return None
        return fmean(warm[-2 * _WINDOW : -_WINDOW]) - fmean(warm[-_WINDOW:])

    def best(self) -> "Schedule":
        """That of a whole run which goes about as far as the best checks. Their scores are noisy."""
        best = min(self.scores.values())
        good = geometric_mean(epoch for epoch, score in self.scores.items() if not score > best + _AS_GOOD)
        schedule = Schedule(math.ceil(1.3 * good), self._batches, fixed=True)
        schedule._peak = _GENTLE if next(iter(self.scores.values())) < best + _AS_GOOD / 2 else 1.0
        return schedule

    def fall_from(self, epoch: int) -> None:
        self._steady, self._fixed, self.epochs = epoch, True, min(self.epochs, 2 * epoch)
