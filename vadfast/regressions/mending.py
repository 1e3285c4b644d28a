"""Gives draws back the relations that shrinkage took from them.

The latent model keeps a table's curves and modes, but weakens a direct link, such as a treatment's effect.
Networks and trees lose a weak interaction. So what each sort of draw leaves of the examples is regressed on
their inputs and on products of those, and the result is added to such draws.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..data.ranks import Ranks
from ..kernels.torch_ops.cells import INPUTS
from .cells import Cells

PAIRS = torch.combinations(torch.arange(1, 7, device="cpu")).T.tolist()  # of the six closest inputs
PRODUCTS = len(PAIRS[0])
TERMS = PRODUCTS + INPUTS + 2
MOST_FACTOR, MOST_TERM, _MOST_RESIDUAL = 2.5, 4.0, 8.0  # stds, so that no one cell rules a slope
CORRECTION_SCALE = 4.0  # which brings a typical correction to the size of an input
_RIDGE, _PRODUCT_RIDGE = 0.2, 0.03  # of the examples; an input that was always a gap is a sum of the others
_FEW_EXAMPLES = 50  # products get a ridge of its square over the examples
_HALF_KEPT = 4.0  # the z² at which a product keeps half its slope; with all kept, real draws were worse
LEAST_CHANCE = 0.05


def terms_of(cells: Cells, mean: Tensor) -> Tensor:
    """[cells, TERMS]: the products, the inputs, what the regressions' `mean` adds to the normal's, and 1."""
    factors = cells.means.clamp(-MOST_FACTOR, MOST_FACTOR).masked_fill_(cells.is_spare, 0)  # so, no squares
    correction = CORRECTION_SCALE * (mean - cells.mean).float()
    products = factors[:, PAIRS[0]] * factors[:, PAIRS[1]]
    terms = torch.cat([products, cells.means, correction[:, None]], dim=1)
    return functional.pad(terms.clamp_(-MOST_TERM, MOST_TERM), (0, 1), value=1)


def fit_slopes(
    cells: Cells, terms: Tensor, residual: Tensor, features: int, ranks: Ranks, only_products: bool
) -> Tensor:
    """float32 [features, TERMS]. With `only_products`, a constant is all that joins them."""
    table = torch.cat([terms, residual.clamp(-_MOST_RESIDUAL, _MOST_RESIDUAL).float()[:, None]], dim=1)
    parts = table.split(cells.feature.bincount(minlength=features).tolist())
    sums = ranks.sum(torch.stack([part.T @ part for part in parts]).double())
    cross, squares, count = sums[:, :-1, -1:], sums[:, -1, -1:], sums[:, -2, -2, None].clamp(min=1)
    is_product = torch.arange(TERMS, device=sums.device) < PRODUCTS
    ridge = 0.5 + torch.where(is_product, _PRODUCT_RIDGE * count + _FEW_EXAMPLES**2 / count, _RIDGE * count)
    gram = sums[:, :-1, :-1] + torch.diag_embed(ridge)
    inverse = torch.linalg.inv(gram)
    slopes = (inverse @ cross)[:, :, 0]
    strength = slopes.square() / (inverse.diagonal(dim1=1, dim2=2) * squares / count).clamp(min=1e-30)  # z²
    slopes *= is_product * strength / (strength + _HALF_KEPT)

    # The other terms are fitted again, around the shrunk products.
    free = slice(-1 if only_products else PRODUCTS, None)
    left = (0 if only_products else cross) - gram @ slopes[:, :, None]
    slopes[:, free] = torch.linalg.solve(gram[:, free, free], left[:, free])[:, :, 0]
    if not only_products:  # twicing (Tukey, 1977) frees a clear slope of the ridge, but not a collinear one
        slopes[:, free] += torch.linalg.solve(gram[:, free, free], (ridge * slopes)[:, free])
    return slopes.float()


def mend_classes(drawn: Tensor, chances: Tensor, shifts: Tensor) -> Tensor:
    """[..., classes] the chances of a new class, given the one-hot `drawn` one.

    A class that has too many draws gives some up to those that have too few. `shifts` lacks the last class.
    The regressions' `chances` less the shifts stand in for the latent model's own.
    """
    shifts = torch.cat([shifts, -shifts.sum(-1, keepdim=True)], dim=-1)
    gains = shifts.clamp(min=0)
    own = (chances - shifts).clamp(min=LEAST_CHANCE)
    leaves = (drawn * (gains - shifts) / own).sum(-1, keepdim=True).clamp_(max=1)
    return drawn * (1 - leaves) + leaves * gains / gains.sum(-1, keepdim=True).clamp_(min=1e-30)
