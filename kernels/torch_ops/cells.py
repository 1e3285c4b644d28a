"""`gather_inputs` and `tree_inputs` in pure torch: what the regression of a cell sees of the cell's row.

A cell has INPUTS inputs, each with a mean and a std. The first is the cell's own feature. In a narrow table,
copies of that one fill the places that are spare.
"""

import torch
from torch import Tensor

from .trees import INPUT_STEP

INPUTS = INPUT_STEP
MOST_INPUT = 6e4  # which half precision holds
GAP_OFFSET = 32.0  # stds


def gather_inputs(values: Tensor, inputs: Tensor, row: Tensor, feature: Tensor) -> Tensor:
    return values.float().take(inputs[feature].add_(row[:, None] * values.shape[1]))


def tree_inputs(means: Tensor, stds: Tensor, flagged: bool) -> Tensor:
    """First come the means, with stds in the spare places and the cell's own std last.

    If `flagged`, the means come again, with those of gaps moved above all the rest. A gap's mean lies among
    the observed values, from which a tree could hardly split it.
    """
    inputs = stds.flip(1).where(means == means[:, :1], means)
    inputs[:, 0], inputs[:, -1] = means[:, 0], stds[:, 0]
    inputs.clamp_(-MOST_INPUT, MOST_INPUT)
    if flagged:
        moved = means.clamp(-GAP_OFFSET / 2, GAP_OFFSET / 2).add_(stds > 0, alpha=GAP_OFFSET)
        inputs = torch.cat([inputs, moved], dim=1)
    return inputs.half().float()
