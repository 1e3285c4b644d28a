"""The base of the steps that train in another way, on a backend's usual ones."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...kernels.latent_rule import LatentRule
from ...kernels.steps import DecoderAdam, Problem, Steps, Weighed


class WrappedSteps(Steps, ABC):
    """A subclass trains on one batch in its own way. Whatever it leaves alone goes to the `inner` steps."""

    def __init__(self, inner: Steps) -> None:
        super().__init__(inner.ops)
        self._inner, self.side_by_side = inner, inner.side_by_side

    @abstractmethod
    def _train_batch(
        self, problem: Problem, rows: Tensor, factor: Tensor, rule: LatentRule, optimizer: DecoderAdam
    ) -> tuple[Tensor, Tensor]:
        """As `train_step`, with a schedule of one `factor`."""

    def train_step(
        self,
        problem: Problem,
        rows: Tensor,
        batch_size: int,
        schedule: Tensor,
        rule: LatentRule,
        optimizer: DecoderAdam | None,
        row_weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if optimizer is None or row_weights is not None:
            raise NotImplementedError("these steps train in one process, on rows of equal weight")
        bounds = []
        for batch, factor in zip(rows.split(batch_size), schedule.split(1), strict=True):
            bound, gradient = self._train_batch(problem, batch, factor, rule, optimizer)
            bounds.append(bound)
        return torch.cat(bounds), gradient

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        return self._inner.infer_steps(problem, rows, schedule, rule)

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        return self._inner.weigh_samples(problem, rows, cells)
