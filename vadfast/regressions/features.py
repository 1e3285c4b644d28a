"""The regressions' variables: standardised numbers, and an indicator for each class but the commonest.

A number stays linear in the user's units, since that is where totals and conversions are exact. A skewed one
also has a *bent* copy, on the nearly logarithmic scale of its transform, where concentrations are related.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import Schema
from ..data.transform import Transform

MOST_CLASSES = 64  # a column with more predicts the others as a key
_MARGIN = 4.0  # standard deviations beyond the training range, so that one wild cell cannot rule a row
_WILD = 100  # spreads beyond the training range; such a cell would rule a least-squares fit
_NEARLY_STRAIGHT = 0.97  # a bent copy that has this correlation with its number adds too little
_MOST_MASS = 0.3  # of cells at the least value; bent copies of such columns cost rand_hie 2%


@dataclass(frozen=True, eq=False)
class Features:
    """All fields have features on their last axis. The features of one column lie together."""

    column: Tensor  # int64 the place in a row
    level: Tensor  # int64 the class that it indicates, or -1 for a number
    base: Tensor  # int64 the column's class that has no feature, or -1
    centre: Tensor
    scale: Tensor
    credible: Tensor  # [2] in the user's units; a cell outside counts as a gap
    clip: Tensor  # [2] the range of an input, likewise
    limits: Tensor  # [2] the range of a prediction, likewise
    bend: Tensor  # [2] a and b of asinh((cell - a) / b), which is taken first unless b is 0
    is_two_valued: Tensor  # bool; such a number's limits are its values

    def __len__(self) -> int:
        return len(self.column)

    def subset(self, kept: Tensor) -> "Features":
        return Features(*(getattr(self, field.name)[..., kept] for field in fields(Features)))

    def widened(self, ends: Tensor, spread: Tensor) -> "Features":
        """To take in cells up to `ends` [2, features], where those are not NaN."""
        scale = self.scale[torch.arange(len(self), device=ends.device) - self.is_bent.long()]  # of the number
        wanted = (
            credible_range(ends, spread),
            torch.stack([ends[0] - _MARGIN * scale, ends[1] + _MARGIN * scale]),
        )
        credible, clip = (
            widest([old, new.where(~new.isnan(), old)])
            for old, new in zip((self.credible, self.clip), wanted, strict=True)
        )
        return replace(self, credible=credible, clip=clip)

    @cached_property
    def is_bent(self) -> Tensor:
        return self.bend[1] > 0

    @cached_property
    def has_classes(self) -> bool:
        return bool((self.level >= 0).any())

    @cached_property
    def _has_bends(self) -> bool:
        """Kept, since asking makes a GPU wait."""
        return bool(self.is_bent.any())

    @cached_property
    def is_class(self) -> Tensor:
        """Whether its mean is a chance."""
        return (self.level >= 0) | self.is_two_valued

    @cached_property
    def support(self) -> Tensor:
        """The limits, standardised."""
        return self.standardised(self.limits, slice(None))

    @property
    def training_range(self) -> Tensor:
        """[2, features] of a plain number in the user's units, and a little more, for rounding."""
        margin = (_MARGIN - 1e-3) * self.scale
        return self.clip + torch.stack([margin, -margin])

    @cached_property
    def spans(self) -> list[slice]:
        """Each column's features."""
        stops = self.column.cpu().unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        return [slice(*ends) for ends in zip([0, *stops], stops, strict=False)]

    @cached_property
    def firsts(self) -> list[int]:
        return [span.start for span in self.spans]

    @cached_property
    def owner(self) -> Tensor:
        """[features] the number of its span."""
        return self.column.unique_consecutive(return_inverse=True)[1]

    @cached_property
    def membership(self) -> Tensor:
        """[features, spans] 1 where the feature is in the span."""
        return torch.nn.functional.one_hot(self.owner).double()

    def by_column(self, sums: Tensor, with_copies: bool = True) -> Tensor:
        """[features, ...] to the mean over each one's column, where classes count as in the Brier score.

        A bent copy takes its number's if `with_copies`, and otherwise keeps its own.
        """
        weight = self.scale.square().where(self.level >= 0, ~self.is_bent)
        shares = self.membership * weight[:, None]
        pooled = torch.tensordot((shares / shares.sum(0)).T, sums, 1)[self.owner]
        return pooled if with_copies else sums.where(self.is_bent.view(-1, *[1] * (sums.dim() - 1)), pooled)

    def of_expectation(self, expectation: Tensor, starts: Tensor, row: Tensor, feature: Tensor) -> Tensor:
        """[cells] standardised. `starts` is where each column begins in an expectation."""
        cells = expectation[row, (starts[self.column] + self.level.clamp(min=0))[feature]]
        return self.standardised(cells, feature).nan_to_num_()  # where it has no weight, it was not computed

    def encode(self, values: Tensor) -> Tensor:
        """float64 rows in the user's units to [rows, features], with NaN in the gaps."""
        cells = values.index_select(-1, self.column)
        if self.has_classes:
            cells = cells.where((self.level < 0) | cells.isnan(), cells == self.level)
        cells.masked_fill_((cells < self.credible[0]) | (cells > self.credible[1]), math.nan)
        return self.standardised(cells.clamp_(*self.clip), slice(None))

    def encode_one(self, cells: Tensor, feature: int) -> Tensor:
        """Cells of the feature's column that are not gaps."""
        cells = cells.where(self.level[feature] < 0, cells == self.level[feature])
        return self.standardised(cells.clamp(*self.clip[:, feature]), feature)

    def decode(self, x: Tensor, feature: int | slice | Tensor = slice(None)) -> Tensor:
        """To the user's units, in which a point mass must be hit exactly."""
        cells = x * self.scale[feature] + self.centre[feature]
        if self._has_bends and self.is_bent[feature].any():
            unbent = cells.sinh() * self.bend[1, feature] + self.bend[0, feature]
            cells = unbent.clamp(*self.clip[:, feature]).where(self.is_bent[feature], cells)
        (low, high), (least, most) = self.support[:, feature], self.limits[:, feature]
        return least.where(x <= low, most.where(x >= high, cells))

    def slope(self, x: Tensor, feature: int | Tensor) -> Tensor:
        """Of `decode`."""
        bent = (x * self.scale[feature] + self.centre[feature]).cosh() * self.bend[1, feature]
        return self.scale[feature] * bent.where(self.is_bent[feature], 1)

    def classes_of(self, span: list[int]) -> Tensor:
        """The cell that each feature's chance is of, and then the one that is left."""
        if self.is_two_valued[span[0]]:
            return self.limits[:, span[0]].flip(0)
        return torch.cat([self.level[span], self.base[span[:1]]]).double()

    def standardised(self, cells: Tensor, feature: int | slice | Tensor) -> Tensor:
        if self._has_bends and self.is_bent[feature].any():
            bent = ((cells - self.bend[0, feature]) / self.bend[1, feature]).asinh()
            cells = bent.where(self.is_bent[feature], cells)
        return (cells - self.centre[feature]) / self.scale[feature]


def find_features(values: Tensor, transform: Transform, schema: Schema, ranks: Ranks) -> Features:
    """In the table's order, from a sample of rows. Columns that do not vary in it are left out."""
    parts = [_numbers(values[:, : transform.columns], transform, ranks)]
    for index, place in enumerate(schema.categorical, transform.columns):
        codes, count = values[:, index], len(schema.columns[place].categories)
        counts = ranks.sum(codes[~codes.isnan()].long().bincount(minlength=count)).double()
        if count <= MOST_CLASSES and (counts > 0).sum() > 1:
            parts.append(_classes(index, counts))
    joined = _joined(parts)
    places = torch.tensor(schema.modelled, device=values.device)
    # A column that wraps around has two places in a row, whose features must not mingle.
    return joined.subset((places[joined.column] * len(places) + joined.column).argsort(stable=True))


def credible_range(ends: Tensor, spread: Tensor) -> Tensor:
    """[2, ...] around the `ends` of a training range."""
    return torch.stack([ends[0] - _WILD * spread, ends[1] + _WILD * spread])


def widest(ranges: list[Tensor]) -> Tensor:
    """Of ranges that are each [2, ...]."""
    lows, highs = torch.stack(ranges).unbind(1)
    return torch.stack([lows.amin(0), highs.amax(0)])


def _joined(parts: list[Features]) -> Features:
    return Features(*(torch.cat([getattr(each, f.name) for each in parts], -1) for f in fields(Features)))


def _numbers(values: Tensor, transform: Transform, ranks: Ranks) -> Features:
    known = transform.training_range()
    credible = credible_range(known, transform.spread)
    tame = (credible[0] <= values) & (values <= credible[1])
    own = [values.where(tame, math.inf).amin(0), values.where(tame, -math.inf).amax(0)]
    ends = widest(ranks.gather(torch.stack(own).cpu())).to(values.device).clamp(known[0], known[1])
    # Where wild cells stretched the training range to the clip, the sample's own range is the real one.
    ends = ends.where(transform.reach.abs() >= transform.clip, known)
    values = values.where(tame, math.nan).clamp(*ends)
    count = ranks.sum(tame.sum(0))

    def mean_of(cells: Tensor) -> Tensor:
        return ranks.sum(cells.nansum(0)) / count

    # In the transform's units first, so that squares neither overflow nor vanish.
    scaled = (values - transform.centre) / transform.spread
    mean = mean_of(scaled)
    std = mean_of((scaled - mean).square_()).sqrt()
    bent = ((values - transform.centre) / transform.scale).asinh_()
    bent_mean = mean_of(bent)
    bent_std = mean_of((bent - bent_mean).square_()).sqrt()
    correlation = mean_of((scaled - mean) * (bent - bent_mean)) / (std * bent_std)

    centre, scale = transform.centre + transform.spread * mean, transform.spread * std
    column = torch.arange(transform.columns, device=values.device)
    none, limits = torch.full_like(column, -1), transform.bound(transform.censored)
    is_two_valued = mean_of(((values > limits[0]) & (values < limits[1])).double()) == 0
    clip = torch.stack([ends[0] - _MARGIN * scale, ends[1] + _MARGIN * scale])
    bend = torch.stack([transform.centre, transform.scale])
    straight = Features(
        column, none, none, centre, scale, credible, clip, limits, torch.zeros_like(bend), is_two_valued
    )
    copies = Features(column, none, none, bent_mean, bent_std, credible, clip, limits, bend, is_two_valued)
    varies = (transform.scale > 0) & (std > 1e-9 * mean.abs()) & (scale > 0)
    is_skewed = varies & (transform.curved > 0) & (correlation < _NEARLY_STRAIGHT)
    is_skewed &= mean_of((values == limits[0]).double()) < _MOST_MASS
    return _joined([straight.subset(varies), copies.subset(is_skewed)])


def _classes(column: int, counts: Tensor) -> Features:
    base = counts.argmax()
    level = torch.arange(len(counts), device=counts.device)
    level = level[level != base]
    share = counts[level].clamp(min=1) / counts.sum()
    unit = torch.stack([torch.zeros_like(share), torch.ones_like(share)])
    places = torch.full_like(level, column), level, base.expand_as(level)
    return Features(*places, share, (share * (1 - share)).sqrt(), unit, unit, unit, 0 * unit, level < 0)
