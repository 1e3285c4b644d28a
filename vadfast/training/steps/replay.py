"""Generative replay, which keeps a decoder true to rows that are gone while it learns new ones.

Cells are drawn from the old decoder at the bank's entries, and the entries stay where they are. The old
decoder is then exactly the best one for those cells, so update upon update adds no bias of its own.
"""

import math

import torch
from torch import Tensor

from ...kernels.decoder import Decoded
from ...kernels.latents import STILL, LatentRule
from ...kernels.philox import Stream, derive_key
from ...kernels.randomness import normal, uniform
from ...kernels.steps import DecoderAdam, Problem, Steps
from ...model.member import Member
from .wrapped import WrappedSteps

_ROWS = 128  # replayed in a step, or as many as the batch has


class ReplaySteps(WrappedSteps):
    """Each step's gradient is `share` that of the batch, and the rest that of rows replayed from `old`."""

    def __init__(self, inner: Steps, old: Member, share: float) -> None:
        super().__init__(inner)
        self._old, self._share, self._replayed = old, share, 0
        # On the host, since a GPU's running sum has no fixed order.
        self._mass = old.bank.log_weight.cpu().double().softmax(0).cumsum(0).to(old.bank.z.device)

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
        size, bounds = max(min(batch_size, len(rows)), _ROWS), []
        everyone = torch.arange(size, device=rows.device)
        for batch, factor in zip(rows.split(batch_size), schedule.split(1), strict=True):
            bound, new = self._inner.train_step(problem, batch, batch_size, factor, rule, None, row_weights)
            gradient = self._share * new
            _, old = self._inner.train_step(self._replay(problem, size), everyone, size, factor, STILL, None)
            gradient.add_(old, alpha=1 - self._share)
            if optimizer is not None:
                optimizer.step(problem.decoder.weights, gradient, float(factor))
            bounds.append(bound)
        return torch.cat(bounds), gradient

    def _replay(self, problem: Problem, rows: int) -> Problem:
        """Fresh rows, each with its entry as a posterior of no width."""
        decoder, device = problem.decoder, problem.x.device
        picks, cells = (
            Stream(derive_key(problem.stream.key, each), self._replayed) for each in ("picks", "cells")
        )
        self._replayed += rows
        entries = torch.searchsorted(self._mass, uniform(self.ops, picks, rows, 1, device)[:, 0].double())
        decoded = Decoded._make(part[entries] for part in self._old.decoded)
        x = self._old.likelihood.draw(decoded, normal(self.ops, cells, rows, problem.x.shape[1], device))
        x[:, : decoder.columns].masked_fill_(self._old.transform.scale == 0, math.nan)  # as in real rows
        return Problem.at_points(decoder, x, self._old.bank.z[entries])
