"""Amortised inference: a quicker way to the cells' means, for models of large tables.

A small encoder guesses a start for each row, in place of the search of the bank, and one member often does
for all. A row unlike those that it was checked on goes the usual way.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from ..kernels.backends import select_steps
from ..model.bank import refinement_weight
from ..model.encoder import Encoder, empty_encoder
from ..model.member import Member
from ..model.route import ENCODER_ACTIVATION, ENCODER_WIDTHS, Route
from .laplace import find_modes
from .means import average, expectations

NEWTON_STEPS = 2  # in a round


@dataclass(frozen=True, eq=False)
class Amortised:
    route: Route
    members: list[Member]
    encoders: list[Encoder]  # for the members that take part

    def expectations(self, x: Tensor, hashes: Tensor) -> Tensor:
        means, fit, cells = self.attempt(x, hashes)
        usual = (fit >= self.route.least_fit) & (cells >= self.route.least_cells)
        if len(rows := (~usual).nonzero()[:, 0]):
            means[rows] = expectations(self.members, x[rows], hashes[rows])
        return means

    def attempt(self, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's expectation, the worst member's fit to its observed cells, and the number of those."""
        means, log_lik = average(
            self.members[0], [self._expect(*each, x, hashes) for each in self._taking_part]
        )
        cells = (~x.isnan()).sum(1).float()
        return means, log_lik / cells.clamp(min=1), cells

    @cached_property
    def _taking_part(self) -> list[tuple[Member, Encoder]]:
        smaller = (
            replace(each, bank=each.bank.take(slice(max(self.route.entries, 1)))) for each in self.members
        )
        return list(zip(smaller, self.encoders, strict=False))

    def _expect(self, member: Member, encoder: Encoder, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
        mode = find_modes(member, x, _guess(member, encoder, x), root=False, steps=NEWTON_STEPS)
        means = member.expectation(member.decoder.split(mode.outputs))
        if self.route.entries:
            attention = member.attend(x, hashes, x.new_empty(len(x), 0), means=True)
            weight = refinement_weight(attention)[:, None].double()
            means = member.in_user_units(attention.mean).lerp(means, weight)
        return means, mode.log_lik


def empty_network(member: Member) -> Encoder:
    """With a fixed std, an encoder gives only means."""
    settings = replace(
        member.settings, hidden=ENCODER_WIDTHS, activation=ENCODER_ACTIVATION, posterior_std=1.0
    )
    return empty_encoder(settings, member.decoder)


def _guess(member: Member, encoder: Encoder, x: Tensor) -> Tensor:
    """The encoder runs on the tile kernels too, where a row's rounding does not depend on its neighbours."""
    steps = select_steps(member.ops, encoder.network)
    return steps.decode(encoder.network, encoder.features(x)[:, None])[:, 0]
