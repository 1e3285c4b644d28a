"""Trains a predictor on a table, beside a fitted generator or as a baseline."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..data.schema import Schema
from ..data.transform import Transform
from ..inference.ensemble import Ensemble
from ..kernels.latents import Latents
from ..kernels.philox import derive_key
from ..kernels.randomness import generator as random_for
from ..kernels.steps import Problem
from ..model.bank import choose_rows, draw_bank, hash_rows
from ..model.member import Member
from ..runtime import Progress
from ..sources.training_data import most_rows
from .features import Features
from .network import Network, adopt, new_perceptron
from .objectives import Filled, Joint, Objective, Separate, Task
from .outcomes import Outcome
from .predictor import Predictor, encoded
from .proposals import Proposals
from .recipe import Recipe
from .sampling import Noise
from .training import train

_RENEWAL_STEPS = 4


def fit_predictor(
    chunks: Iterable[Tensor],
    y: Tensor,
    outcome: Outcome,
    schema: Schema,
    transform: Transform,
    generator: Ensemble | None,
    module: nn.Module | None,
    recipe: Recipe,
    progress: Progress,
) -> Predictor:
    """`chunks` are float64 rows in the user's units. Joint training changes the generator's weights."""
    parts = [(encoded(values, transform, generator, recipe), hash_rows(values)) for values in chunks]
    x, hashes = map(torch.cat, zip(*parts, strict=True))
    del parts
    labelled, features = ~y.isnan(), Features.fit(transform, schema.classes, x)
    body = (
        new_perceptron(features, outcome, recipe, y[labelled])
        if module is None
        else adopt(module, features, outcome, recipe)
    )
    network = Network(body, features, recipe.method)
    rows = _training_rows(labelled, x.shape[1], recipe)
    task = Task(x[rows], hashes[rows], y[rows], network, outcome)
    objective: Objective
    if generator is None or not recipe.samples_gaps:
        objective = Filled(task)
    elif recipe.method == "separate":
        noise = Noise(derive_key(recipe.seed, "pool"), x.device)
        objective = Separate(task, generator.members, recipe.importance_samples, noise)
    else:
        objective = Joint(task, generator.members, recipe.importance_samples)
    losses = train(objective, recipe, progress)
    if generator is not None and isinstance(objective, Joint):
        members = [_renewed(*each, task) for each in zip(generator.members, objective.proposals, strict=True)]
        # The narrowing of draws and the shortcut were fitted to the old decoders.
        unsharpened = torch.ones_like(generator.sharpness)
        generator = replace(generator, members=members, sharpness=unsharpened, shortcut=None)
    return Predictor(recipe, schema, network.requires_grad_(False), outcome, generator, losses)


def _training_rows(labelled: Tensor, columns: int, recipe: Recipe) -> Tensor:
    """Each row's proposals take time and memory, so a large table gives a sample, labelled rows first."""
    rows = (labelled | (recipe.method == "joint")).nonzero()[:, 0]
    if not recipe.samples_gaps or recipe.epochs is not None or len(rows) <= most_rows(columns):
        return rows
    rows = rows[
        torch.from_numpy(random_for(recipe.seed, "predictor's sample").permutation(len(rows))).to(rows)
    ]
    return rows[(~labelled[rows]).byte().argsort(stable=True)[: most_rows(columns)]]


def _renewed(member: Member, proposals: Proposals, task: Task) -> Member:
    """With a bank for the decoder as it now is, and none of the old one's cached results."""
    settings, device = member.settings, task.x.device
    owners = torch.from_numpy(choose_rows(len(task.x), member.decoder, None, settings, member.index)).to(
        device
    )
    rows, places = owners.unique(return_inverse=True)
    proposals.catch_up(rows, _RENEWAL_STEPS)
    proposal = proposals(rows)
    latents = Latents(proposal.mean[0], proposal.log_std[0])
    problem = Problem(member.decoder, task.x[rows], latents, 2, member.shared_stream("renewal"))
    return replace(
        member, bank=draw_bank(member.ops, problem, places, task.hashes[owners], settings, member.index)
    )
