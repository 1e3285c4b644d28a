"""Keeps a decoder true to rows that are gone, while it learns new ones.

Cells are drawn from the old decoder at the bank's entries, and the entries stay where they are. The old
decoder is then exactly the best one for those cells, so update upon update adds no bias of its own.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.decoder import Decoded
from ...kernels.latents import POINT, STILL, LatentRule, Latents
from ...kernels.philox import Stream, derive_key
from ...kernels.randomness import normal, uniform
from ...kernels.steps import DecoderAdam, Problem, Steps
from ...model.likelihoods import with_drawn_classes, with_noise
from ...model.member import Member
from .wrapped import WrappedSteps

_ROWS = 128  # recalled in a step, or as many as the batch has


class ReplaySteps(WrappedSteps):
    """Each step's gradient is `share` that of the batch, and the rest that of rows recalled from `old`."""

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
        eps, for_classes = normal(self.ops, cells, rows, problem.x.shape[1], device).tensor_split(
            [decoder.columns], 1
        )
        y, (low, high) = with_noise(decoder, decoded, eps), decoder.limits
        y = y.masked_fill(y <= low, -math.inf).masked_fill(y >= high, math.inf)
        x = with_drawn_classes(
            y.masked_fill(self._old.transform.scale == 0, math.nan), decoder, decoded.log_prob, for_classes
        )
        return replace(problem, x=x, latents=Latents(self._old.bank.z[entries], POINT), samples=1)
