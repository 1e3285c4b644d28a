"""Trains an encoder beside the decoder."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.latent_rule import LatentRule
from ...kernels.latents import Latents
from ...kernels.steps import DecoderAdam, Problem, Steps
from ...model.decoders import Linear, start_weights
from ...model.encoder import Encoder
from .wrapped import WrappedSteps

_SAMPLE_ROWS = 4096
_READING_RATE = 1024.0  # so large that rounding the posterior loses none of the gradient


def initialise_encoder(encoder: Encoder, x: Tensor, latents: Latents, random: np.random.Generator) -> None:
    """It starts as the ridge regression of the starting posteriors on the rows, as the decoder is linear."""
    rows = slice(None, None, len(x) // _SAMPLE_ROWS + 1)
    features, mean = encoder.features(x[rows]).double(), latents.mean[rows].double()
    slopes = (
        _ridge(features, mean) if encoder.network.skip else mean.new_zeros(mean.shape[1], features.shape[1])
    )
    start = Linear(slopes, mean.mean(0) - slopes @ features.mean(0), latents.log_std[rows].mean(0))
    start_weights(encoder.network, start, random)


def _ridge(features: Tensor, targets: Tensor) -> Tensor:
    """[targets, features], solved in the smaller of the two spaces."""
    centred = features - features.mean(0)
    size = (0.01 * centred.square().sum(0) + 1).sqrt()
    tall, a = len(features) >= features.shape[1], centred / size
    gram = a.T @ a if tall else a @ a.T
    gram.diagonal().add_(1)
    slopes = torch.linalg.solve(gram, a.T @ targets) if tall else a.T @ torch.linalg.solve(gram, targets)
    return slopes.T / size


class EncoderSteps(WrappedSteps):
    """The usual steps, on posteriors that the encoder writes before each batch.

    A plain gradient step on those posteriors shows their gradient, which torch takes on through the encoder.
    So the decoder, the likelihood and the noise are those of the auto-decoder, kernel for kernel.
    """

    def __init__(self, inner: Steps, encoder: Encoder) -> None:
        super().__init__(inner)
        self._encoder = encoder
        self._optimizer = DecoderAdam(encoder.weights, encoder.settings.learning_rate)

    def _train_batch(
        self, problem: Problem, rows: Tensor, factor: Tensor, rule: LatentRule, optimizer: DecoderAdam
    ) -> tuple[Tensor, Tensor]:
        values = problem.latents.table[:, 0]  # [table rows, 2, latents]
        tracked = self._encoder.weights.detach().requires_grad_()
        with torch.enable_grad():
            encoded = torch.stack(self._encoder(problem.x[rows], tracked), dim=1)
        values[rows] = encoded.detach()
        reading = replace(rule, rate=_READING_RATE / float(factor), adam=False, clip=math.inf)
        result = self._inner.train_step(problem, rows, len(rows), factor, reading, optimizer)
        cotangent = (encoded.detach() - values[rows]) / (_READING_RATE * len(rows))
        values[rows] = encoded.detach()
        with torch.enable_grad():  # if it were passed the cotangent, torch would first import SymPy
            (gradient,) = torch.autograd.grad((encoded * cotangent).sum(), tracked)
        self._optimizer.rule = optimizer.rule
        self._optimizer.step(self._encoder.weights, gradient, float(factor))
        return result

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        """There is nothing to optimise: the rows take the encoder's posteriors."""
        problem.latents.table[rows, 0] = torch.stack(self._encoder(problem.x[rows]), dim=1)
        return self._inner.infer_steps(problem, rows, schedule[:1], replace(rule, rate=0.0, adam=False))
