"""An encoder in place of the rows' own posteriors: the paper's VAE or, with the default preset, MIWAE."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..kernels.decoder import Mlp
from ..kernels.latents import LatentRule, Latents
from ..kernels.likelihood import one_hot
from ..kernels.steps import DecoderAdam, Problem, Steps
from ..training.steps.wrapped import WrappedSteps
from .decoders import Columns, Linear, start_weights
from .settings import Settings

_LEAST_STD = 1e-3
_BEYOND = 0.5  # how far past its limit a censored cell is shown
_SAMPLE_ROWS = 4096
_READING_RATE = 1024.0  # so large that rounding the posterior loses none of the gradient


@dataclass(frozen=True, eq=False)
class Encoder:
    """Sees the zero-filled row and, in the default preset, its mask. Its layers mirror the decoder's."""

    network: Mlp  # features to a Gaussian for each latent
    columns: Columns
    settings: Settings

    @property
    def weights(self) -> Tensor:
        return self.network.weights

    def features(self, x: Tensor) -> Tensor:
        (low, high), classes = self.columns.limits, self.columns.classes
        numbers, codes = x.tensor_split([len(low)], dim=1)
        parts = [numbers.clamp(low - _BEYOND, high + _BEYOND).nan_to_num_(), one_hot(codes, classes)]
        return torch.cat([*parts, numbers.isnan()] if self.settings.prior else parts, dim=1)

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The posteriors' mean and log std, each [rows, latents]."""
        mean, log_std, _ = self.network(self.features(x), weights)
        fixed = self.settings.posterior_std
        return mean, log_std if fixed is None else torch.full_like(mean, math.log(fixed))


def empty_encoder(settings: Settings, columns: Columns) -> Encoder:
    """An encoder whose weights are still to be set."""
    floor, size = columns.floor, settings.latent_dim
    network = Mlp(
        latent_dim=len(floor) * (2 if settings.prior else 1) + sum(columns.classes),
        noise="cell" if settings.posterior_std is None else "fixed",
        floor=floor.new_full([size], _LEAST_STD),
        limits=floor.new_tensor([[-math.inf], [math.inf]]).repeat(1, size),
        weights=floor.new_empty(0),
        hidden=settings.hidden[::-1],
        activation=settings.activation,
        skip=settings.prior,
    )
    return Encoder(network, columns, settings)


def new_encoder(
    settings: Settings, columns: Columns, x: Tensor, latents: Latents, random: np.random.Generator
) -> Encoder:
    """It starts as the ridge regression of the starting posteriors on the rows, as the decoder is linear."""
    encoder, rows = empty_encoder(settings, columns), slice(None, None, len(x) // _SAMPLE_ROWS + 1)
    features, mean = encoder.features(x[rows]).double(), latents.mean[rows].double()
    slopes = _ridge(features, mean) if settings.prior else mean.new_zeros(mean.shape[1], features.shape[1])
    start = Linear(slopes, mean.mean(0) - slopes @ features.mean(0), latents.log_std[rows].mean(0))
    start_weights(encoder.network, start, random)
    return encoder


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
        values, bounds = problem.latents.table[:, 0], []  # [table rows, 2, latents]
        for batch, factor in zip(rows.split(batch_size), schedule.split(1), strict=True):
            tracked = self._encoder.weights.detach().requires_grad_()
            with torch.enable_grad():
                encoded = torch.stack(self._encoder(problem.x[batch], tracked), dim=1)
            values[batch] = encoded.detach()
            reading = replace(rule, rate=_READING_RATE / float(factor), adam=False, clip=math.inf)
            bound, gradient = self._inner.train_step(
                problem, batch, batch_size, factor, reading, optimizer, row_weights
            )
            pull = (encoded.detach() - values[batch]) / (_READING_RATE * len(batch))
            values[batch] = encoded.detach()
            if optimizer is not None:
                self._optimizer.rule = optimizer.rule
                with torch.enable_grad():  # given `pull` as a cotangent, torch would first import SymPy
                    (own,) = torch.autograd.grad((encoded * pull).sum(), tracked)
                self._optimizer.step(self._encoder.weights, own, float(factor))
            bounds.append(bound)
        return torch.cat(bounds), gradient

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        """There is nothing to climb: the rows take the encoder's posteriors."""
        problem.latents.table[rows, 0] = torch.stack(self._encoder(problem.x[rows]), dim=1)
        return self._inner.infer_steps(problem, rows, schedule[:1], replace(rule, rate=0.0, adam=False))
