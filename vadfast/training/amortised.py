"""Trains the encoders of amortised inference, and keeps them if held-out cells find them accurate."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..inference.amortised import Amortised, Route, empty_network
from ..inference.ensemble import Ensemble
from ..inference.means import expectations
from ..kernels.backends import select_steps
from ..kernels.latent_rule import STILL
from ..kernels.randomness import generator
from ..kernels.steps import DecoderAdam, Problem
from ..kernels.threads import in_parallel
from ..model.bank import hash_rows
from ..model.encoder import Encoder
from ..model.likelihoods import encode
from ..model.member import Member
from .initialisation.initial_model import Initialiser
from .loop import Run
from .steps.encoder import initialise_encoder

_LEAST_ROWS, _LEAST_CHECKED_ROWS = 65_536, 1024
_MOST_INPUTS = 2000  # two for each number and one for each class; with more, the encoder is no longer small
_SMALL_SHARE = 0.2  # of all the rows; an update with fewer moves the decoder too little to outdate an encoder
_EPOCHS, _EPOCH_ROWS, _BATCH, _RATE = 96, 8192, 256, 8e-3
_MOST_HIDDEN = 0.3  # of a row's observed cells
_ROUTES = (Route(members=1, entries=0), Route(members=2, entries=4096))
_AS_GOOD, _NEGLIGIBLE = 1.01, 0.002  # a factor on the error, and stds of a column
_UNUSUAL = 0.002  # the share of checked rows that sets each limit


def fit_amortised(
    ensemble: Ensemble, run: Run, origin: Initialiser, truth: Tensor, old: Ensemble | None
) -> Amortised | None:
    """`truth` is the held-out rows. The lead rank does the work, on its own rows."""
    members, ranks = ensemble.members, origin.training.ranks
    if old and old.amortised and origin.share < _SMALL_SHARE:
        return replace(old.amortised, members=members)
    if not is_worth_trying(ensemble) or (old and len(truth) < _LEAST_CHECKED_ROWS):
        return None
    found = _first_as_good(members, run, truth, origin.held_out.cells) if ranks.index == ranks.lead else None
    sent = (found.route, [encoder.weights.cpu() for encoder in found.encoders]) if found else None
    if (sent := ranks.gather(sent)[ranks.lead]) is None:
        return None
    route, encoders = sent[0], [empty_network(member) for member in members[: len(sent[1])]]
    for encoder, weights in zip(encoders, sent[1], strict=True):
        encoder.network.weights = weights.to(truth.device)
    return Amortised(route, members, encoders)


def is_worth_trying(ensemble: Ensemble) -> bool:
    """It takes some seconds, which a run of given epochs should not spend unasked."""
    settings, schema = ensemble.members[0].settings, ensemble.schema
    plain = settings.uses.amortisation and settings.inference != "encoder" and settings.effort != "best"
    inputs = 2 * len(schema.numeric) + sum(schema.classes)
    return plain and settings.epochs is None and ensemble.rows >= _LEAST_ROWS and inputs <= _MOST_INPUTS


def _first_as_good(members: list[Member], run: Run, truth: Tensor, hidden: Tensor) -> Amortised | None:
    """The quickest route that fills the `hidden` cells of `truth` as well as the usual way does, if any."""
    transform, numeric = members[0].transform, members[0].transform.columns
    x, hashes = encode(transform, truth.masked_fill(hidden, math.nan)), hash_rows(truth)

    def error(expectation: Tensor) -> float:
        """The columns' root mean squares in the model's units, averaged."""
        rows = members[0].best_guess(expectation)
        numbers = transform.forward(rows[:, :numeric]) - transform.forward(truth[:, :numeric])
        errors = torch.cat([numbers.clamp(-4, 4), (rows != truth)[:, numeric:]], dim=1)
        return float(errors.square().where(hidden, math.nan).nanmean(0).sqrt().nanmean())

    goal, encoders = _AS_GOOD * error(expectations(members, x, hashes)) + _NEGLIGIBLE, list[Encoder]()
    for route in _ROUTES:
        untrained = members[len(encoders) : route.members]
        encoders += in_parallel(lambda member: _train(member, run.trainers[member.index].problem), untrained)
        route = replace(route, members=len(encoders))
        means, fit, cells = Amortised(route, members, encoders).attempt(x, hashes)
        least_cells, least_fit = float(cells.quantile(_UNUSUAL)), float(fit.quantile(_UNUSUAL))
        if error(means) <= goal and abs(least_fit) <= 1e30:
            return Amortised(replace(route, least_cells=least_cells, least_fit=least_fit), members, encoders)
    return None


def _train(member: Member, trained: Problem) -> Encoder:
    """Least squares from rows, with yet more cells hidden, to their posteriors' means.

    The tile kernels do it, with the encoder as a decoder and the rows' features as fixed latents.
    """
    encoder, x = empty_network(member), trained.x
    random = generator(member.settings.seed, "starter", member.index)
    initialise_encoder(encoder, x, trained.latents, random)
    steps, optimizer = select_steps(member.ops, encoder.network), DecoderAdam(encoder.weights, _RATE)
    factors = torch.linspace(1, 0, _EPOCHS * _EPOCH_ROWS // _BATCH, dtype=torch.float32, device="cpu")
    for schedule in factors.chunk(_EPOCHS):
        rows = torch.from_numpy(random.integers(len(x), size=_EPOCH_ROWS)).to(x.device)
        chance = random.random((_EPOCH_ROWS, 1 + x.shape[1]), dtype=np.float32)
        hidden = torch.from_numpy(chance[:, 1:] < _MOST_HIDDEN * chance[:, :1]).to(x.device)
        features = encoder.features(x[rows].masked_fill_(hidden, math.nan))
        problem = Problem.at_points(encoder.network, trained.latents.mean[rows], features)
        steps.train_step(problem, problem.all_rows(), _BATCH, schedule, STILL, optimizer)
    return encoder
