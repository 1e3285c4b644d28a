"""The learning rates over a run, and when the run ends."""

import math
from statistics import fmean

import torch
from torch import Tensor

_STEADY = 0.4  # the share of a whole run before the rates start to fall
_GROWTH = 1.3  # of the epochs from one check to the next
_WINDOW = 3  # checks


class Schedule:
    """A short warm-up, steady rates, then a straight fall to zero.

    Unless the epochs are `fixed` they are a budget, and the checks' scores can bring the fall forward.
    """

    def __init__(self, epochs: int, batches: int, fixed: bool) -> None:
        self.epochs, self._batches, self._fixed = epochs, batches, fixed
        self._steady = _STEADY * epochs
        self._warm_up = max(1.0, min(0.02 * epochs * batches, 100))
        self._scores: list[float] = []
        self.thrift = 1.0  # the budget that an early fall leaves, over what that fall needs

    def factors(self, epoch: int) -> Tensor:
        """[batches] float32."""
        step = torch.arange(self._batches, dtype=torch.float64, device="cpu") + epoch * self._batches
        falling = (self.epochs - step / self._batches) / (self.epochs - self._steady)
        return falling.minimum((step + 1) / self._warm_up).clamp_(max=1).float()

    def next_pause(self, epoch: int) -> int:
        """The number of epochs done when training should next be looked at."""
        check = math.ceil(max(_GROWTH * epoch, self._warm_up / self._batches))
        return check if self.checks(check) else self.epochs

    def checks(self, epoch: int) -> bool:
        return not self._fixed and epoch < self._steady

    def report(self, epoch: int, score: float, noise: float) -> None:
        """Lower is better. A score within `noise` of the best is no sign of overfitting."""
        scores = self._scores
        scores.append(score)
        if min(scores[-2:]) > min(scores) + noise:
            self._fall(epoch, 0.3)  # overfitting, which more epochs would deepen
        elif len(scores) >= 2 * _WINDOW and fmean(scores[-_WINDOW:]) >= fmean(
            scores[-2 * _WINDOW : -_WINDOW]
        ):
            self._fall(epoch, 1.0)  # a plateau

    def _fall(self, epoch: int, length: float) -> None:
        self._steady, self._fixed = epoch, True
        falling = min(self.epochs - epoch, max(3, math.ceil(length * epoch)))
        self.thrift, self.epochs = (self.epochs - epoch) / falling, epoch + falling
