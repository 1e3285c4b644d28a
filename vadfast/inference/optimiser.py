"""The latent optimiser: gradient ascent on rows' posteriors, with the decoder frozen."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels.latent_rule import LatentRule
from ..kernels.steps import Problem, Steps
from ..model.settings import Settings

# The first gradients are far larger than the last, so Adam must forget them quickly.
FAST_ADAM = LatentRule(0.05, betas=(0.7, 0.9))
_MOST_ROUNDS = 50


@dataclass(frozen=True)
class LatentOptimiser:
    """Moves the posteriors of `problem` in place. A method's `rows` are all of them by default."""

    steps: Steps
    problem: Problem
    rule: LatentRule = FAST_ADAM

    def converge(self, rows: Tensor | None = None, length: int | None = None) -> None:
        """Takes rounds of `length` steps until each row's own bound stops rising, and then anneals.

        The default length suits posteriors that start near their optimum.
        """
        prior, active = self.rule.prior, self._or_all(rows)
        length = length or max(6, self.problem.decoder.latent_dim // 4)
        first = last = self.run(length, active, 1, 1)
        for _ in range(_MOST_ROUNDS):
            bound = self.run(length, active, 1, 1)
            # With a prior the bound is in nats, and noisy. Without, only its own progress gives a scale.
            rising = bound - last > (0.002 * (bound - first)).clamp(min=0.5 if prior else 0)
            active, first, last = active[rising], first[rising], bound[rising]
            if not len(active):
                break
        self.run(length, rows)

    def run(self, count: int, rows: Tensor | None = None, start: float = 1, stop: float = 0) -> Tensor:
        """Takes `count` steps as the rate's factor goes from `start` to `stop`. Returns the mean bounds."""
        left = torch.arange(count, 0, -1, dtype=torch.float32, device="cpu") / count
        return self.steps.infer_steps(
            self.problem, self._or_all(rows), stop + (start - stop) * left, self.rule
        )

    def _or_all(self, rows: Tensor | None) -> Tensor:
        return self.problem.all_rows() if rows is None else rows


def inference_rule(settings: Settings) -> LatentRule:
    """Training's rule, made fast unless the recipe is the paper's or the user chose SGD."""
    rule = settings.latent_rule()
    return replace(rule, rate=FAST_ADAM.rate, betas=FAST_ADAM.betas) if rule.adam and rule.prior else rule
