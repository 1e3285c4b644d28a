"""The regressions' variables: standardised numbers, and an indicator for each class but the commonest.

Numbers stay linear in the user's units, since that is where totals and conversions are exact.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import Schema
from ..data.transform import Transform

MOST_FEATURES = 768  # in one block; the work on a row grows with the cube of its gaps
_LEAST_BLOCK = 192
MOST_CLASSES = 64  # a column with more is left to the latent model
_MARGIN = 4.0  # standard deviations beyond the training range, so that one wild cell cannot rule a row
_WILD = 100  # spreads beyond the training range; such a cell would rule a least-squares fit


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

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def support(self) -> Tensor:
        """The limits, standardised."""
        return (self.limits - self.centre) / self.scale

    @cached_property
    def spans(self) -> list[slice]:
        """Each column's features."""
        stops = self.column.cpu().unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        return [slice(*ends) for ends in zip([0, *stops], stops, strict=False)]

    @cached_property
    def owner(self) -> Tensor:
        """[features] the number of its span."""
        return self.column.unique_consecutive(return_inverse=True)[1]

    @cached_property
    def _shares(self) -> Tensor:
        """[features, spans] a class's squared error counts as in the Brier score."""
        own = self.owner[:, None] == torch.arange(len(self.spans), device=self.owner.device)
        shares = own * self.scale.where(self.level >= 0, 1).square()[:, None]
        return shares / shares.sum(0)

    def by_column(self, squares: Tensor) -> Tensor:
        """[..., features] to [..., spans]."""
        return squares @ self._shares

    def encode(self, values: Tensor) -> Tensor:
        """float64 rows in the user's units to [rows, features], with NaN in the gaps."""
        cells = values.clone() if self._is_whole(values) else values.index_select(-1, self.column)
        if self._spans_of_classes:
            cells = cells.where((self.level < 0) | cells.isnan(), cells == self.level)
        wild = cells.clamp(*self.credible).sub_(cells).abs_().nan_to_num_(0)  # how far beyond that range
        if wild.numel() and wild.amax() > 0:
            cells.masked_fill_(wild > 0, math.nan)
        return cells.clamp_(*self.clip).sub_(self.centre).div_(self.scale)

    def decode(self, x: Tensor, feature: int | slice = slice(None)) -> Tensor:
        """To the user's units, in which a point mass must be hit exactly."""
        cells = x * self.scale[feature] + self.centre[feature]
        (low, high), (least, most) = self.support[:, feature], self.limits[:, feature]
        return least.where(x <= low, most.where(x >= high, cells))

    def limit(self, x: Tensor) -> Tensor:
        return x.clamp(*self.support)

    def from_expectation(self, expectation: Tensor, starts: Tensor) -> Tensor:
        """`starts` [columns] is where each column begins in an expectation (see model/likelihoods.py)."""
        if not self._is_whole(expectation):
            expectation = expectation[:, starts[self.column] + self.level.clamp(min=0)]
        return (expectation - self.centre).div_(self.scale)

    def into_expectation(self, x: Tensor, expectation: Tensor, starts: Tensor) -> None:
        cells, first = self.decode(x), starts[self.column]
        expectation[:, slice(None) if self._is_whole(expectation) else first + self.level.clamp(min=0)] = (
            cells
        )
        if spans := self._spans_of_classes:
            bases = (first + self.base)[[span.start for span in spans]]
            expectation[:, bases] = 1 - torch.stack([cells[:, span].sum(1) for span in spans], dim=1)

    def _is_whole(self, rows: Tensor) -> bool:
        """Whether the features are just the cells of these rows, in order, so that none need be picked."""
        return self._are_first_numbers and rows.shape[-1] == len(self)

    @cached_property
    def _are_first_numbers(self) -> bool:
        return not self._spans_of_classes and self.column.tolist() == list(range(len(self)))

    @cached_property
    def _spans_of_classes(self) -> list[slice]:
        bases = self.base.tolist()
        return [span for span in self.spans if bases[span.start] >= 0]


def expectation_starts(schema: Schema, device: torch.device) -> Tensor:
    sizes = torch.tensor([0, *[1] * len(schema.numeric), *schema.classes], device=device)
    return sizes.cumsum(0)[:-1]


def block_size(features: int) -> int:
    """The most in a block. Their work is in proportion to its square, and to the features of all blocks."""
    return min(max(MOST_FEATURES**2 // max(features, 1), _LEAST_BLOCK), MOST_FEATURES)


def find_features(values: Tensor, transform: Transform, schema: Schema, ranks: Ranks) -> list[Features]:
    """Blocks of neighbouring columns, from a sample of rows. Columns that do not vary in it are left out."""
    parts = _numbers(values[:, : transform.columns], transform, ranks)  # [the fields of Features, features]
    columns = {int(part[0]): part[:, None] for part in parts.cpu().T}
    for place, count in enumerate(schema.classes, transform.columns):
        codes = values[:, place]
        counts = ranks.sum(codes[~codes.isnan()].long().bincount(minlength=count)).cpu().double()
        if count <= MOST_CLASSES and (counts > 0).sum() > 1:
            columns[place] = _classes(place, counts)
    ordered = [columns[place] for place in sorted(columns, key=schema.modelled.__getitem__)]
    total = sum(each.shape[1] for each in ordered)
    most = block_size(total)
    size = min(total // max(math.ceil(total / most), 1) + MOST_CLASSES, most)
    blocks: list[list[Tensor]] = []
    room = 0
    for each in ordered:
        if each.shape[1] > room:
            blocks.append([])
            room = size
        blocks[-1].append(each)
        room -= each.shape[1]
    tables = [torch.cat(block, dim=1).to(values.device) for block in blocks]
    return [Features(t[0].long(), t[1].long(), t[2].long(), t[3], t[4], *t[5:].split(2)) for t in tables]


def widest(ranges: list[Tensor]) -> Tensor:
    """Of ranges that are each [2, ...]."""
    lows, highs = torch.stack(ranges).unbind(1)
    return torch.stack([lows.amin(0), highs.amax(0)])


def _numbers(values: Tensor, transform: Transform, ranks: Ranks) -> Tensor:
    known = transform.training_range()
    credible = known[0] - _WILD * transform.spread, known[1] + _WILD * transform.spread
    tame = (credible[0] <= values) & (values <= credible[1])
    own = [values.where(tame, math.inf).amin(0), values.where(tame, -math.inf).amax(0)]
    ends = widest(ranks.gather(torch.stack(own).cpu())).to(values.device).clamp(known[0], known[1])
    # Where wild cells stretched the training range to the clip, the sample's own range is the real one.
    ends, values = ends.where(transform.reach.abs() >= transform.clip, known), values.where(tame, math.nan)
    # In the transform's units first, so that squares neither overflow nor vanish.
    scaled = (values.clamp(*ends) - transform.centre) / transform.spread
    count = ranks.sum((~scaled.isnan()).sum(0))
    mean = ranks.sum(scaled.nansum(0)) / count
    std = (ranks.sum((scaled - mean).square_().nansum(0)) / count).sqrt()
    centre, scale = transform.centre + transform.spread * mean, transform.spread * std
    place, none = torch.arange(transform.columns).to(centre), torch.full_like(centre, -1)
    clip = ends[0] - _MARGIN * scale, ends[1] + _MARGIN * scale
    fields = torch.stack(
        [place, none, none, centre, scale, *credible, *clip, *map(transform.bound, transform.censored)]
    )
    return fields[:, (transform.scale > 0) & (std > 1e-9 * mean.abs()) & (scale > 0)]


def _classes(place: int, counts: Tensor) -> Tensor:
    base = int(counts.argmax())
    level = torch.tensor([each for each in range(len(counts)) if each != base])
    share = counts[level].clamp(min=1) / counts.sum()
    scale, one = (share * (1 - share)).sqrt(), torch.ones_like(share)
    return torch.stack([place * one, level * one, base * one, share, scale, *[0 * one, one] * 3])
