"""Which gaps the predictor sees: score tests propose columns, and the held-out rows can refuse them."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..progress import Progress
from .network import Network
from .objectives import Objective
from .recipe import Recipe
from .sampling import Noise
from .screening import informative
from .training import held_out_rows, row_losses, train


def with_informative_gaps(
    objective: Objective,
    losses: list[float],
    new_network: Callable[[Tensor], Network],
    recipe: Recipe,
    progress: Progress,
) -> tuple[Network, list[float]]:
    """The trained `objective`'s network and `losses`, or those of a second network that sees some gaps.

    `new_network` takes bool [columns], true for those to flag.
    """
    flagged, evidence = informative(objective.task, *_residuals(objective, recipe))
    if not flagged.any():
        return objective.task.network, losses
    rows, second = held_out_rows(objective.task, recipe), objective.using(new_network(flagged))
    shared = [each for member in range(objective.members) for each in objective.parameters(member)]
    before = [each.clone() for each in shared]  # joint training moves the generator
    old = row_losses(objective, rows, recipe.seed) if len(rows) else None
    second_losses = train(second, recipe, progress)
    # Both sides are in nats. The tests saw ten times as many rows, so a little bad luck does not undo them.
    if old is None or (row_losses(second, rows, recipe.seed) - old).sum() < evidence:
        return second.task.network, second_losses
    for weights, kept in zip(shared, before, strict=True):
        weights.copy_(kept)
    return objective.task.network, losses


def _residuals(objective: Objective, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
    """The labelled rows in a random order, their residuals, and the variances of those."""
    task, noise = objective.task, Noise(derive_key(recipe.seed, "residuals"), objective.task.x.device)
    order = torch.from_numpy(generator(recipe.seed, "residuals").permutation(len(task.y))).to(task.y.device)
    rows, members = order[~task.y[order].isnan()], range(objective.members)
    forecasts = [
        torch.stack([objective.forecast(chunk, member, noise) for member in members]).mean(0)
        for chunk in objective.chunks(rows)
    ]
    residual, variance = task.outcome.residuals(torch.cat(forecasts), task.y[rows])
    return rows, residual, variance
