"""p(y | observed cells) by self-normalised importance sampling, in memory that does not grow with K."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..kernels.philox import derive_key
from ..kernels.threads import in_parallel
from ..model.bank import hash_rows
from ..model.member import Member
from .outcomes import Numbers, Outcome
from .predictor import Predictor, encoded
from .proposals import Proposals, proposals_for
from .sampling import Noise, complete, noise_width, propose

_TILE = {"cpu": 1 << 12, "cuda": 1 << 18}  # rows x samples
_BLOCK = 256  # samples
_KEPT_BLOCKS = 256  # of one member, for the passes that a quantile takes; more are drawn again
_HALVINGS = 32

Block = tuple[Tensor, Tensor]  # log weights [samples, rows], and the network's [samples, rows, outputs]
Source = Callable[[], Iterable[Block]]  # one member's samples for some rows, the same at every call
Summary = Callable[[list[Source]], Tensor]  # to [rows, anything]


def predict(predictor: Predictor, values: Tensor, samples: int, summary: Summary) -> Tensor:
    """`values` is float64 rows in the user's units. The generator's members share the `samples`."""
    network, generator = predictor.network, predictor.generator
    x = encoded(values, network.features.transform, generator, predictor.recipe)
    is_open = network.features.gaps(x).any(1) & predictor.recipe.samples_gaps
    results, tile = [], _TILE[x.device.type]

    def once(rows: Tensor) -> Tensor:
        block = x.new_zeros(1, len(rows)), network(x[rows])[None]
        return summary([lambda: [block]])

    if len(whole := (~is_open).nonzero()[:, 0]):
        results.append(_by_tiles(once, whole, tile // 16))
    if generator is not None and is_open.any():
        gappy, hashes, members = x[is_open], hash_rows(values[is_open]), generator.members
        share = math.ceil(samples / len(members))
        samplers = [_Sampler(predictor, member, gappy, hashes, share) for member in members]
        results.append(
            _by_tiles(
                lambda rows: summary([partial(sampler.blocks, rows) for sampler in samplers]),
                torch.arange(len(gappy), device=x.device),
                tile // min(max(share, 16), _BLOCK),
            )
        )
    return torch.cat(results)[is_open.byte().argsort(stable=True).argsort()]


def _by_tiles(work: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """The last tile is padded: a matrix product rounds by its shape, and a row must not depend on others."""
    padded = torch.cat([rows, rows[-1:].expand(-len(rows) % size)])
    return torch.cat(in_parallel(work, padded.split(size)))[: len(rows)]


class _Sampler:
    """Every row sees the same noise, a scrambled Sobol sequence, which covers its space evenly."""

    def __init__(self, predictor: Predictor, member: Member, x: Tensor, hashes: Tensor, samples: int) -> None:
        self._network, self._member, self._x, self._samples = predictor.network, member, x, samples
        self._proposals: Proposals = proposals_for(member, x, hashes)
        self._key = derive_key(predictor.recipe.seed, "prediction", member.index)
        self._engine = SobolEngine(min(noise_width(member), SobolEngine.MAXDIM), True, self._key)

    def blocks(self, rows: Tensor) -> Iterator[Block]:
        member, x, proposal = self._member, self._x[rows], self._proposals(rows)
        engine, spare = copy.deepcopy(self._engine), Noise(self._key, x.device)
        for first in range(0, self._samples, _BLOCK):
            count = min(_BLOCK, self._samples - first)
            even = torch.special.ndtri(engine.draw(count, dtype=torch.float64).clamp(1e-7, 1 - 1e-7)).to(x)
            rest = spare.normal(count, noise_width(member) - even.shape[1])  # past Sobol's last dimension
            noise = torch.cat([even, rest], dim=1)[:, None]
            _, decoded, log_weight = propose(member, proposal, x, noise)
            yield log_weight, self._network(complete(member, self._network.features, x, decoded, noise))


def average(sources: list[Source], of: Callable[[Tensor], Tensor]) -> Tensor:
    """float64 [rows, n], the weighted mean of `of(outputs)` [samples, rows, n]. Members count alike."""
    return torch.stack([_weighted_mean(source(), of) for source in sources]).mean(0)


def _weighted_mean(blocks: Iterable[Block], of: Callable[[Tensor], Tensor]) -> Tensor:
    mean = log_mass = None
    for log_weight, out in blocks:
        own_mass = log_weight.double().logsumexp(0)
        own = ((log_weight - own_mass).exp()[..., None] * of(out)).sum(0)
        if mean is None or log_mass is None:
            mean, log_mass = own, own_mass
        else:
            log_mass = log_mass.logaddexp(own_mass)
            mean = mean.lerp(own, (own_mass - log_mass).exp()[:, None])
    assert mean is not None
    return mean


def probabilities(outcome: Outcome, sources: list[Source]) -> Tensor:
    return average(sources, outcome.moments).clamp(0, 1)  # rounding can pass 1


def mean_and_std(outcome: Numbers, sources: list[Source]) -> Tensor:
    """[rows, 2] in the label's units."""
    mean, std = _standardised(outcome, sources)
    return torch.cat([outcome.centre + outcome.scale * mean, outcome.scale * std], dim=1)


def quantiles(outcome: Numbers, levels: Tensor, sources: list[Source]) -> Tensor:
    """[rows, levels] of the mixture of Gaussians, by bisection."""
    sources = [_kept(source) for source in sources]

    def below(point: Tensor, out: Tensor) -> Tensor:
        mean, std = outcome.gaussian(out)
        return torch.special.ndtr((point - mean[..., None]) / std[..., None])

    point, std = _standardised(outcome, sources)
    step = std / levels.minimum(1 - levels).min().sqrt()  # by Chebyshev's inequality, none is further
    for _ in range(_HALVINGS):
        step = step / 2
        point = point + step * (levels - average(sources, partial(below, point))).sign()
    return outcome.centre + outcome.scale * point


def _standardised(outcome: Numbers, sources: list[Source]) -> tuple[Tensor, Tensor]:
    mean, square = average(sources, outcome.moments).split(1, dim=1)
    return mean, (square - mean.square()).clamp(min=0).sqrt()


def _kept(source: Source) -> Source:
    blocks: list[Block] = []
    for block in source():
        if len(blocks) == _KEPT_BLOCKS:
            return source
        blocks.append(block)
    return lambda: blocks
