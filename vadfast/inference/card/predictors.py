"""A block's tensors, as the kernels that predict its cells take them."""

from torch import Tensor

from ...kernels.triton.fill.prediction import Blend, Predictors
from ...kernels.triton.fill.tables import table_of
from ...regressions.block import MOST_WEIGHT, UNSHRINKING, Block
from ...regressions.keys import MOST_INPUT


def predictors_of(block: Block, order: Tensor, starts: Tensor, drawing: bool) -> Predictors:
    """With the features in this `order`. `starts` is where each column begins in an expectation."""
    forest, keys = block.forest, block.keys
    tensors = (
        _blends(block, starts, drawing)[:, order],
        block.normal.mean[order],
        order.argsort()[block.inputs[order]],
        block.networks.weights[order],
        *(*forest.splits, forest.leaves, keys.columns, keys.starts),
        *(each[:, order] for each in (keys.means, keys.effects, keys.counts, keys.variances, keys.slopes)),
    )
    return Predictors._make(each.contiguous() for each in tensors)


def compiled_in(block: Block) -> tuple[int, float]:
    """The constants that `correct` takes."""
    return block.forest.splits.inputs.shape[1].bit_length(), MOST_INPUT


def _blends(block: Block, starts: Tensor, drawing: bool) -> Tensor:
    features, weights, first_trees = block.features, block.weights, block.forest.starts[:-1]
    network, trees, latent = weights.network, weights.trees, weights.latent
    if drawing:
        network = (UNSHRINKING * network).clamp(max=1)
        trees, latent = trees.minimum(1 - network), weights.latent_draws
    latent = latent.clamp(max=MOST_WEIGHT)
    table = Blend(
        place=starts[features.column] + features.level.clamp(min=0),
        shrinkage=weights.shrinkage,
        network=network,
        trees=trees,
        latent_odds=latent / (1 - latent),
        usual_std=weights.usual_std,
        exact_std=weights.exact_std,
        most_std=weights.most_std,
        least_linear=weights.linear_range[0],
        most_linear=weights.linear_range[1],
        centre=features.centre,
        scale=features.scale,
        least_support=features.support[0],
        most_support=features.support[1],
        least=features.limits[0],
        most=features.limits[1],
        first_tree=first_trees,
        stop_tree=block.forest.starts[1:].where(trees > 0, first_trees),
    )
    return table_of(table)
