"""The predictor's training loop, which stops on held-out labelled rows."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..progress import Progress
from ..training.schedule import Schedule
from .objectives import Objective, Task
from .outcomes import Classes
from .recipe import Recipe
from .sampling import Noise

_STEPS_AT_ONCE = 8  # whose samples are picked under the same weights
# Else a tenth of the labelled rows, and never over a fifth. With 20, 300 rows had 7% more log loss.
_LEAST_HELD_OUT, _MOST_HELD_OUT = 100, 4096
_ROUNDS, _PATIENCE = 30, 8
_STEPS = 2000  # for 10,000 rows; they grow with the root of the rows
_LEAST_STEPS, _MOST_STEPS = 300, 30_000
# Weight decay is the first over the rows, so a prior yields to data. With 1,000, the log loss is 0.9% higher.
_DECAY_ROWS, _MOST_DECAY = 550, 0.3
_GENERATOR_RATE = 0.15  # of the network's
_adamw_step = partial(adamw, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False, fused=True)


def train(objective: Objective, recipe: Recipe, progress: Progress) -> list[float]:
    """Leaves the best weights in place, and returns the held-out loss at the start and after each round."""
    task, random = objective.task, _random(recipe)
    noise = Noise(derive_key(recipe.seed, "predictor's noise"), task.x.device)
    rows, held_out = _split(task, recipe, random)
    size = min(recipe.batch_size, len(rows))
    if recipe.epochs is None:
        budget = min(max(_STEPS * math.sqrt(len(rows) / 10_000), _LEAST_STEPS), _MOST_STEPS)
        rounds, steps = _ROUNDS, round(budget / _ROUNDS)
    else:
        rounds, steps = recipe.epochs, math.ceil(len(rows) / size)
    schedule, batches = Schedule(rounds, steps, fixed=True), _batches(rows, size, random)
    own = [each for each in task.network.parameters() if each.requires_grad]
    generators = [each for member in range(objective.members) for each in objective.parameters(member)]
    decay = min(_DECAY_ROWS / len(rows), _MOST_DECAY)
    updates = [_optimiser([each for each in own if each.ndim > 1], recipe.learning_rate, decay)]
    updates += [_optimiser([each for each in own if each.ndim <= 1], recipe.learning_rate, 0)]
    updates += [_optimiser(generators, recipe.learning_rate * _GENERATOR_RATE, 0)]

    # The held-out rows judge a running mean of the network's weights, which spans about one round.
    average = copy.deepcopy(task.network)
    averaged = objective.using(average)
    pairs = zip(average.parameters(), task.network.parameters(), strict=True)
    followed = [(mean, weights) for mean, weights in pairs if weights.requires_grad]
    losses: list[float] = []
    best: list[Tensor] = []
    for done in range(rounds + 1):
        if len(held_out):
            losses.append(float(row_losses(averaged, held_out, recipe.seed).mean()))
            if losses[-1] <= min(losses):
                best = [weights.clone() for weights in (*average.parameters(), *generators)]
        if not (all(weights.isfinite().all() for weights in own + generators) and math.isfinite(sum(losses))):
            raise ValueError(f"training diverged. Lower learning_rate (now {recipe.learning_rate:g})")
        progress(done / rounds)
        if done == rounds or (losses and done - losses.index(min(losses)) >= _PATIENCE):
            break
        each_step = _gradients(objective, batches, range(done * steps, (done + 1) * steps), noise)
        for step, factor in zip(each_step, schedule.factors(done).tolist(), strict=True):
            for update in updates:
                update(factor)
            for mean, weights in followed if len(held_out) else ():
                mean.lerp_(weights, max(1 / steps, 4 / (step + 4)))  # its memory is shorter at first
    for trained, kept in zip((*task.network.parameters(), *generators), best, strict=False):
        trained.copy_(kept)
    return losses


def _gradients(objective: Objective, batches: Iterator[Tensor], steps: range, noise: Noise) -> Iterator[int]:
    """Yields each step once its gradient is in place."""
    for first in steps[::_STEPS_AT_ONCE]:
        own = range(first, min(first + _STEPS_AT_ONCE, steps.stop))
        losses = objective.losses([next(batches) for _ in own], first, noise)
        for step in own:
            with torch.enable_grad():
                for loss in next(losses):
                    if loss.requires_grad:  # a user's module may be frozen
                        loss.backward()
            yield step


def _optimiser(group: list[Tensor], rate: float, decay: float) -> Callable[[float], None]:
    """A function that takes an AdamW step at a multiple of `rate` where there is a gradient, and clears it.

    The class `torch.optim.AdamW` would spend two seconds on importing torch's compiler.
    """
    states = [(each, torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())) for each in group]

    def update(factor: float) -> None:
        if moving := [state for state in states if state[0].grad is not None]:
            weights, first, second, steps = map(list, zip(*moving, strict=True))
            gradients = [each.grad for each in weights]
            _adamw_step(weights, gradients, first, second, [], steps, lr=rate * factor, weight_decay=decay)
            for each in weights:
                each.grad = None

    return update


def _random(recipe: Recipe) -> np.random.Generator:
    return generator(recipe.seed, "predictor's rows")


def held_out_rows(task: Task, recipe: Recipe) -> Tensor:
    """Those that `train` stops by."""
    return _split(task, recipe, _random(recipe))[1]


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


def row_losses(objective: Objective, rows: Tensor, seed: int) -> Tensor:
    """[rows] whose plain mean is the weighted mean of -log p(y | observed cells)."""
    noise = Noise(derive_key(seed, "held-out noise"), rows.device)  # the same at every check
    each = [
        torch.cat([objective.log_lik(chunk, member, noise) for chunk in objective.chunks(rows)])
        for member in range(objective.members)
    ]
    weights = objective.task.weights[rows].double()
    return (math.log(len(each)) - torch.stack(each).logsumexp(0).double()) * weights / weights.mean()
