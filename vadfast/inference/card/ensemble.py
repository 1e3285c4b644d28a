"""Queues the stages of a fill or a draw on a card, and then waits once to learn which rows they left out."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.triton.lists import RowList
from ...lookups.lookup import Lookups
from ...model.bank import no_hashes
from ...regressions.stage import Regressions
from ...rules.solver import Solver
from ..amortised import Amortised
from .blending import Blending
from .draws import LatentDraws
from .encoding import Encoding
from .guesses import Guesses
from .lookups import LookupStages
from .means import LatentMeans
from .members import CardMember
from .noise import Noise
from .rules import Problem, RuleStages
from .sweep import Sweeps
from .unfamiliar import Copies, UnfamiliarStages, usual_slots

# The definitions in torch. They take rows and hashes, and the second also draws, seeds and the first row.
Fill = Callable[[Tensor, Tensor | None], Tensor]
Draws = Callable[[Tensor, Tensor, range, tuple[int, int], int], Iterator[tuple[int, Tensor]]]

_DRAWN_CELLS = 1 << 27  # between two waits


class CardEnsemble:
    """A model's tables on the card. Making them waits for it many times, so they are kept.

    The kernels leave out a row that diverges. A fill also leaves out one that is wide and mostly empty. Under
    rules, both leave out one that they cannot solve.
    """

    def __init__(
        self,
        members: list[CardMember],
        amortised: Amortised | None,
        regressions: Regressions,
        lookups: Lookups,
    ) -> None:
        self._members, self._amortised, self._regressions = members, amortised, regressions
        self._transform = members[0].member.transform
        starts = list(
            accumulate(regressions.schema.classes, initial=self._transform.columns)
        )  # in an expectation
        self._first_classes, self._width = torch.tensor(starts, device=regressions.device), starts[-1]
        self._lookups = LookupStages(lookups, regressions)
        self._guesses = Guesses(self._transform, regressions, self._first_classes)
        self._unfamiliar = UnfamiliarStages(regressions, self._guesses)

    @cached_property
    def _fill_stages(self) -> tuple[Encoding, LatentMeans, Blending]:
        regressions = self._regressions
        blending = Blending(regressions, self._first_classes)
        return (
            Encoding(self._transform, regressions, regressions.latent_means, blending.most_gaps),
            LatentMeans(self._members, self._amortised, regressions.schema.keys, self._first_classes),
            blending,
        )

    @cached_property
    def _draw_stages(self) -> tuple[Encoding, LatentDraws, Sweeps]:
        regressions = self._regressions
        return (
            Encoding(self._transform, regressions, regressions.latent_draws, len(regressions.starts)),
            LatentDraws(self._members, regressions.schema.keys, self._first_classes),
            Sweeps(regressions),
        )

    def rule_stages(self, solver: Solver) -> RuleStages:
        return RuleStages(solver, self._lookups, self._first_classes)

    def fill(
        self,
        values: Tensor,
        hashes: Tensor | None,
        in_torch: Fill,
        rules: RuleStages | None = None,
        slots: int = 0,
    ) -> Tensor:
        """As `in_torch`, which gets the rows that the kernels leave out. It must keep any `rules` too.

        If there are more unfamiliar rows than usual, it starts again with `slots` for them all.
        """
        slots = slots or usual_slots(len(values))
        filled, copies, left = self._queue_fill(values, hashes, rules, slots)
        *counts, unfamiliar = torch.cat([left.length, copies.count]).tolist()
        if unfamiliar > slots:
            del filled, copies, left
            return self.fill(values, hashes, in_torch, rules, unfamiliar)
        if any(counts):
            rows = _rows_in(left.places, counts, copies)
            filled[rows] = in_torch(values[rows], hashes if hashes is None else hashes[rows])
        return filled[: len(values)]

    def _queue_fill(
        self, values: Tensor, hashes: Tensor | None, rules: RuleStages | None, slots: int
    ) -> tuple[Tensor, Copies, RowList]:
        """The chunk's filled rows, and lists of those that are left out."""
        encode, expect, blend = self._fill_stages
        problem, copies = self._start(values, rules, slots)
        chunk = copies.chunk
        expectation = values.new_empty(chunk.rows, self._width)  # set only as far as the gaps need it
        if encoded := encode(chunk):
            own = no_hashes(chunk.values) if hashes is None else copies.of(hashes)
            expect(chunk, encoded, own, expectation)
        del encoded  # whose memory the next stage can use
        blend(chunk, expectation)
        chances = problem.before_votes(expectation) if problem else None
        self._lookups.vote(chunk, expectation)
        filled, left = torch.empty_like(chunk.values), chunk.new_lists(2 if problem else 1)
        self._guesses(chunk, expectation, filled, left.take(0), is_drawn=False)
        copies.fall_back(filled, None)
        if problem:
            problem.solve(chunk, filled, chances, left.take(1))
        return filled, copies, left

    def draws(
        self,
        values: Tensor,
        hashes: Tensor,
        numbers: range,
        seeds: tuple[int, int],
        first_row: int,
        in_torch: Draws,
        rules: RuleStages | None = None,
        slots: int = 0,
    ) -> Iterator[tuple[int, Tensor]]:
        """Likewise. It waits once for as many draws as it holds at a time."""
        encode, draw_latent, sweep = self._draw_stages
        slots = slots or usual_slots(len(values))
        problem, copies = self._start(values, rules, slots)
        chunk, own_hashes = copies.chunk, copies.of(hashes)
        noise = Noise(self._regressions.ops, seeds[1], first_row, len(values), copies.origins)
        encoded, held = encode(chunk), chunk.values.numel() + (problem.cells if problem else 0)
        at_once, lists = max(_DRAWN_CELLS // held, len(self._members)), 2 if problem else 1
        for draws in (numbers[first : first + at_once] for first in range(0, len(numbers), at_once)):
            cells, left = chunk.values.repeat(len(draws), 1, 1), chunk.new_lists(lists * len(draws))
            if encoded:
                draw_latent(chunk, encoded, own_hashes, cells, draws, noise)
            truncation = problem.truncation(draws, seeds[1], first_row, slots) if problem else None
            sweep(chunk, cells, draws, seeds[0], noise, truncation)
            drawn = torch.empty_like(cells)
            for index, draw in enumerate(draws):
                self._guesses(chunk, cells[index], drawn[index], left.take(lists * index), is_drawn=True)
                copies.fall_back(drawn[index], noise.uniform("trust", draw, 1))
                if problem:
                    problem.solve(chunk, drawn[index], None, left.take(lists * index + 1))
            *counts, unfamiliar = torch.cat([left.length, copies.count]).tolist()
            if unfamiliar > slots:  # which the first wait shows
                del cells, drawn, truncation, problem, copies, chunk, encoded, noise, left
                yield from self.draws(values, hashes, numbers, seeds, first_row, in_torch, rules, unfamiliar)
                return
            if any(counts):
                rows = _rows_in(left.places, counts, copies)
                # Noise is keyed by position, so the rows between stay in place, with no gaps.
                start, stop = int(rows[0]), int(rows[-1]) + 1
                given = values[start:stop].nan_to_num().index_copy_(0, rows - start, values[rows])
                for draw, own in in_torch(given, hashes[start:stop], draws, seeds, first_row + start):
                    # Only the draw's own rows, so that it does not depend on the other draws.
                    index = draw - draws.start
                    its = slice(lists * index, lists * (index + 1))
                    rows = _rows_in(left.places[its], counts[its], copies)
                    drawn[index, rows] = own[rows - start]
            yield from zip(draws, drawn[:, : len(values)], strict=True)

    def _start(self, values: Tensor, rules: RuleStages | None, slots: int) -> tuple[Problem | None, Copies]:
        problem = Problem(rules, values) if rules else None
        known = self._lookups.fill(problem.known if problem else values)
        return problem, Copies(self._unfamiliar, known, slots)


def _rows_in(places: Tensor, counts: list[int], copies: Copies) -> Tensor:
    """int64 those in any of some lists, rising. A copy stands for its original."""
    listed = torch.cat([each[:count] for each, count in zip(places, counts, strict=True)])
    return copies.origins[listed.long()].unique()
