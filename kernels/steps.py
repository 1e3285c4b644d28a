"""Whole steps by the general path: any decoder runs through torch, between a backend's three ops.

On the reference ops, this is the definition that the tile kernels are tested against.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .decoder import Decoded, Decoder
from .gauss_newton import Mode, gauss_newton
from .latent_rule import POINT, LatentRule
from .latents import Latents
from .likelihood import score
from .ops import Ops
from .philox import Stream
from .reference import adam_update
from .torch_ops.noise import normals

# Rows x samples x width that the general path holds at once, outside training batches.
_CHUNK_CELLS = {"cpu": 1 << 21, "cuda": 1 << 26}


@dataclass(frozen=True)
class Problem:
    """A table, its rows' posteriors, and how they are sampled."""

    decoder: Decoder
    x: Tensor  # [table rows, columns + categorical ones], NaN in the gaps and -inf or inf where censored
    latents: Latents
    samples: int
    stream: Stream

    @classmethod
    def at_points(cls, decoder: Decoder, x: Tensor, z: Tensor) -> "Problem":
        """With posteriors of no width, so that a step sees each row's `z` as it is."""
        return cls(decoder, x, Latents(z, POINT), 1, Stream(0, 0, 0))

    def all_rows(self) -> Tensor:
        return torch.arange(len(self.x), device=self.x.device)


class DecoderAdam:
    """Adam's state for a decoder's weights. Of the rule it uses the rate, betas and epsilon."""

    def __init__(self, weights: Tensor, rate: float) -> None:
        self.rule = LatentRule(rate)
        self.moments = weights.new_zeros(2, len(weights))
        self.steps = 0

    def step(self, weights: Tensor, gradient: Tensor, factor: float) -> None:
        self.steps += 1
        rule, (m, v) = self.rule, self.moments
        adam_update(weights, m, v, gradient, self.steps, rule.rate * factor, rule.betas, rule.epsilon)


class Weighed(NamedTuple):
    """Estimates under the true posterior, from samples of q with weights w that sum to 1."""

    log_evidence: Tensor  # [batch] log p(observed cells)
    concentration: Tensor  # [batch] sum of w²: 1 over the effective sample size
    eps_moments: Tensor  # [batch, 2, latents] means of eps and eps²
    cells: Tensor | None  # [batch, 2, columns] means of the decoder's mean, and of mean² + std²
    probabilities: Tensor | None  # [batch, logits] means of the classes' probabilities; given with the cells


class Steps:
    """`rows` is int64, distinct and not empty. A schedule is a float32 CPU tensor of factors on the rates."""

    side_by_side = False  # whether several models gain by each running on its own share of the threads

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def train_step(
        self,
        problem: Problem,
        rows: Tensor,
        batch_size: int,
        schedule: Tensor,  # [batches]
        rule: LatentRule,
        optimizer: DecoderAdam | None,
        row_weights: Tensor | None = None,  # [table rows] each row's say in the decoder
    ) -> tuple[Tensor, Tensor]:
        """One step of posteriors and decoder for each batch of `rows`.

        Returns the rows' bounds, and the last batch's gradient of its mean loss. With no optimizer the
        weights are left alone, so that the gradient can first be reduced across ranks.
        """
        bounds, weights = [], problem.decoder.weights
        for batch, factor in zip(rows.split(batch_size), schedule.tolist(), strict=True):
            tracked = weights.detach().requires_grad_()
            bound = self._step(problem, batch, replace(rule, rate=rule.rate * factor), tracked, row_weights)
            gradient = torch.zeros_like(weights) if tracked.grad is None else tracked.grad / len(batch)
            if optimizer is not None:
                optimizer.step(weights, gradient, factor)
            bounds.append(bound)
        return torch.cat(bounds), gradient

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        """One step of the posteriors for each factor, with the decoder frozen. Returns the mean bounds."""
        rules = [replace(rule, rate=rule.rate * factor) for factor in schedule.tolist()]
        bounds = [
            torch.stack([self._step(problem, batch, each, problem.decoder.weights) for each in rules]).mean(0)
            for batch in _chunks(problem, rows)
        ]
        return torch.cat(bounds)

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        """Importance sampling with q as the proposal and N(0, I) as the prior."""
        parts = [self._weigh(problem, batch, cells) for batch in _chunks(problem, rows)]
        return Weighed._make(
            None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)
        )

    def decode(self, decoder: Decoder, z: Tensor, x: Tensor | None = None) -> Tensor:
        """The outputs at `z` [rows, K, latents] or, given the rows `x`, their log-likelihoods [rows, K]."""
        size, parts = max(1, _chunk_cells(z) // (max(decoder.outputs, 64) * z.shape[1])), []
        for rows in torch.arange(len(z), device=z.device).split(size):
            own = z[rows]
            if x is None:
                parts.append(decoder.network(own.flatten(0, 1), decoder.weights).unflatten(0, own.shape[:2]))
            else:
                parts.append(score(self.ops, decoder, x, rows, decoder(own.transpose(0, 1)), None).log_lik.T)
        return torch.cat(parts)

    def gauss_newton(self, decoder: Decoder, x: Tensor, start: Tensor, steps: int, root: bool) -> Mode:
        """One round of `steps` from `start` [rows, latents], with N(0, I) as the prior."""
        size = max(1, _chunk_cells(x) // (max(decoder.outputs, 64) * (decoder.latent_dim + 1)))
        chunks = zip(x.split(size), start.split(size), strict=True)
        modes = (gauss_newton(self.ops, decoder, *chunk, steps) for chunk in chunks)
        parts = [mode if root else mode._replace(root=x[:0]) for mode in modes]  # roots are large
        mode = Mode._make(map(torch.cat, zip(*parts, strict=True)))
        return mode if root else mode._replace(root=None)

    def _step(
        self,
        problem: Problem,
        rows: Tensor,
        rule: LatentRule,
        weights: Tensor,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        """Move the rows' posteriors, and leave the summed loss's gradient in `weights.grad` if tracked."""
        ops, samples = self.ops, problem.samples
        z, log_ratio = ops.reparameterize(problem.latents, rows, samples, problem.stream)
        with torch.enable_grad():
            decoded = problem.decoder(z.requires_grad_(), weights)
        likelihood = partial(score, ops, problem.decoder, problem.x, rows, decoded)
        # One sample has weight 1, so its gradients come in the same pass.
        weight = torch.ones_like(log_ratio)
        log_lik, gradient = likelihood(-weight if samples == 1 else None)
        log_weight = log_lik + log_ratio if rule.prior else log_lik
        if samples > 1:
            weight = log_weight.softmax(0)
            gradient = likelihood(-weight).gradient

        def pull_back(gradient: Decoded | None, inputs: list[Tensor], keep: bool = False) -> None:
            assert gradient is not None
            used = [i for i, part in enumerate(decoded) if part.requires_grad and part.numel()]
            torch.autograd.backward(
                [decoded[i] for i in used], [gradient[i] for i in used], keep, inputs=inputs
            )

        if row_weights is None:
            pull_back(gradient, [z, weights] if weights.requires_grad else [z])
        else:
            # A row's weight scales its say in the decoder, but not the pull on its own posterior.
            pull_back(gradient, [z], keep=True)
            pull_back(likelihood(-weight * row_weights[rows]).gradient, [weights])
        assert z.grad is not None
        ops.latent_adam(problem.latents, rows, z.grad.contiguous(), weight, problem.stream, rule)
        return log_weight.logsumexp(0) - math.log(samples)

    @torch.no_grad()
    def _weigh(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        latents, samples = problem.latents, problem.samples
        z, log_ratio = self.ops.reparameterize(latents, rows, samples, problem.stream)
        mean, log_std, log_prob = decoded = problem.decoder(z)
        log_weight = score(self.ops, problem.decoder, problem.x, rows, decoded, None).log_lik + log_ratio
        weight = log_weight.softmax(0)[..., None]  # [K, batch, 1]
        eps = normals(problem.stream, rows, latents.steps[rows], samples, z.shape[-1], z.dtype)

        def means(*terms: Tensor) -> Tensor:
            return torch.stack([(weight * term).sum(0) for term in terms], dim=1)

        return Weighed(
            log_weight.logsumexp(0) - math.log(samples),
            weight.square().sum((0, 2)),
            means(eps, eps.square()),
            means(mean, mean.square() + (2 * log_std).exp()) if cells else None,
            (weight * log_prob.exp()).sum(0) if cells else None,
        )


def _chunks(problem: Problem, rows: Tensor) -> tuple[Tensor, ...]:
    width = max(problem.decoder.outputs, problem.decoder.latent_dim, 64)
    return rows.split(max(1, _chunk_cells(rows) // (width * problem.samples)))


def _chunk_cells(like: Tensor) -> int:
    return _CHUNK_CELLS.get(like.device.type, _CHUNK_CELLS["cpu"])
