"""The learning rates over a run, and when the run ends."""

import math
from statistics import fmean

import torch
from torch import Tensor

_STEADY = 0.4  # the share of a run before the rates start to fall
_HELD = 0.8  # the share of a run that goes without the held-out cells
_CHECKS = 12  # in the steady part of a whole budget


class Schedule:
    """A short warm-up, steady rates, then a straight fall to zero.

    Unless the epochs are `fixed`, a plateau ends the steady part early, and the run shrinks in proportion.
    """

    def __init__(self, epochs: int, batches: int, fixed: bool) -> None:
        self.epochs, self._batches, self._fixed = epochs, batches, fixed
        self._warm_up = max(1.0, min(0.02 * epochs * batches, 200))
        self._interval = max(1, round(_STEADY * epochs / _CHECKS))
        self._scores: list[float] = []

    @property
    def give_back_at(self) -> int:
        return math.ceil(_HELD * self.epochs)

    def factors(self, epoch: int) -> Tensor:
        """[batches] float32."""
        step = torch.arange(
            epoch * self._batches, (epoch + 1) * self._batches, dtype=torch.float64, device="cpu"
        )
        falling = (1 - step / (self.epochs * self._batches)) / (1 - _STEADY)
        return falling.minimum((step + 1) / self._warm_up).clamp_(max=1).float()

    def next_pause(self, epoch: int) -> int:
        """The number of epochs done when training should next be looked at."""
        if self.checks(epoch + self._interval):
            return epoch + self._interval
        return self.give_back_at if epoch < self.give_back_at else self.epochs

    def checks(self, epoch: int) -> bool:
        return not self._fixed and epoch < _STEADY * self.epochs

    def report(self, epoch: int, score: float) -> None:
        """A plateau: the last third of the scores is on average no lower than the third before."""
        self._scores.append(score)
        third = len(self._scores) // 3
        if third and fmean(self._scores[-third:]) >= fmean(self._scores[-2 * third : -third]):
            self.epochs, self._fixed = math.ceil(epoch / _STEADY), True
