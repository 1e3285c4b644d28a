"""The latent model's stage of a fill on a card. inference/means.py and amortised.py define it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.transform import Transform
from ...kernels.backends import select_steps
from ...kernels.decoder import Mlp
from ...kernels.ops import Ops
from ...kernels.triton.fill import means
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.laplace import Modes, Rounds
from ...kernels.triton.lists import RowList
from ...kernels.triton.ops import TransposedBank
from ...kernels.triton.steps import TritonSteps
from ...model.member import evenly
from ..amortised import NEWTON_STEPS, Amortised, Route
from ..laplace import CONVERGED, MOST_ROUNDS, STEPS
from ..means import FAR_WORSE
from .chunk import Chunk
from .encoding import Encoded
from .features import encoder_table, query_table, write_features
from .members import CardMember, bank_of

_ALIGNED_ROWS = 4  # so that each member's answers start on 16 bytes, and all share their binaries


class _Rows(NamedTuple):
    x: Tensor  # float32 [rows, columns] in the model's units
    tallies: Tensor  # as `encode_rows` gives them
    hashes: Tensor
    queries: Tensor  # [rows, features], set for a list of rows at a time
    expectation: Tensor


class _Answers(NamedTuple):
    """Each is [members, rows or a few more, ...]."""

    outputs: Tensor  # these three are the `Modes`
    log_lik: Tensor
    log_evidence: Tensor
    bank_means: Tensor  # and these are what `attend` gives
    log_mass: Tensor
    concentration: Tensor
    scales: Tensor

    def modes(self, member: int) -> Modes:
        return Modes(self.outputs[member], self.log_lik[member], self.log_evidence[member])


class LatentMeans:
    def __init__(
        self, members: list[CardMember], amortised: Amortised | None, keys: list[int], first_classes: Tensor
    ) -> None:
        first = members[0].member
        self._members, self._amortised, self._decoder = members, amortised, first.decoder
        self._queries = query_table(first.decoder)
        self._constants = (
            first.decoder.floor.new_tensor([math.log(len(each.member.bank.z)) for each in members]),
            torch.stack([each.member.decoder.floor for each in members]),
            _units(first.transform, keys),
            first.transform._curves[0],
            first_classes,
        )
        if amortised:
            self._inputs = encoder_table(amortised.encoders[0])
            self._guesses = [_guess(first.ops, encoder.network) for encoder in amortised.encoders]
            self._small_banks = [bank_of(member) for member, _ in amortised._taking_part]

    def __call__(self, chunk: Chunk, encoded: Encoded, hashes: Tensor, expectation: Tensor) -> None:
        """Sets the `expectation` of the chosen rows."""
        x, tallies, chosen = encoded
        rows = _Rows(x, tallies, hashes, x.new_empty(chunk.rows, self._queries.shape[1]), expectation)
        answers = self._empty_answers(x)
        if self._amortised:
            chosen = self._by_encoders(self._amortised, chunk, rows, chosen, answers)
        self._by_banks(chunk, rows, chosen, answers)

    def _by_encoders(
        self, amortised: Amortised, chunk: Chunk, rows: _Rows, chosen: RowList, answers: _Answers
    ) -> RowList:
        """Returns the rows that must go the usual way after all."""
        inputs = rows.x.new_empty(chunk.rows, self._inputs.shape[1])
        write_features(chunk, rows.x, self._inputs, chosen, inputs)
        rounds = Rounds(NEWTON_STEPS, MOST_ROUNDS, CONVERGED)
        for index, guess in enumerate(self._guesses):
            self._members[index].decoder.find_modes(
                rows.x, guess(inputs), None, chosen, rounds, answers.modes(index)
            )
        if amortised.route.entries:
            write_features(chunk, rows.x, self._queries, chosen, rows.queries)
            for index, bank in enumerate(self._small_banks):
                _attend(bank, rows, chosen, answers, index)
        unusual = chunk.new_lists(1)
        self._average(chunk, rows, chosen, answers, amortised.route, unusual)
        return unusual

    def _by_banks(self, chunk: Chunk, rows: _Rows, chosen: RowList, answers: _Answers) -> None:
        write_features(chunk, rows.x, self._queries, chosen, rows.queries)
        middles, picked = evenly(rows.x, 1), rows.x.new_empty(chunk.rows, 1, dtype=torch.int64)
        rounds = Rounds(STEPS, MOST_ROUNDS, CONVERGED)
        for index, (member, decoder, bank) in enumerate(self._members):
            _attend(bank, rows, chosen, answers, index)
            refined, attention = chunk.new_lists(1), (answers.log_mass[index], answers.concentration[index])
            chunk.launch(means.choose_refined, *attention, *chosen, *refined)
            bank.pick(rows.queries, rows.hashes, answers.scales[index], middles, picked, refined)
            starts = member.bank.z.contiguous()
            decoder.find_modes(rows.x, starts, picked, refined, rounds, answers.modes(index))
        self._average(chunk, rows, chosen, answers, None, chosen)  # no row is unusual, so none is appended

    def _average(
        self,
        chunk: Chunk,
        rows: _Rows,
        chosen: RowList,
        answers: _Answers,
        route: Route | None,
        unusual: RowList,
    ) -> None:
        decoder, found = self._decoder, answers.log_lik if route else answers.log_evidence
        members, has_bank = (route.members, route.entries > 0) if route else (len(self._members), True)
        limits = (float(route.least_cells), float(route.least_fit)) if route else (0.0, 0.0)
        chunk.launch(
            means.average_members,
            *(answers.outputs, found, answers.bank_means, answers.log_mass, answers.concentration),
            *(rows.tallies, *self._constants, *chosen, rows.expectation, chunk.is_left, *unusual),
            *(found.shape[1], members, decoder.columns, len(decoder.classes), rows.expectation.shape[1]),
            *(int(has_bank), int(route is not None), *limits, FAR_WORSE),
        )

    def _empty_answers(self, x: Tensor) -> _Answers:
        decoder, rows = self._decoder, len(x) + -len(x) % _ALIGNED_ROWS
        shapes = (decoder.outputs,), (), (), (decoder.columns + decoder.logits,), (), (), (2,)
        return _Answers._make(x.new_empty(len(self._members), rows, *shape) for shape in shapes)


def _guess(ops: Ops, network: Mlp) -> Callable[[Tensor], Tensor]:
    """From an encoder's inputs to the rows' starts."""
    steps = select_steps(ops, network)
    kernels = steps.for_fills("decode", network) if isinstance(steps, TritonSteps) else None

    def guess(inputs: Tensor) -> Tensor:
        if kernels is None:  # too many inputs for a tile
            return network.network(inputs, network.weights)
        kernels.decode(inputs, None, starts := inputs.new_empty(len(inputs), network.outputs), None)
        return starts

    return guess


def _attend(bank: TransposedBank, rows: _Rows, chosen: RowList, answers: _Answers, member: int) -> None:
    results = answers.bank_means, answers.log_mass, answers.concentration, answers.scales
    mean, log_mass, concentration, scales = (each[member] for each in results)
    bank.attend(rows.queries, rows.hashes, mean, log_mass, concentration, scales, chosen)


def _units(transform: Transform, keys: list[int]) -> Tensor:
    centre, (least, most) = transform.centre.clone(), transform._curves[1]
    centre[keys] = math.nan
    return table_of(means.Units(centre, transform.scale, transform.scale / transform.gain, least, most))
