"""Posterior means: of the cells, and of the latents."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.latents import Latents
from ..kernels.reference.ops import HALF_LOG_2PI
from ..kernels.steps import Problem, Steps, Weighed
from ..model.bank import refinement_weight
from ..model.likelihoods import Prediction, best_guess, expected
from ..model.member import Member, evenly, falling

WEIGHED_SAMPLES = 16
_POLISHING_SAMPLES = 8
_RETRIES = 6
_WIDER = 0.7  # log of twice the usual std
_ASTRAY = 8.0  # nats


def ensemble_means(members: list[Member], x: Tensor, hashes: Tensor) -> Tensor:
    """float64 rows in the user's units: each number's mean, and each category's likeliest class."""
    return rows_of(members[0], ensemble_expectations(members, x, hashes))


def ensemble_expectations(members: list[Member], x: Tensor, hashes: Tensor) -> Tensor:
    first = members[0]
    means, evidence = map(
        torch.stack, zip(*(_cell_means(member, x, hashes) for member in members), strict=True)
    )
    # Members count alike, but for one that explains the row far worse than the best: it has gone astray.
    weight = (evidence - evidence.amax(0) + _ASTRAY).clamp(max=0).double().softmax(0)[:, :, None]
    return first.origin + (weight * (means - first.origin)).sum(0)  # a constant stays exact


def rows_of(member: Member, expectation: Tensor) -> Tensor:
    rows, transform = best_guess(member.decoder, expectation), member.transform
    rows[:, : transform.columns] = transform.bound(rows[:, : transform.columns])
    return rows


def _cell_means(member: Member, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
    """One member's expectations, and the log evidence of each row."""
    if not member.settings.prior:
        decoded = member.decoder(member.infer_without_bank(x).mean)
        fitted = expected(member.transform, member.decoder, Prediction.of(decoded))
        marginal = in_user_units(member, member.values.mean(0))
        return marginal.where(x.isnan().all(1, keepdim=True), fitted), x.new_zeros(len(x))
    if member.encoder is not None:
        problem, weighed = _weigh_encoded(member, x, cells=True)
        means = expected(member.transform, member.decoder, predict_cells(problem, None, weighed))
        return means, weighed.log_evidence
    attention = member.attend(
        x, hashes, evenly(x, 1 if member.wide else member.settings.level.chains), means=True
    )
    means, trust = in_user_units(member, attention.mean), refinement_weight(attention)
    seen = x[:, : member.transform.columns].isfinite()
    evidence = attention.log_mass - math.log(len(member.bank.z)) - HALF_LOG_2PI * seen.sum(1)
    banked, coarse = evidence.clone(), trust.nonzero()[:, 0]
    if len(coarse):
        refined, found = _refined_means(member, x[coarse], attention.picked[coarse])
        means[coarse] = means[coarse].lerp(refined, trust[coarse, None].double())
        evidence[coarse] = evidence[coarse].maximum(found)

    # A row between the entries may be on the wrong hill. Either it climbed a long way, or entries with
    # unusually wide noise drew it in. It tries again from a wider choice, and keeps the better answer.
    wider = member.decoded.log_std[attention.picked[:, 0]] - member.usual_log_std
    excess = wider.where(seen, 0).sum(1) / seen.sum(1).clamp(min=1)
    climbed = evidence - banked
    again = ((climbed > _ASTRAY + 3 * (~x.isnan()).sum(1)) | (excess > _WIDER)).nonzero()[:, 0]
    if len(again):
        temperature = (climbed / 3).maximum(2 * (2 * excess).exp())[again].clamp(max=1e6)
        temperature = temperature.log2().round().exp2()  # coarse, so that rounding has no say
        picked = member.pick_evenly(x[again], hashes[again], _RETRIES, temperature)
        retried, found = _refined_means(member, x[again], picked)
        means[again] = means[again].lerp(retried, (found - evidence[again] - 1).sigmoid()[:, None].double())
        evidence[again] = evidence[again].maximum(found)
    return means, evidence


def _refined_means(member: Member, x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    problem, weighed, weight = _run_chains(member, x, picked, cells=True)
    means = expected(member.transform, member.decoder, predict_cells(problem, None, weighed))
    weight = weight.double() / weight.double().sum(1, keepdim=True)
    return (means.unflatten(0, picked.shape) * weight).sum(1), weighed.log_evidence.view(picked.shape).amax(1)


def latent_chains(member: Member) -> int:
    return 1 if member.wide else 4


def latent_means(member: Member, x: Tensor, hashes: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The posterior's mean and std, each [rows, latents], after so many further `steps`."""
    if not member.settings.prior:
        latents = member.infer_without_bank(x)
        _polish(member, Problem(member.decoder, x, latents, 1, member.shared_stream("infer")), steps)
        return latents.mean, latents.log_std.exp()
    if member.encoder is not None:
        problem, weighed = _weigh_encoded(member, x, cells=False, steps=steps)
        return _moments(problem.latents, weighed, settled=steps > 0)
    chains = latent_chains(member)
    problem, weighed, weight = _run_chains(
        member, x, member.pick_evenly(x, hashes, chains), cells=False, steps=steps
    )
    means, stds = (part.unflatten(0, (-1, chains)) for part in _moments(problem.latents, weighed, steps > 0))
    mean = (weight * means).sum(1)
    if member.settings.posterior_std is not None:
        return mean, torch.full_like(mean, member.settings.posterior_std)
    return mean, (weight * (stds.square() + (means - mean[:, None]).square())).sum(1).sqrt()


def trained_moments(steps: Steps, problem: Problem, weigh: bool) -> tuple[Tensor, Tensor]:
    """The training rows' posterior means and stds. Only where q is a proposal do they need weighing."""
    if not weigh:
        return problem.latents.mean, problem.latents.log_std.exp()
    rows = torch.arange(len(problem.x), device=problem.x.device)
    return _moments(
        problem.latents, steps.weigh_samples(replace(problem, samples=WEIGHED_SAMPLES), rows, cells=False)
    )


def predict_cells(problem: Problem, rows: Tensor | None, weighed: Weighed | None) -> Prediction:
    z = problem.latents.mean if rows is None else problem.latents.mean[rows]
    mean, std, probabilities = at_centre = Prediction.of(problem.decoder(z))
    if weighed is None or weighed.cells is None or weighed.probabilities is None:
        return at_centre
    # Where one sample has all the weight, q's centre does better than it.
    centre = torch.stack([mean, mean.square() + std.square()], dim=1)
    mean, square = weighed.cells.lerp(centre, weighed.concentration[:, None, None]).unbind(1)
    std = (square - mean.square()).maximum(problem.decoder.floor.square()).sqrt()
    return Prediction(mean, std, weighed.probabilities.lerp(probabilities, weighed.concentration[:, None]))


def _run_chains(
    member: Member, x: Tensor, picked: Tensor, cells: bool, steps: int = 0
) -> tuple[Problem, Weighed, Tensor]:
    """Refines each row from each of its picks. Also returns the chains' say, [rows, chains, 1]."""
    chains = picked.shape[1]
    problem = member.refine(x.repeat_interleave(chains, 0), picked.flatten(), member.shared_stream("infer"))
    rows = torch.arange(len(problem.x), device=x.device)
    _polish(member, problem, steps)
    weighed = member.steps.weigh_samples(replace(problem, samples=WEIGHED_SAMPLES), rows, cells)
    # The bank has already weighted the starts, and the evidence is noisy, so it gets half its power.
    return problem, weighed, (0.5 * weighed.log_evidence.view(-1, chains, 1)).softmax(1)


def _weigh_encoded(member: Member, x: Tensor, cells: bool, steps: int = 0) -> tuple[Problem, Weighed]:
    problem = member.encoded(x, member.shared_stream("infer"))
    _polish(member, problem, steps)
    return problem, member.steps.weigh_samples(problem, torch.arange(len(x), device=x.device), cells)


def _polish(member: Member, problem: Problem, steps: int) -> None:
    """With a prior, many samples a step make q about as wide as the posterior."""
    if steps:
        problem = replace(problem, samples=_POLISHING_SAMPLES if member.settings.prior else 1)
        rows = torch.arange(len(problem.x), device=problem.x.device)
        member.steps.infer_steps(problem, rows, falling(steps), member.settings.latent_rule())


def _moments(latents: Latents, weighed: Weighed, settled: bool = False) -> tuple[Tensor, Tensor]:
    """Once q has `settled`, its own moments are better than what a few weighed samples make of them."""
    if settled:
        return latents.mean, latents.log_std.exp()
    # Few effective samples say little, so lean on q's own moments of eps, 0 and 1, by that much.
    share = weighed.concentration[:, None]
    first, second = weighed.eps_moments.unbind(1)
    std = latents.log_std.exp()
    return latents.mean + std * first * (1 - share), std * (
        (second - first.square()).clamp(min=0) + share
    ).sqrt()


def in_user_units(member: Member, values: Tensor) -> Tensor:
    return member.origin + member.unit * values.double()
