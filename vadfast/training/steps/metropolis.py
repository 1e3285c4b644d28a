"""Training that alternates Metropolis-Hastings with decoder steps (the paper's section 4.1.2).

This is Monte Carlo EM with persistent chains: at draws from the posterior, the mean gradient of
log p(x | z) is the gradient of log p(x).
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...inference.mcmc.metropolis import Chains, Target, best_log_scale
from ...inference.optimiser import LatentOptimiser, inference_rule
from ...kernels.decoder import Decoder
from ...kernels.latent_rule import STILL, LatentRule
from ...kernels.latents import Latents
from ...kernels.philox import Stream, derive_key
from ...kernels.randomness import normal
from ...kernels.steps import DecoderAdam, Problem, Steps, Weighed
from ...model.settings import Settings
from .wrapped import WrappedSteps

_DRAWS, _STEPS = 2, 4  # a visit takes this many draws from each chain, this many steps apart
_FORGETTING = 0.2  # the weight of one visit in a row's Gaussian
# Shares of the columns' variance. With no cap, a poor first decoder calls everything noise and ignores z.
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-4, 0.05
_SAMPLE_ROWS = 4096


class MetropolisSteps(WrappedSteps):
    """For one `Problem`, with a chain for each of its samples. A row's "bound" is its mean log p(x | z).

    The chains always have the prior N(0, I): without one, a row with gaps may have no proper posterior.
    """

    def __init__(self, inner: Steps, settings: Settings) -> None:
        super().__init__(inner)
        self.side_by_side = False  # the chains run through torch
        self._settings, self._visits = settings, 0

    def _train_batch(
        self, problem: Problem, rows: Tensor, factor: Tensor, rule: LatentRule, optimizer: DecoderAdam
    ) -> tuple[Tensor, Tensor]:
        if not self._visits:
            self._start_chains(problem)
        z = self._draw(problem, rows, rule)  # [draws, rows, latents]
        _fit_gaussians(problem.latents, rows, z, rule.learn_std)
        points = Problem.at_points(problem.decoder, problem.x[rows.repeat(len(z))], z.flatten(0, 1))
        log_lik, gradient = self._inner.train_step(
            points, points.all_rows(), len(points.x), factor, STILL, optimizer
        )
        return log_lik.view(len(z), -1).mean(0), gradient

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        """For cells, Adam first moves a copy of the Gaussians, so `eps_moments` are then the copy's.

        One fitted to correlated draws is far too wide to propose from, and would make training stop early.
        """
        if cells:
            latents = Latents(problem.latents.mean[rows], problem.latents.log_std[rows])
            problem = replace(problem, x=problem.x[rows], latents=latents)
            rows = problem.all_rows()
            LatentOptimiser(
                self._inner, replace(problem, samples=2), inference_rule(self._settings)
            ).converge()
        return self._inner.weigh_samples(problem, rows, cells)

    def _start_chains(self, problem: Problem) -> None:
        stream = Stream(derive_key(problem.stream.key, "chain starts"))
        self._z, _ = self.ops.reparameterize(problem.latents, None, problem.samples, stream)
        self._log_scale = problem.x.new_full((len(problem.x),), best_log_scale(problem.decoder.latent_dim))
        cells = _exact_cells(problem.decoder, problem.x[:: len(problem.x) // _SAMPLE_ROWS + 1])
        self._variance = (cells - cells.nanmean(0)).square().nanmean()
        self._temperature = (_MOST_TEMPERATURE * self._variance).where(self._variance > 0, 1)

    def _draw(self, problem: Problem, rows: Tensor, rule: LatentRule) -> Tensor:
        """The decoder never stops moving, so the proposal is fitted anew at every visit."""
        target, z = Target(self.ops, problem.decoder, problem.x[rows]), self._z[:, rows]
        if not rule.prior and problem.decoder.noise == "fixed":
            target = replace(target, temperature=self._update_temperature(target, z))
        chains = Chains(target, z, target.local_root(problem.latents.mean[rows][None]), self._log_scale[rows])
        shape = (_DRAWS, _STEPS, len(z), z.shape[-1] + 1)
        stream = Stream(derive_key(problem.stream.key, "chains"), first_row=self._visits)
        noise = normal(self.ops, stream, len(rows), math.prod(shape), rows.device)
        self._visits += len(rows)
        draws = []
        for block in noise.unflatten(1, shape).movedim(0, 3):
            chains.tune(chains.advance(block), gain=0.3)
            draws.append(chains.z)
        # A row that accepts everything for a while must not go on to overshoot for as long.
        self._z[:, rows], self._log_scale[rows] = chains.z, chains.log_scale.clamp(max=1)
        return torch.cat(draws)

    def _update_temperature(self, target: Target, z: Tensor) -> Tensor:
        """The running mean squared error, which is EM's estimate of one noise variance for all cells.

        The paper's unit noise is a choice of loss. Taken as a spread, it would drown data on a scale of 1.
        """
        error = (target.decoder(z).mean - _exact_cells(target.decoder, target.x)).square().nanmean()
        error = error.clamp(_LEAST_TEMPERATURE * self._variance, _MOST_TEMPERATURE * self._variance)
        self._temperature = self._temperature.lerp(
            error.where(error > 0, self._temperature), 0.1
        )  # a batch may have no numbers
        return self._temperature


def _exact_cells(decoder: Decoder, x: Tensor) -> Tensor:
    """The numeric columns, with NaN where they are missing or censored."""
    numbers = x[:, : decoder.columns]
    return numbers.where(numbers.isfinite(), torch.nan)


def _fit_gaussians(latents: Latents, rows: Tensor, z: Tensor, learn_std: bool) -> None:
    """The moments of all a row's draws so far, with older ones, from older decoders, fading out."""
    mean = latents.mean[rows]
    latents.mean[rows] = moved = mean.lerp(z.mean(0), _FORGETTING)
    if learn_std:
        old = (2 * latents.log_std[rows]).exp() + (mean - moved).square()
        variance = old.lerp((z - moved).square().mean(0), _FORGETTING)
        latents.log_std[rows] = 0.5 * variance.clamp(min=1e-12).log()
