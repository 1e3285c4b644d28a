"""All of a trained model, and its answers for a chunk of rows. Rows are float64, in the user's units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..data.notices import diverged
from ..data.schema import Schema
from ..data.tensors import CPU
from ..data.transform import Transform
from ..kernels.decoder import Mlp
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, uniform
from ..kernels.threads import even_parts, in_parallel
from ..lookups.lookup import Lookups
from ..model.bank import hash_rows, no_hashes, unowned
from ..model.likelihoods import encode
from ..model.member import Member
from ..model.settings import Settings
from ..regressions.stage import Regressions, Unfamiliar
from ..regressions.sweep import Restriction
from ..rules.constraints import Found
from ..rules.rules import Rules
from ..rules.solver import Solver
from .amortised import Amortised
from .density import log_density
from .draws import draw_cells, sample_rows
from .latents import latent_moments
from .mcmc.posterior import Sampling, sampled_posterior
from .means import expectations

if TYPE_CHECKING:  # it needs Triton
    from .card.ensemble import CardEnsemble

_MOSTLY = 0.9  # of the rows need some work; then it is cheaper to keep the rest than to pick them out
_FEW_CELLS = 128
_DRAWN_CELLS = 1 << 23  # held at once


@dataclass(frozen=True, eq=False)
class Ensemble:
    members: list[Member]
    schema: Schema
    history: dict[str, Any]
    found: tuple[Found, ...]  # the rules that training obeyed, which only `determined` applies here
    regressions: Regressions
    rows: int  # that the model has learned from
    amortised: Amortised | None = None
    lookups: Lookups = field(default_factory=Lookups)

    @property
    def transform(self) -> Transform:
        return self.members[0].transform

    @property
    def settings(self) -> Settings:
        return self.members[0].settings

    @property
    def device(self) -> torch.device:
        return self.transform.centre.device

    def with_members(self, members: list[Member]) -> "Ensemble":
        """With other decoders, and without what was fitted to the old ones."""
        return replace(self, members=members, amortised=None)

    def without_hashes(self) -> "Ensemble":
        members = [
            replace(each, bank=each.bank._replace(hashes=unowned(each.bank.z))) for each in self.members
        ]
        return replace(
            self, members=members, amortised=self.amortised and replace(self.amortised, members=members)
        )

    def fill(self, values: Tensor, hashes: Tensor | None = None) -> Tensor:
        """If cells were hidden on purpose, `hashes` are those of the rows before that."""
        if values.is_cuda and self.card_stages:
            return self.card_stages.fill(values, hashes, self._fill)
        if (
            self.amortised
            and values.is_cpu
            and len(parts := even_parts(len(values), values.shape[1], CPU)) > 1
        ):
            # Its rows cost so little that no step may be left to one thread.
            return torch.cat(
                in_parallel(
                    lambda rows: self._fill(values[rows], hashes if hashes is None else hashes[rows]), parts
                )
            )
        if (
            values.numel() < _FEW_CELLS
            and isinstance(self.members[0].decoder, Mlp)
            and self.members[0].ops.name == "cpu"
        ):
            # Such a call is mostly torch's own bookkeeping, and it needs neither autograd nor other threads.
            with torch.inference_mode():
                filled = self._fill(values, hashes)
            return filled.clone()
        return self._fill(values, hashes)

    @cached_property
    def card_stages(self) -> "CardEnsemble | None":
        """None unless Triton's kernels cover the whole model."""
        if self.members[0].ops.name != "triton":
            return None
        from .card.ensemble import CardEnsemble
        from .card.members import card_members

        members = card_members(self.members)
        return CardEnsemble(members, self.amortised, self.regressions, self.lookups) if members else None

    def _fill(self, values: Tensor, hashes: Tensor | None) -> Tensor:
        known, hashes = self.lookups.fill(values), no_hashes(values) if hashes is None else hashes
        filled = self._means(known, hashes)
        if unfamiliar := self.regressions.unfamiliar(known):
            rows, hidden, trust = unfamiliar
            trust[:, self.transform.columns :].round_()  # a class is one or the other
            blended = self.allowed(self._means(hidden, hashes[rows]).lerp_(filled[rows], trust))
            blended[:, self.schema.keys] = filled[rows][:, self.schema.keys]
            filled[rows] = blended.where(known[rows].isnan(), known[rows])
        return filled

    @cached_property
    def solver(self) -> Solver:
        return Solver(Rules(self.schema), self.found, self.transform.host)

    def determined(self, values: Tensor) -> Tensor:
        """The rows with the gaps filled that the found rules leave no doubt about."""
        return (
            torch.from_numpy(self.solver.determined(values.cpu().numpy())).to(values)
            if self.found
            else values
        )

    def _means(self, known: Tensor, hashes: Tensor) -> Tensor:
        gaps = known.isnan()
        if not len(incomplete := _rows_with(gaps)):
            return known
        rows = known
        if len(incomplete) < _MOSTLY * len(known):
            rows, hashes, gaps = known[incomplete], hashes[incomplete], gaps[incomplete]
        expectation = self.expectation(rows, hashes)
        self.lookups.blend(rows, expectation, self.regressions.starts, self.regressions.ends, self.schema)
        filled = self.allowed(self.members[0].best_guess(expectation)).where(gaps, rows)
        return filled if rows is known else known.index_copy(0, incomplete, filled)

    def expectation(self, rows: Tensor, hashes: Tensor) -> Tensor:
        """That of the latent model and the regressions. It holds only in the gaps."""
        latent = _rows_with(rows.isnan() & self.regressions.latent_means)
        if len(latent) >= _MOSTLY * len(rows):
            expectation = self._expectations(encode(self.transform, rows), hashes)
        else:
            expectation = self.members[0].centre.repeat(len(rows), 1)
            if len(latent):
                expectation[latent] = self._expectations(encode(self.transform, rows[latent]), hashes[latent])
        self.regressions.blend(rows, expectation)
        return self._without_keys(expectation)

    def _without_keys(self, cells: Tensor) -> Tensor:
        """The latent model takes a key for the constant 0, which is no guess at it."""
        if self.schema.keys:
            cells[:, self.schema.keys] = torch.nan
        return cells

    def reconstruct(self, values: Tensor) -> Tensor:
        expectation = self._expectations(encode(self.transform, values), no_hashes(values))
        return self._without_keys(self._checked(self.members[0].best_guess(expectation)))

    def draws(
        self,
        values: Tensor,
        numbers: range,
        seed: int,
        first_row: int,
        whole: Tensor | None = None,
        retry: int = 0,
        restriction: Callable[[range], Restriction] | None = None,
    ) -> Iterator[tuple[int, Tensor]]:
        """Each draw's number and rows.

        If cells were hidden on purpose, `whole` has the rows before that, to leave their entries out. Each
        `retry` of a draw has new noise, and the same coefficients. `restriction` gives that of some draws.
        """
        hashes = no_hashes(values) if whole is None else hash_rows(whole)
        seeds = seed, derive_key(seed, "retry", retry) if retry else seed
        if values.is_cuda and not restriction and self.card_stages:
            return self.card_stages.draws(values, hashes, numbers, seeds, first_row, self._draws)
        return self._draws(values, hashes, numbers, seeds, first_row, restriction)

    def _draws(
        self,
        values: Tensor,
        hashes: Tensor,
        numbers: range,
        seeds: tuple[int, int],
        first_row: int,
        restriction: Callable[[range], Restriction] | None = None,
    ) -> Iterator[tuple[int, Tensor]]:
        known = self.lookups.fill(values)
        at_once = max(_DRAWN_CELLS // known.numel(), len(self.members))
        unfamiliar = self.regressions.unfamiliar(known)
        for draws in (numbers[first : first + at_once] for first in range(0, len(numbers), at_once)):
            cells = self._drawn(
                known, hashes, draws, seeds, first_row, restriction(draws) if restriction else None
            )
            if unfamiliar:
                self._fall_back(cells, unfamiliar, hashes, draws, seeds, first_row)
            for draw, drawn in zip(draws, cells, strict=True):
                yield draw, self.allowed(drawn).where(known.isnan(), known)

    def _drawn(
        self,
        known: Tensor,
        hashes: Tensor,
        draws: range,
        seeds: tuple[int, int],
        first_row: int,
        restrict: Restriction | None = None,
    ) -> Tensor:
        """[draws, rows, columns]. The `seeds` are those of the coefficients and of the noise."""
        if (known.isnan() & self.regressions.latent_draws).any():
            cells = self._latent_draws(known, hashes, draws, seeds[1], first_row).where(known.isnan(), known)
        else:
            cells = known.repeat(len(draws), 1, 1)
        cells[:, :, self.schema.keys] = known[:, self.schema.keys]
        self.regressions.sweep(known, cells, draws, *seeds, first_row, restrict)
        return cells

    def _fall_back(
        self,
        cells: Tensor,
        unfamiliar: Unfamiliar,
        hashes: Tensor,
        draws: range,
        seeds: tuple[int, int],
        first_row: int,
    ) -> None:
        """Each of those rows' `cells` stays by the chance of its trust. The mixture is wider than either."""
        rows, hidden, trust = unfamiliar
        start, stop = int(rows[0]), int(rows[-1]) + 1
        # Noise is keyed by position, so the rows between stay in place, with no gaps.
        given = cells[0, start:stop].nan_to_num().index_copy_(0, rows - start, hidden)
        cautious = self._drawn(given, hashes[start:stop], draws, seeds, first_row + start)
        for draw, own, other in zip(draws, cells, cautious, strict=True):
            stream = Stream(derive_key(seeds[1], "trust", draw), first_row + start)
            chance = uniform(self.members[0].ops, stream, stop - start, 1, self.device)[rows - start]
            own[rows] = own[rows].where(chance < trust, other[rows - start])

    def replay(self, rows: int, seed: int) -> Tensor:
        """Rows like those of training, with the regressions' relations in them."""
        cells = sample_rows(self.members, rows, seed, 0)[None]
        keys = self.schema.keys
        counts = [len(self.schema.column_at(key).categories) for key in keys]
        levels = torch.from_numpy(generator(seed, "replayed keys").integers(counts, size=(rows, len(keys))))
        cells[0, :, keys] = levels.to(cells)
        self.regressions.sweep(torch.full_like(cells[0], torch.nan), cells, range(1), seed, seed, 0)
        return self.allowed(cells[0])

    def sample(self, rows: int, seed: int, first_row: int) -> Tensor:
        return self.allowed(self._without_keys(sample_rows(self.members, rows, seed, first_row)))

    def posterior(self, values: Tensor, steps: int) -> Tensor:
        """[2, members, rows, latents] means and stds."""
        x = encode(self.transform, values)
        each = [torch.stack(latent_moments(member, x, steps)) for member in self.members]
        return _finite(torch.stack(each, dim=1))

    def sampled_posterior(self, values: Tensor, sampling: Sampling) -> dict[str, Tensor]:
        """[members, rows, ...] by name, from Metropolis-Hastings."""
        x = encode(self.transform, values)
        each = [sampled_posterior(member, x, sampling) for member in self.members]
        for results in each:
            _finite(results["mean"])
        return {name: torch.stack([results[name] for results in each]) for name in each[0]}

    def log_likelihood(self, values: Tensor) -> Tensor:
        x = encode(self.transform, values)
        exact = encode(self.transform, values, clipped=False)
        each = torch.stack([log_density(member, x, exact) for member in self.members]).double()
        top = each.amax(0)
        log_slope = self.transform.log_slope(values[:, : self.transform.columns])
        return _finite(top + (each - top).exp().mean(0).log() + log_slope)

    def _expectations(self, x: Tensor, hashes: Tensor) -> Tensor:
        if self.amortised:
            return self.amortised.expectations(x, hashes)
        return expectations(self.members, x, hashes)

    def _latent_draws(self, known: Tensor, hashes: Tensor, draws: range, seed: int, first_row: int) -> Tensor:
        """[draws, rows, columns], with the members taking turns."""
        x, residual_std, turn = encode(self.transform, known), self._residual_std(), len(self.members)
        cells = known.new_empty(len(draws), *known.shape)
        wanted = (known.isnan() & self.regressions.latent_draws).any(1).nonzero()[:, 0]

        def draw_from(first: int) -> None:
            own, member = range(first, draws.stop, turn), self.members[first % turn]
            each = draw_cells(member, x, hashes, wanted, own, seed, first_row, residual_std)
            for draw, drawn in zip(own, each, strict=True):
                cells[draw - draws.start] = drawn

        in_parallel(draw_from, draws[:turn])
        return cells

    def allowed(self, cells: Tensor) -> Tensor:
        """As `_checked`. Where training saw only values above 0, the least of them takes the place of a 0."""
        if not self.regressions.blocks:
            return self._checked(cells)
        transform, numeric = self.transform, slice(self.transform.columns)
        cells[:, numeric] = transform.bound(cells[:, numeric])
        cells, least = self._checked(cells), transform.least_positive
        if not least.isnan().all() and (at_zero := (cells[:, numeric] == 0) & ~least.isnan()).any():
            cells[:, numeric] = least.where(at_zero, cells[:, numeric])
            return self.schema.snap(cells, self.transform.bounds)
        return cells

    def _residual_std(self) -> Tensor:
        """Each numeric column's held-out error or, where it had no cell to spare, its whole spread."""
        errors = torch.tensor(self.history["held_out_rmse"][self.schema.numeric], device=self.device)
        return errors.where(~errors.isnan(), self.transform.spread)

    def _checked(self, cells: Tensor) -> Tensor:
        """With integers made whole. Only a key, or a column that was empty in training, may be missing."""
        if not cells.sum().isfinite():
            numbers, codes = cells.tensor_split([self.transform.columns], dim=1)
            is_modelled = ~self.transform.centre.isnan()
            is_modelled[self.schema.keys] = False
            _finite(numbers[:, is_modelled])
            _finite(codes)
        return self.schema.snap(cells, self.transform.bounds)


def _rows_with(flags: Tensor) -> Tensor:
    """The places of the rows that have any. On its device, each form is at least twice as fast."""
    return (flags.sum(1) if flags.is_cpu else flags.any(1)).nonzero()[:, 0]


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise diverged()
    return values
