"""Trains a predictor on a table, beside a fitted generator or as a baseline."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..data.transform_fit import choose_transform
from ..inference.ensemble import Ensemble
from ..kernels.latents import Latents
from ..kernels.philox import derive_key
from ..kernels.randomness import generator as random_for
from ..kernels.steps import Problem
from ..model.bank import unowned
from ..model.member import Member
from ..progress import Progress
from ..sources.training_data import TrainingData
from ..training.bank import choose_rows, draw_bank
from ..training.privacy import without_copies
from .features import Flags, Inputs
from .network import Network, adopt, new_perceptron
from .objectives import Filled, Joint, Objective, Separate, Task
from .outcomes import Outcome
from .predictor import Predictor, encoded
from .proposals import Proposals
from .recipe import Recipe
from .sampling import Noise
from .selection import with_informative_gaps
from .training import train

_RENEWAL_STEPS = 4


def fit_predictor(
    data: TrainingData,
    y: Tensor,
    weights: Tensor,
    outcome: Outcome,
    generator: Ensemble | None,
    module: nn.Module | None,
    recipe: Recipe,
    progress: Progress,
) -> Predictor:
    """Trains on the device of `y`, which is NaN where a row has no label. The rows' `weights` are positive.

    Joint training changes the generator's weights.
    """
    if generator is None:
        transform = choose_transform(data.table, "column", True, None, random_for(recipe.seed, "warp"))[0]
    else:
        transform = generator.transform
    transform, schema, labelled = transform.to(y.device), data.table.schema, ~y.isnan()
    chunks = (values.to(y.device) for _, values in data.chunks())
    parts = ((encoded(each, transform, generator, recipe), each.isnan()) for each in chunks)
    x, missing = map(torch.cat, zip(*parts, strict=True))
    features = Inputs.fit(transform, schema.classes, x)
    weights = (weights / weights[labelled].mean()).float().clamp(1e-30, 1e30)
    rows = torch.from_numpy(_training_rows(data, labelled.cpu().numpy(), recipe)).to(y.device)
    taught = missing[rows[labelled[rows]]]  # only labelled rows can show what a gap means

    def new_network(flagged: Tensor) -> Network:
        flags = Flags.fit(taught, flagged)
        if module is None:
            start = outcome.start(y[labelled], weights[labelled])
            body: nn.Module = new_perceptron(features, flags, outcome, recipe, start)
        else:
            body = adopt(module, features, outcome, recipe)
        return Network(body, features, flags, recipe.method, outcome.outputs)

    candidates = taught.any(0) & ~taught.all(0) & _may_use_gaps(generator, recipe)
    network = new_network(candidates & (recipe.use_gaps is True))
    task = Task(x[rows], y[rows], weights[rows], missing[rows], network, outcome)
    objective: Objective
    if generator is None or not recipe.samples_gaps:
        objective = Filled(task)
    elif recipe.method == "separate":
        noise = Noise(derive_key(recipe.seed, "pool"), x.device)
        objective = Separate(task, generator.members, recipe.importance_samples, noise)
    else:
        objective = Joint(task, generator.members, recipe.importance_samples)
    losses = train(objective, recipe, progress)
    if recipe.use_gaps == "auto" and candidates.any():
        network, losses = with_informative_gaps(objective, losses, new_network, recipe, progress)
    if generator is not None and isinstance(objective, Joint):
        values = torch.cat([each.to(y.device) for _, each in data.chunks()])[rows]
        generator = _with_new_banks(generator, objective.proposals, task, values)
    return Predictor(recipe, schema, network.requires_grad_(False), outcome, generator, losses)


def _may_use_gaps(generator: Ensemble | None, recipe: Recipe) -> bool:
    """The baselines stay as they were published, and so does the paper's preset unless the user insists."""
    if generator is None:
        return False
    return recipe.use_gaps is True or generator.members[0].settings.preset != "paper"


def _training_rows(data: TrainingData, labelled: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Each row's proposals take time and memory, so a large table gives only as many as its subsample has.

    Labelled rows come first. Among rows that are alike in that, those of the subsample do.
    """
    rows = np.flatnonzero(labelled | (recipe.method == "joint"))
    if data.positions is None or recipe.epochs is not None or not recipe.samples_gaps:
        return rows
    rows = random_for(recipe.seed, "predictor's sample").permutation(rows)
    return rows[np.lexsort((~np.isin(rows, data.positions), ~labelled[rows]))[: len(data.positions)]]


def _with_new_banks(generator: Ensemble, proposals: list[Proposals], task: Task, values: Tensor) -> Ensemble:
    """For the decoders as they now are. `values` has the task's rows in the user's units."""
    members, owners = [], []
    for member, own in zip(generator.members, proposals, strict=True):
        chosen = choose_rows(len(task.x), member.decoder, member.settings, member.index)
        owners.append(torch.from_numpy(chosen).to(task.x.device))
        members.append(_renewed(member, own, task, owners[-1]))
    if members[0].settings.uses.regressions:  # the paper's recipe has nothing added
        banks = without_copies(members, tuple(owners), values, generator.schema)
        members = [replace(member, bank=bank) for member, bank in zip(members, banks, strict=True)]
    return generator.with_members(members)


def _renewed(member: Member, proposals: Proposals, task: Task, owners: Tensor) -> Member:
    """With a bank from those rows, and none of the old one's cached results."""
    rows, places = owners.unique(return_inverse=True)
    proposals.catch_up(rows, _RENEWAL_STEPS)
    proposal = proposals(rows)
    latents = Latents(proposal.mean[0], proposal.log_std[0])
    problem = Problem(member.decoder, task.x[rows], latents, 2, member.shared_stream("renewal"))
    bank = draw_bank(member.ops, problem, places, unowned(places), member.settings, member.index)
    return replace(member, bank=bank)
