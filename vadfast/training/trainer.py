"""One member in training: its decoder, its rows' posteriors, and an epoch of steps on them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..inference.latents import predict_cells
from ..kernels.backends import select_steps
from ..kernels.decoder import Decoded
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator
from ..kernels.steps import DecoderAdam, Problem, Steps
from ..model.decoders import take_leads
from ..model.settings import Settings
from .initialisation.initial_model import InitialMember
from .steps.encoder import EncoderSteps
from .steps.metropolis import MetropolisSteps
from .steps.replay import ReplaySteps
from .training_set import epoch_order

# Multiply-adds of the forward pass between two reports of progress.
_WORK_PER_CALL = {"cpu": 2e9, "cuda": 1e12}
_CHECK_SAMPLES, _MANY_COLUMNS = 8, 100  # with more columns, posteriors are so narrow that 2 samples do
_ROWS_PER_RANK = 1 << 36  # in the noise's counter


class Trainer:
    """`problem` has the rows of the subsample, which are all of them unless there are `shards`.

    Attributes:
        rows: That this rank trains on.
        batches: In an epoch. All ranks take as many, each of its own share of the rows.
    """

    def __init__(self, index: int, start: InitialMember, settings: Settings, ops: Ops, ranks: Ranks) -> None:
        stream = Stream(derive_key(settings.seed, "training", index), ranks.index * _ROWS_PER_RANK)
        take_leads(start.decoder, ranks)
        head, *self.shards = self._all_shards = start.shards
        self.problem = Problem(start.decoder, head.x, head.latents, settings.samples, stream)
        self.encoder = start.encoder
        self.steps = _steps_for(start, settings, ops)
        self.losses: list[float] = []
        self.rows_done = 0

        sizes = np.array([len(shard.x) for shard in start.shards])
        self.rows, self._firsts = int(sizes.sum()), (sizes.cumsum() - sizes).tolist()
        if ranks.count == 1:
            self._batches = -(-sizes // settings.batch_size)
        else:  # one for each shard, and the rest in proportion
            batches = max(math.ceil(ranks.total(self.rows) / settings.batch_size), *ranks.gather(len(sizes)))
            self._batches = 1 + np.diff(-(-sizes.cumsum() * (batches - len(sizes)) // self.rows), prepend=0)
        self.batches = int(self._batches.sum())

        self._first_loss: float | Tensor = math.nan  # of the first batch, before any update
        self._unread: list[float | Tensor] = []
        self._settings, self._rule, self._ranks = settings, settings.latent_rule(), ranks
        work = settings.batch_size * settings.samples * (len(start.decoder.weights) + 1000)
        self._batches_per_call = max(1, int(_WORK_PER_CALL[head.x.device.type] / work))
        self._order = generator(settings.seed, "order", index)
        self._optimizer = DecoderAdam(start.decoder.weights, settings.learning_rate)
        self._optimizer.rule = replace(self._optimizer.rule, betas=(0.9, 0.99))

    def problems(self) -> Iterator[Problem]:
        """The subsample and then each shard, on the device."""
        for shard, first in zip(self._all_shards, self._firsts, strict=True):
            stream = replace(self.problem.stream, first_row=self.problem.stream.first_row + first)
            with shard.beside(replace(self.problem, stream=stream)) as loaded:
                yield loaded

    def run_epoch(self, factors: Tensor, samples: int, tick: Callable[[], None]) -> None:
        """On a GPU this only queues work, and its loss waits for `read_losses`."""
        size, train = self._settings.batch_size, self._alone if self._ranks.count == 1 else self._together
        total: float | Tensor = 0.0
        for problem, own in zip(self.problems(), factors.split(self._batches.tolist()), strict=True):
            order = epoch_order(len(problem.x), self._ranks.part(size), self._order, problem.x.device)
            for bound in train(replace(problem, samples=samples), order, own):
                if not self.rows_done:
                    self._first_loss = -_sum(bound[:size]) / min(size, len(bound))
                total += _sum(bound)
                self.rows_done += len(bound)
                tick()
        self._unread.append(-total / self.rows)
        if not self.problem.x.is_cuda:
            self.read_losses()

    def read_losses(self) -> None:
        for loss in self._unread:
            self.losses.append(sum(self._ranks.gather(float(loss) * self._ranks.share)))
            if not math.isfinite(self.losses[-1]):
                raise _diverged(self._settings, f"the loss is not finite in epoch {len(self.losses)}")
        self._unread.clear()

    def check_result(self) -> None:
        problem = self.problem
        if not (problem.decoder.weights.isfinite().all() and problem.latents.table[:, 0].sum().isfinite()):
            raise _diverged(self._settings, "the weights are not finite")
        # The last epoch's loss does not show what its own last steps did.
        rows = torch.arange(0, len(problem.x), max(1, len(problem.x) // 256), device=problem.x.device)
        mean = problem.decoder(problem.latents.mean[rows]).mean
        reach = max(self._ranks.gather(float(problem.x[rows].nan_to_num(0, 0, 0).abs().max()))) + 1
        first = max(self._ranks.gather(float(self._first_loss)))
        if not self.losses[-1] <= first + 10 * (abs(first) + problem.x.shape[1]):
            raise _diverged(self._settings, f"the loss rose from {first:.3g} to {self.losses[-1]:.3g}")
        if mean.numel() and not mean.abs().median() < 1000 * reach:
            raise _diverged(self._settings, "the decoder's values are far outside the data")

    def predict(self, rows: Tensor) -> Decoded:
        """Under the rows' training posteriors."""
        problem = replace(
            self.problem, samples=_CHECK_SAMPLES if self.problem.x.shape[1] <= _MANY_COLUMNS else 2
        )
        return predict_cells(self.steps, problem, rows, self._settings.uses.prior)[0]

    def tensors(self) -> dict[str, Tensor]:
        """With `state`, all that training has changed."""
        found = {"weights": self.problem.decoder.weights, "moments": self._optimizer.moments}
        for index, shard in enumerate(self._all_shards):
            found |= {f"{index}.posteriors": shard.latents.table, f"{index}.steps": shard.latents.steps}
        return found

    @property
    def state(self) -> list[Any]:
        """Between epochs, as JSON values."""
        own = self.losses, self.rows_done, float(self._first_loss)
        return [*own, self._optimizer.steps, self._order.bit_generator.state]

    @state.setter
    def state(self, state: list[Any]) -> None:
        self.losses, self.rows_done, self._first_loss, self._optimizer.steps = state[:-1]
        self._order.bit_generator.state = state[-1]

    def _alone(self, problem: Problem, order: Tensor, factors: Tensor) -> Iterator[Tensor]:
        size, count = self._settings.batch_size, self._batches_per_call
        for rows, own in zip(order.split(size * count), factors.split(count), strict=True):
            yield self.steps.train_step(problem, rows, size, own, self._rule, self._optimizer)[0]

    def _together(self, problem: Problem, order: Tensor, factors: Tensor) -> Iterator[Tensor]:
        """The posteriors stay here. The gradients are averaged, and every rank takes the same step."""
        weights = problem.decoder.weights
        ends = np.linspace(0, len(order), len(factors) + 1).round().astype(int)
        weight = self._ranks.share / self.rows  # of one row, which may stand for many outside the sample
        for step, (start, stop) in enumerate(itertools.pairwise(ends.tolist())):
            rows, factor = order[start:stop], factors[step : step + 1]
            message = weights.new_zeros(len(weights) + 1)  # the gradient, then its weight
            if len(rows):
                bound, message[:-1] = self.steps.train_step(
                    problem, rows, len(rows), factor, self._rule, None
                )
                message[-1] = 1
                yield bound
            message = self._ranks.sum(message * (weight * len(rows) * self.batches))
            self._optimizer.step(weights, message[:-1] / message[-1].clamp(min=1e-30), float(factor))


def _steps_for(start: InitialMember, settings: Settings, ops: Ops) -> Steps:
    steps = select_steps(ops, start.decoder)
    if start.encoder is not None:
        return EncoderSteps(steps, start.encoder)
    if start.replayed is not None:
        return ReplaySteps(steps, *start.replayed)
    if settings.inference == "metropolis":
        return MetropolisSteps(steps, settings)
    return steps


def _sum(bound: Tensor) -> float | Tensor:
    """On the CPU by NumPy, since torch's threads would go on spinning beside ours."""
    if bound.is_cuda:
        return bound.sum(dtype=torch.float64)
    with np.errstate(invalid="ignore"):
        return float(bound.numpy().sum(dtype=float))


def _diverged(settings: Settings, sign: str) -> ValueError:
    cure = f"Lower learning_rate (now {settings.learning_rate:g}) or latent_learning_rate"
    cure += f" (now {settings.latent_learning_rate:g})" + ", or pass scale='column'" * (
        settings.scale != "column"
    )
    return ValueError(f"training diverged: {sign}. {cure}")
