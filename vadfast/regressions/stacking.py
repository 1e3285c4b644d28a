"""Sets a block's weights on held-out cells, by stacked regression (Breiman, 1996).

A part's *step* is what the prediction gains when its weight goes from 0 to 1. So the weights are fitted
through `Block.predict` itself.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from ..kernels.torch_ops.cells import INPUTS
from .block import Block, Weights
from .cells import Cells, totals

_CORRECTIONS = ("shrinkage", "network", "trees")
_PRIOR_CELLS = 20.0  # a weight is drawn towards the other columns' by this many squared errors
_PRIOR_COLUMNS = 0.2  # and that common weight towards 0, by so many columns that found nothing
_FEW_CELLS, _AMPLE_CELLS = 3.0, 30  # with fewer than the first, it is drawn towards 0 instead
_LEAST_WEIGHT = 0.05  # a part with less is not worth running
_USUAL_DRAWS = 0.65  # the latent model's share of the draws, where held-out cells cannot tell
_ENSEMBLE_ODDS = 1.2  # the most that further members add to the latent model's odds; it saves 0.2%
_FULL_GAIN = 0.2  # of the linear squared error; a latent model that saves so much draws as often as it may


@dataclass(frozen=True, eq=False)
class HeldOutCells:
    cells: Cells
    value: Tensor  # [cells] standardised
    latent: Tensor  # [cells] the first member's mean
    members: int
    noise: Tensor  # [features] the linear mean squared error in training, which has the rare values too
    ranks: Ranks

    def total(self, values: Tensor) -> Tensor:
        """[cells, ...] to [features, ...]."""
        return self.ranks.sum(totals(values, self.cells.feature, len(self.noise)))


def weigh_corrections(ops: Ops, block: Block, held: HeldOutCells) -> Weights:
    """Those of the parts that correct the normal."""
    zeros = torch.zeros_like(held.noise)
    idle = replace(block.weights, **dict.fromkeys((*_CORRECTIONS, "latent"), zeros))
    tried = [idle, *(replace(idle, **{name: zeros + 1}) for name in _CORRECTIONS)]
    linear, *means = (replace(block, weights=each).means(ops, held.cells, held.latent) for each in tried)
    found = _stacked(block, held, torch.stack(means, dim=1) - linear[:, None], held.value - linear)
    return _averaged(block.weights, dict(zip(_CORRECTIONS, found.T, strict=True)), held)


def _averaged(old: Weights, found: dict[str, Tensor], held: HeldOutCells) -> Weights:
    """In an update, what these cells find is averaged with what the earlier ones did."""
    count = held.total(torch.ones_like(held.value))
    share = count / (count + old.cells).clamp(min=1)
    return replace(old, **{name: getattr(old, name).lerp(value, share) for name, value in found.items()})


def weigh_latent_model(ops: Ops, block: Block, held: HeldOutCells) -> Weights:
    """It also counts these cells among those that decided the weights."""
    old, features, cells = block.weights, block.features, held.cells
    regression = replace(block, weights=replace(old, latent=0 * old.latent)).means(ops, cells, held.latent)
    is_straight = ~features.is_bent[cells.feature]
    step = (held.latent - regression) * is_straight
    stacked = partial(_stacked, block, held, step[:, None], held.value - regression, by_column=True)
    # Where the means agree, the latent model may still know the shape better, as of a circle.
    latent, draws = stacked()[:, 0], stacked(usual=step.new_tensor([_USUAL_DRAWS]))[:, 0]
    # One member was judged, and the mean of several is better.
    factor = 1 + _ENSEMBLE_ODDS * (1 - 1 / held.members)
    latent = latent * factor / (1 + latent * (factor - 1))

    # Its draws can be mended only in a feature's inputs. In a wider table, it must earn them by curves.
    linear = (cells.mean + cells.std * block.key_effects(cells)).clamp(*features.support[:, cells.feature])
    linear_error, latent_error = (
        features.by_column(held.total((held.value - each).square())) for each in (linear, held.latent)
    )
    gain = (1 - latent_error / linear_error * (1 + block.normal.slope_variance)).nan_to_num(0, 0, 0)
    count = held.total(torch.ones_like(step))
    gain = (gain + gain[features.firsts].median()) / 2 * count / (count + _PRIOR_CELLS)
    mended = min(INPUTS / len(features), 1) ** 2
    draws = draws * (mended + gain.clamp(min=0) / _FULL_GAIN).clamp(max=1)
    found = {
        "latent": latent,
        "latent_draws": draws.masked_fill(draws < _LEAST_WEIGHT, 0),
        "usual_std": (held.total(cells.std.square()) / count).sqrt().nan_to_num(1),
    }
    return replace(_averaged(old, found, held), cells=old.cells + count)


def _stacked(
    block: Block,
    held: HeldOutCells,
    steps: Tensor,
    error: Tensor,
    by_column: bool = False,
    usual: Tensor | None = None,
) -> Tensor:
    """[features, parts] from 0 to 1: the ridge regression of the `error` on the `steps` [cells, parts]."""
    sums = held.total(steps[:, :, None] * steps[:, None]), held.total(steps * error[:, None]), held.noise
    gram, cross, noise = (block.features.by_column(each, by_column) for each in sums)
    identity, count = torch.eye(steps.shape[1]).to(steps), held.total(torch.ones_like(error))[:, None]
    ridge = _PRIOR_CELLS * noise.clamp(min=1e-30)[:, None]
    inverse = torch.linalg.inv(gram + ridge[:, :, None] * identity)
    own = (inverse @ cross[:, :, None])[:, :, 0]
    few = _FEW_CELLS
    if usual is None:  # those of all the columns, in which no one of them counts for much
        information = (inverse @ gram).sum(0) + _PRIOR_COLUMNS * identity
        usual = torch.linalg.solve(information, own.clamp(-1, 1).sum(0)).clamp(0, 1)
        # Where all the columns are sparse, none is the exception.
        few *= min(1, float(count.median() + 0.1) / _AMPLE_CELLS)
    prior = usual * count / (count + few)
    weights = (own + (inverse @ (ridge * prior)[:, :, None])[:, :, 0]).clamp(0, 1)
    return weights.masked_fill(weights < _LEAST_WEIGHT, 0)
