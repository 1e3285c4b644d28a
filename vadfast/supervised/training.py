"""The predictor's training loop, which stops on held-out labelled rows."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..kernels.reference.ops import adam_update
from ..runtime import Progress
from ..training.schedule import Schedule
from .objectives import Objective, Task
from .outcomes import Classes
from .recipe import Recipe
from .sampling import Noise

_SAMPLES_AT_ONCE = {"cpu": 1 << 13, "cuda": 1 << 18}  # rows x K, so that memory does not grow with K
_LEAST_HELD_OUT, _MOST_HELD_OUT = 20, 4096  # else a tenth of the labelled rows, and never over a fifth
_ROUNDS, _PATIENCE = 30, 8
_STEPS = 2000  # for 10,000 rows; they grow with the root of the rows
_LEAST_STEPS, _MOST_STEPS = 300, 30_000
_DECAY_ROWS, _MOST_DECAY = 1000, 0.3  # weight decay is the first over the rows: a prior yields to data
_GENERATOR_RATE = 0.15  # of the network's


def train(objective: Objective, recipe: Recipe, progress: Progress) -> list[float]:
    """Leaves the best weights in place, and returns the held-out loss at the start and after each round."""
    task, random = objective.task, generator(recipe.seed, "predictor's rows")
    noise = Noise(derive_key(recipe.seed, "predictor's noise"), task.x.device)
    rows, held_out = _split(task, recipe, random)
    size = min(recipe.batch_size, len(rows))
    if recipe.epochs is None:
        budget = min(max(_STEPS * math.sqrt(len(rows) / 10_000), _LEAST_STEPS), _MOST_STEPS)
        rounds, steps = _ROUNDS, round(budget / _ROUNDS)
    else:
        rounds, steps = recipe.epochs, math.ceil(len(rows) / size)
    schedule, batches = Schedule(rounds, steps, fixed=True), _batches(rows, size, random)
    trainer = _Learner(objective, recipe.learning_rate, min(_DECAY_ROWS / len(rows), _MOST_DECAY), steps)
    losses: list[float] = []
    best: list[Tensor] = []
    for done in range(rounds + 1):
        if len(held_out):
            trainer.swap()
            losses.append(_held_out_loss(objective, held_out, recipe.seed))
            if losses[-1] <= min(losses):
                best = [weights.clone() for weights in trainer.weights]
            trainer.swap()
        if not (all(weights.isfinite().all() for weights in trainer.weights) and math.isfinite(sum(losses))):
            raise ValueError(f"training diverged. Lower learning_rate (now {recipe.learning_rate:g})")
        progress(done / rounds)
        if done == rounds or (losses and done - losses.index(min(losses)) >= _PATIENCE):
            break
        for batch, factor in zip(islice(batches, steps), schedule.factors(done).tolist(), strict=True):
            trainer.step(batch, factor, noise)
    for weights, kept in zip(trainer.weights, best, strict=False):
        weights.copy_(kept)
    return losses


class _Adam:
    """For one tensor, with decoupled weight decay."""

    def __init__(self, weights: Tensor, rate: float, decay: float = 0.0) -> None:
        self.weights, self._rate, self._decay, self._steps = weights, rate, decay, 0
        self._first, self._second = torch.zeros_like(weights), torch.zeros_like(weights)

    def step(self, factor: float) -> None:
        """Uses up the gradient, if there is one."""
        weights, rate = self.weights, self._rate * factor
        if weights.grad is not None:
            self._steps += 1
            if self._decay:
                weights.mul_(1 - rate * self._decay)
            adam_update(
                weights, self._first, self._second, weights.grad, self._steps, rate, (0.9, 0.999), 1e-8
            )
            weights.grad = None


class _Learner:
    """Takes the steps, and keeps a running mean of the network's weights over some `memory` of them."""

    def __init__(self, objective: Objective, rate: float, decay: float, memory: int) -> None:
        self._objective, self._memory, self._steps = objective, memory, 0
        self._own = [each for each in objective.task.network.parameters() if each.requires_grad]
        self._means = [weights.clone() for weights in self._own]
        others = [each for member in range(objective.members) for each in objective.parameters(member)]
        self.weights = self._own + others
        self._adams = [_Adam(each, rate, decay * (each.ndim > 1)) for each in self._own]
        self._adams += [_Adam(each, rate * _GENERATOR_RATE) for each in others]

    def step(self, batch: Tensor, factor: float, noise: Noise) -> None:
        member = self._steps % self._objective.members
        for rows in _chunks(self._objective, batch):
            with torch.enable_grad():
                loss = -self._objective(rows, member, noise).sum() / len(batch)
            if loss.requires_grad:  # a user's module may be frozen
                loss.backward()
        for adam in self._adams:
            adam.step(factor)
        self._steps += 1
        for mean, weights in zip(self._means, self._own, strict=True):
            mean.lerp_(weights, max(1 / self._memory, 4 / (self._steps + 3)))

    def swap(self) -> None:
        """Exchange the network's weights and their running mean."""
        for mean, weights in zip(self._means, self._own, strict=True):
            current = weights.clone()
            weights.copy_(mean)
            mean.copy_(current)


def _split(task: Task, recipe: Recipe, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The rows to train on, and those to stop by: evenly spaced in order of label, so stratified."""
    y = task.y
    order = torch.from_numpy(random.permutation(len(y))).to(y.device)
    order, labelled = order[y[order].argsort(stable=True)], int((~y.isnan()).sum())  # NaN comes last
    count = min(max(labelled // 10, _LEAST_HELD_OUT), labelled // 5, _MOST_HELD_OUT)
    held = torch.zeros(len(y), dtype=torch.bool, device=y.device)
    if count and recipe.epochs is None:
        held[((np.arange(count) + 0.5) * labelled / count).astype(int)] = True
    if isinstance(task.outcome, Classes):  # a class's only row is needed to learn it
        labels = y[order]
        held &= (labels == labels.roll(1)) | (labels == labels.roll(-1))
    return order[~held], order[held]


def _batches(rows: Tensor, size: int, random: np.random.Generator) -> Iterator[Tensor]:
    while True:
        order = rows[torch.from_numpy(random.permutation(len(rows))).to(rows.device)]
        yield from order.tensor_split(math.ceil(len(rows) / size))


def _chunks(objective: Objective, rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(max(1, _SAMPLES_AT_ONCE[rows.device.type] // objective.samples))


def _held_out_loss(objective: Objective, rows: Tensor, seed: int) -> float:
    noise = Noise(derive_key(seed, "held-out noise"), rows.device)  # the same at every check
    each = [
        torch.cat([objective.held_out(chunk, member, noise) for chunk in _chunks(objective, rows)])
        for member in range(objective.members)
    ]
    return math.log(len(each)) - float(torch.stack(each).logsumexp(0).mean())
