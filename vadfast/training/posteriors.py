"""The posteriors of the rows that a run trained on. Few users read them, so that work is put off."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..inference.latents import WEIGHED_SAMPLES, moments
from ..inference.optimiser import LatentOptimiser, inference_rule
from ..kernels.backends import select_steps
from ..kernels.latents import Latents
from ..kernels.ops import Ops
from ..kernels.steps import Problem
from ..model.settings import Settings
from .initialisation.initial_model import Initialiser
from .loop import Run

# It gives [2, members, rows, latents] means and stds, of this rank's rows in order.
TrainedPosteriors = Callable[[], Tensor]


def trained_posteriors(run: Run, origin: Initialiser, ops: Ops) -> TrainedPosteriors | None:
    """None unless all the rows were trained on."""
    training, shards, held_out = origin.training, origin.shards, origin.held_out
    if training.data.positions is not None and not shards:
        return None
    x, places, of_problem = training.x, training.places, partial(_moments, ops, run.settings)
    changed = held_out.rows[held_out.cells.any(1)]  # the first member has not seen all their cells
    kept = [  # without Adam's state, which is twice as large
        (
            partial(Problem, each.decoder, x, samples=each.samples, stream=each.stream),
            each.latents.table[:, 0].clone(),
        )
        for each in (trainer.problem for trainer in run.trainers)
    ]

    def of_subsample(member: int) -> Tensor:
        problem, posteriors = kept[member]
        return of_problem(problem(Latents(*posteriors.unbind(1))), None if member else changed)[places]

    if not shards:
        return lambda: torch.stack(list(map(of_subsample, range(len(kept))))).movedim(2, 0).contiguous()
    # The shards may be larger than memory, so they are not kept.
    result = shards.zeros((2, len(kept), training.data.rows, run.settings.latent_dim))
    for member, (trainer, own) in enumerate(zip(run.trainers, result.movedim(0, 2), strict=True)):
        next(problems := trainer.problems())
        shards.in_order(of_subsample(member), map(of_problem, problems), own)
    return lambda: result


def _moments(ops: Ops, settings: Settings, problem: Problem, changed: Tensor | None = None) -> Tensor:
    """[rows, 2, latents], once the `changed` rows have been fitted again."""
    steps = select_steps(ops, problem.decoder)
    if changed is not None and len(changed):
        few = replace(problem, samples=min(problem.samples, 2))
        LatentOptimiser(steps, few, inference_rule(settings)).converge(changed)
    weighed = None
    # With several samples a step, q is only a proposal, and its samples must be weighed.
    if settings.uses.prior and settings.samples > 1 and settings.posterior_std is None:
        weighed = steps.weigh_samples(
            replace(problem, samples=WEIGHED_SAMPLES), problem.all_rows(), cells=False
        )
    return torch.stack(moments(problem.latents, weighed), dim=1)
