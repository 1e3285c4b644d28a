"""Generative replay, which keeps a decoder true to rows that are gone while it learns new ones.

Cells are drawn from the old decoder at the bank's entries, and the entries stay where they are. The old
decoder is then exactly the best one for those cells, so update upon update adds no bias of its own.
"""

import math

import torch
from torch import Tensor

from ...kernels.decoder import Decoded
from ...kernels.latent_rule import STILL, LatentRule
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

    def _train_batch(
        self, problem: Problem, rows: Tensor, factor: Tensor, rule: LatentRule, optimizer: DecoderAdam
    ) -> tuple[Tensor, Tensor]:
        bound, new = self._inner.train_step(problem, rows, len(rows), factor, rule, None)
        gradient, replayed = self._share * new, self._replay(problem, max(len(rows), _ROWS))
        _, old = self._inner.train_step(replayed, replayed.all_rows(), len(replayed.x), factor, STILL, None)
        optimizer.step(problem.decoder.weights, gradient.add_(old, alpha=1 - self._share), float(factor))
        return bound, gradient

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
