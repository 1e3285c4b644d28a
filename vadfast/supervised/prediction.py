"""p(y | observed cells) by self-normalised importance sampling, in memory that does not grow with K."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..kernels.philox import derive_key
from ..kernels.threads import in_parallel
from ..model.member import Member, evenly
from .outcomes import Numbers, Outcome
from .predictor import Predictor, encoded
from .proposals import proposals_for
from .sampling import Noise, complete, noise_width, propose, resampled

_TILE = {"cpu": 1 << 12, "cuda": 1 << 18}  # rows x samples
_SAMPLES_AT_ONCE = 256
_KEPT_BATCHES = 256  # of one member's samples, for the passes that a quantile takes; more are drawn again
_LEAST_THINNED, _THINNING = 128, 4
_HALVINGS = 32

# A batch of samples: log weights [samples, rows], and the network's outputs [samples, rows, outputs].
WeightedOutputs = tuple[Tensor, Tensor]
# One member's predictive distribution for some rows. Every call gives the same batches.
Predictive = Callable[[], Iterable[WeightedOutputs]]
# From the outcome and each member's distribution to [rows, anything].
Summary = Callable[[Any, list[Predictive]], Tensor]


def predict(predictor: Predictor, values: Tensor, samples: int, summary: Summary) -> np.ndarray:
    """`values` is float64 rows in the user's units. The generator's members share the `samples`."""
    network, generator, values = predictor.network, predictor.generator, values.to(predictor.device)
    x = encoded(values, network.features.transform, generator, predictor.recipe)
    is_open = network.features.gaps(x).any(1) & predictor.recipe.samples_gaps
    results, tile, missing = [], _TILE[x.device.type], values.isnan()

    def whole(rows: Tensor) -> Tensor:
        only_sample = x.new_zeros(1, len(rows)), network(x[rows], missing[rows])[None]
        return summary(predictor.outcome, [lambda: [only_sample]])

    def sampled(rows: Tensor) -> Tensor:
        return summary(predictor.outcome, [partial(sampler, rows) for sampler in samplers])

    if not is_open.all():
        results.append(_by_tiles(whole, (~is_open).nonzero()[:, 0], tile // 16))
    if generator is not None and is_open.any():
        gappy, gaps = x[is_open], missing[is_open]
        share = math.ceil(samples / len(generator.members))
        samplers = [_sampler(predictor, member, gappy, gaps, share) for member in generator.members]
        size = tile * _thinning(generator.members[0], share) // min(max(share, 16), _SAMPLES_AT_ONCE)
        results.append(_by_tiles(sampled, torch.arange(len(gappy), device=x.device), size))
    return torch.cat(results)[is_open.byte().argsort(stable=True).argsort()].cpu().numpy()


def _thinning(member: Member, samples: int) -> int:
    """Most samples have little weight, so the network sees one in so many, picked by their weights."""
    return _THINNING if member.uses_bank and samples >= _LEAST_THINNED else 1


def _by_tiles(work: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """The last tile is padded: a matrix product rounds by its shape, and a row must not depend on others."""
    padded = torch.cat([rows, rows[-1:].expand(-len(rows) % size)])
    return torch.cat(in_parallel(work, padded.split(size)))[: len(rows)]


def _sampler(
    predictor: Predictor, member: Member, x: Tensor, missing: Tensor, samples: int
) -> Callable[[Tensor], Iterator[WeightedOutputs]]:
    """Every row sees the same noise, a scrambled Sobol sequence, which covers its space evenly."""
    network, proposals = predictor.network, proposals_for(member, x)
    key = derive_key(predictor.recipe.seed, "prediction", member.index)
    sobol = SobolEngine(min(noise_width(member), SobolEngine.MAXDIM), True, key)

    def batches(rows: Tensor) -> Iterator[WeightedOutputs]:
        own, proposal, engine, spare = x[rows], proposals(rows), copy.deepcopy(sobol), Noise(key, x.device)
        for first in range(0, samples, _SAMPLES_AT_ONCE):
            count = min(_SAMPLES_AT_ONCE, samples - first)
            even = torch.special.ndtri(engine.draw(count, dtype=torch.float64).clamp(1e-7, 1 - 1e-7)).to(x)
            rest = spare.normal(count, noise_width(member) - even.shape[1])  # past Sobol's last dimension
            noise = torch.cat([even, rest], dim=1)[:, None]
            if (kept := math.ceil(count / _thinning(member, samples))) == count:
                _, decoded, log_weight = propose(member, proposal, own, noise)
            else:
                # Unshuffled, every fourth point of the sequence would lie in one quarter of the space.
                proposed, noise = noise[spare.uniform(count).argsort()], noise[:kept]
                z, log_mass = resampled(member, proposal, own, proposed, evenly(own, kept))
                decoded, log_weight = member.generate(z), (log_mass - math.log(kept)).expand(kept, -1)
            yield log_weight, network(complete(member, network.features, own, decoded, noise), missing[rows])

    return batches


def _average(members: list[Predictive], of: Callable[[Tensor], Tensor]) -> Tensor:
    """float64 [rows, n], the weighted mean of `of(outputs)` [samples, rows, n]. Members count alike."""
    return torch.stack([_weighted_mean(member(), of) for member in members]).mean(0)


def _weighted_mean(batches: Iterable[WeightedOutputs], of: Callable[[Tensor], Tensor]) -> Tensor:
    """A running mean, in which each batch counts by its share of all the weight so far."""
    weighted = ((log_weight.double(), of(out)) for log_weight, out in batches)
    means = ((w.logsumexp(0), (w.softmax(0)[..., None] * values).sum(0)) for w, values in weighted)
    log_mass, mean = next(means)  # [rows] and [rows, n]
    for own_mass, own in means:
        log_mass = log_mass.logaddexp(own_mass)
        mean = mean.lerp(own, (own_mass - log_mass).exp()[:, None])
    return mean


def probabilities(outcome: Outcome, members: list[Predictive]) -> Tensor:
    return _average(members, outcome.moments).clamp(0, 1)  # rounding can pass 1


def mean_and_std(outcome: Numbers, members: list[Predictive]) -> Tensor:
    """[rows, 2] in the label's units."""
    mean, std = _standardised(outcome, members)
    return torch.cat([outcome.centre + outcome.scale * mean, outcome.scale * std], dim=1)


def quantiles(outcome: Numbers, members: list[Predictive], levels: list[float]) -> Tensor:
    """[rows, levels] of the mixture of Gaussians, by bisection."""
    members = [_cached(member) for member in members]

    def below(point: Tensor, out: Tensor) -> Tensor:
        mean, std = outcome.gaussian(out)
        return torch.special.ndtr((point - mean[..., None]) / std[..., None])

    point, std = _standardised(outcome, members)
    wanted = point.new_tensor(levels)
    step = std / wanted.minimum(1 - wanted).min().sqrt()  # by Chebyshev's inequality, none is further
    for _ in range(_HALVINGS):
        step = step / 2
        point = point + step * (wanted - _average(members, partial(below, point))).sign()
    return outcome.centre + outcome.scale * point


def _standardised(outcome: Numbers, members: list[Predictive]) -> tuple[Tensor, Tensor]:
    mean, square = _average(members, outcome.moments).split(1, dim=1)
    return mean, (square - mean.square()).clamp(min=0).sqrt()


def _cached(member: Predictive) -> Predictive:
    batches = list(islice(member(), _KEPT_BATCHES + 1))
    return member if len(batches) > _KEPT_BATCHES else lambda: batches
