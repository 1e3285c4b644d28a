"""Fills from training rows that agree with a row in more cells than chance would allow.

Members of a household, waves of a panel and customers of one district repeat each other's cells, which no
regression on columns can use. Rows are matched as in record linkage (Fellegi and Sunter, 1969), on each
feature's quantile bin.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.ops import Ops
from ..kernels.torch_ops.bank import Entries

_MOST_BINS, _ALL_BINS = 32, 1024  # for a feature, and for all
_DIFFERS = 0.5  # the chance that a true match has drawn a cell afresh
_TEMPERATURE = 1.5  # columns are related, so their evidence does not simply add up


@dataclass(frozen=True, eq=False)
class Neighbours:
    x: Tensor  # float64 [rows, features] with NaN in the gaps; there may be no rows
    hashes: Tensor  # int32 [rows]; a row is not its own neighbour
    threshold: Tensor  # [] the log weight at which neighbours count as much as the other predictions

    @cached_property
    def _edges(self) -> Tensor:
        """[features, bins - 1] above which each bin begins. A feature with few values has a bin for each."""
        bins = min(max(_ALL_BINS // self.x.shape[1], 2) * 2, _MOST_BINS)
        cells = functional.pad(self.x.T.float().nan_to_num(math.inf), (0, bins), value=math.inf).sort().values
        levels, counts = _distinct(cells), cells.isfinite().sum(1, keepdim=True)
        places = (torch.arange(1, bins + 1, device=cells.device) * counts // bins - 1).clamp_(min=0)
        levels = _distinct(cells.gather(1, places)).where(levels[:, bins, None].isfinite(), levels[:, :bins])
        return levels[:, :-1].where(levels[:, 1:].isfinite(), math.inf).contiguous()

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor]:
        """For each bin of all features: its feature, and its number there."""
        places = functional.pad(self._edges.isfinite(), (1, 0), value=True).nonzero()
        return places[:, 0], places[:, 1]

    @cached_property
    def _entries(self) -> Entries:
        values = torch.cat([self.x.nan_to_num(), ~self.x.isnan()], dim=1)
        return Entries(self._one_hot(self.x).float(), values.float(), self.hashes)

    @cached_property
    def _agreement(self) -> Tensor:
        """[bins] the log likelihood ratio of a match, given two cells in that bin."""
        rows = (~self.x.isnan()).sum(0)[self._layout[0]]
        share = (self._entries.keys.sum(0) + 0.5) / (rows.float() + 0.5)
        return ((1 - _DIFFERS) / share + _DIFFERS).log().float()

    def around(self, ops: Ops, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """The neighbours' weighted mean of each feature, and the log of the weight behind it."""
        scores = self._agreement.where(self._one_hot(x), math.log(_DIFFERS))
        queries = scores.mul_(~x.isnan()[:, self._layout[0]]).div_(_TEMPERATURE).contiguous()
        found = ops.bank_attention(self._entries, queries, hashes, queries.new_empty(len(x), 0))
        total, share = found.mean.double().chunk(2, dim=1)
        return total / share.clamp(min=1e-30), found.log_mass[:, None] + share.log()

    def _one_hot(self, x: Tensor) -> Tensor:
        feature, number = self._layout
        bins = torch.searchsorted(self._edges, x.T.float().contiguous()).T.masked_fill(x.isnan(), -1)
        return (bins.byte()[:, feature] == number.byte()).contiguous()


def _distinct(rising: Tensor) -> Tensor:
    """Each row's distinct values, and then inf."""
    repeated = functional.pad(rising[:, 1:] == rising[:, :-1], (1, 0))
    return rising.masked_fill(repeated, math.inf).sort().values
