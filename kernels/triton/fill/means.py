"""The kernels that turn the bank's answers and the modes into the latent model's expectation of each row."""

from typing import NamedTuple

import triton
import triton.language as tl

from ... import decoder, reference
from ..lists import append, listed
from ..quadrature import curve_mean
from .tables import (
    INF,
    ROWS,
    STRIP,
    clamp,
    count_in_row,
    is_finite,
    lerp,
    load_logits,
    read_table,
    softmax_scale,
)

MAX_RAW_STD, HALF_LOG_2PI = tl.constexpr(decoder.MAX_RAW_STD), tl.constexpr(reference.HALF_LOG_2PI)


class Units(NamedTuple):
    """By numeric column."""

    centre: tl.tensor  # NaN for an empty column or a key, of which the model says nothing
    scale: tl.tensor  # of the curve
    unit: tl.tensor  # of the bank's values
    least: tl.tensor
    most: tl.tensor


class _Answers(NamedTuple):
    """Pointers to the first member's, for a tile's rows [ROWS, 1]. The next member's are `stride` rows on."""

    found: tl.tensor
    log_mass: tl.tensor
    concentration: tl.tensor
    log_entries: tl.tensor
    exact: tl.tensor  # the rows' counts of exact numbers
    active: tl.tensor
    stride: tl.tensor
    has_bank: tl.tensor
    is_amortised: tl.tensor


_UNITS = tl.constexpr(len(Units._fields))


@triton.jit(do_not_specialize=["log_mass", "concentration", "count", "refined_count"])
def choose_refined(
    log_mass: tl.tensor,  # [rows], as is the next
    concentration: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    refined_places: tl.tensor,  # gets those of the listed rows for which the bank is too coarse
    refined_count: tl.tensor,
) -> None:
    row, active = listed(places, count, tl.program_id(0), ROWS)
    weight = refinement_weight(
        tl.load(log_mass + row, active, 0.0), tl.load(concentration + row, active, 0.0)
    )
    append(refined_places, refined_count, row, active & (weight != 0))


@triton.jit(
    do_not_specialize=[
        *("found", "count", "unusual_count", "stride", "members", "numeric", "categoricals", "width"),
        *("has_bank", "is_amortised"),
    ]
)
def average_members(
    outputs: tl.tensor,  # [members, stride, width + numeric] of the decoder at the modes
    found: tl.tensor,  # [members, stride] the log-likelihood there if amortised, or else the log evidence
    bank_means: tl.tensor,  # [members, stride, width]
    log_mass: tl.tensor,  # [members, stride], as is the next
    concentration: tl.tensor,
    tallies: tl.tensor,  # from `encode_rows`
    log_entries: tl.tensor,  # [members] of their banks
    floors: tl.tensor,  # [members, numeric] of their stds
    table: tl.tensor,  # of `Units`
    curves: tl.tensor,  # as `curve_means` takes them
    first_classes: tl.tensor,  # [categoricals + 1] in an expectation
    places: tl.tensor,
    count: tl.tensor,
    expectation: tl.tensor,  # float64 [rows, width]
    is_left: tl.tensor,  # [rows] set where inference diverged
    unusual_places: tl.tensor,  # if amortised, gets the rows that it does not suit
    unusual_count: tl.tensor,
    stride: tl.int64,
    members: tl.int32,
    numeric: tl.int32,
    categoricals: tl.int32,
    width: tl.int32,
    has_bank: tl.int32,
    is_amortised: tl.int32,
    least_cells: tl.float32,
    least_fit: tl.float32,
    FAR_WORSE: tl.constexpr,
) -> None:
    if tl.program_id(0) * ROWS >= tl.load(count):
        return
    flat_row, flat_active = listed(places, count, tl.program_id(0), ROWS)
    row, active = flat_row[:, None], flat_active[:, None]
    exact = tl.load(tallies + 2 * row + 1, active, 0.0)
    answers = _Answers(
        found + row,
        log_mass + row,
        concentration + row,
        log_entries,
        exact,
        active,
        stride,
        has_bank,
        is_amortised,
    )
    best, worst = tl.full((ROWS, 1), -INF, tl.float32), tl.full((ROWS, 1), INF, tl.float32)
    for member in range(members):
        evidence = _weight_and_evidence(answers, member)[1]
        best = tl.maximum(best, evidence)
        worst = tl.minimum(worst, evidence, propagate_nan=tl.PropagateNan.ALL)
    mass = tl.zeros((ROWS, 1), tl.float64)
    for member in range(members):
        mass += _odds(_weight_and_evidence(answers, member)[1], best, members, FAR_WORSE)

    faults = tl.zeros((ROWS,), tl.int32)
    for first in range(0, numeric, STRIP):
        column = first + tl.arange(0, STRIP)[None, :]
        own, exists = Units(*read_table(table, column, numeric, _UNITS)), active & (column < numeric)
        inside, total = tl.minimum(column, numeric - 1), tl.zeros((ROWS, STRIP), tl.float64)
        for member in range(members):
            weight, evidence = _weight_and_evidence(answers, member)
            line, is_refined = member * stride + row, exists & (weight != 0)
            decoded = outputs + line * (width + numeric) + column
            raw = clamp(tl.load(decoded + width, is_refined, 0.0), -INF, MAX_RAW_STD)
            std = tl.load(floors + member * numeric + inside) + tl.exp(raw)
            ratio = curve_mean(curves + inside, numeric, tl.load(decoded, is_refined, 0.0), std)
            refined = clamp(own.centre + ratio.to(tl.float64) * own.scale, own.least, own.most)
            in_bank = tl.load(bank_means + line * width + column, exists & (has_bank != 0), 0.0)
            mean = lerp(own.centre + own.unit * in_bank.to(tl.float64), refined, weight.to(tl.float64))
            # About the centre, so that a constant column stays exact.
            share = _odds(evidence, best, members, FAR_WORSE) / mass
            total += tl.where(members == 1, mean, share * (mean - own.centre))
        total = tl.where(members == 1, total, own.centre + total)
        tl.store(expectation + row * width + column, total, exists)
        faults += count_in_row(exists & (own.centre == own.centre) & ~is_finite(total))

    for categorical in range(categoricals):
        start = tl.load(first_classes + categorical).to(tl.int32)
        classes = tl.load(first_classes + categorical + 1).to(tl.int32) - start
        for member in range(members):
            weight, evidence = _weight_and_evidence(answers, member)
            line, has_mode = member * stride + row, active & (weight != 0)
            logits = outputs + line * (width + numeric) + start
            top, odds = softmax_scale(logits, classes, has_mode)
            share = _odds(evidence, best, members, FAR_WORSE) / mass
            for first in range(0, classes, STRIP):
                label = first + tl.arange(0, STRIP)[None, :]
                at, exists = expectation + row * width + start + label, active & (label < classes)
                refined = (tl.exp(load_logits(logits, label, classes, has_mode) - top) / odds).to(tl.float64)
                in_bank = tl.load(bank_means + line * width + start + label, exists & (has_bank != 0), 0.0)
                mean = lerp(in_bank.to(tl.float64), refined, weight.to(tl.float64))
                total = tl.load(at, exists & (member > 0), 0.0) + share * mean
                tl.store(at, total, exists)
                faults += count_in_row(exists & ~is_finite(total))
            tl.debug_barrier()  # the next member adds to these

    cells = tl.load(tallies + 2 * flat_row, flat_active, 0.0)
    fit = tl.reshape(worst, (ROWS,)) / tl.maximum(cells, 1.0)
    is_usual = ((fit >= least_fit) & (cells >= least_cells)) | (is_amortised == 0)
    tl.store(is_left + flat_row, 1, flat_active & is_usual & (faults > 0))
    append(unusual_places, unusual_count, flat_row, flat_active & ~is_usual)


@triton.jit
def refinement_weight(log_mass: tl.tensor, concentration: tl.tensor) -> tl.tensor:
    """As in model/bank.py: 0 from 30 effective entries, and 1 at one."""
    share = concentration / (concentration + 0.1)
    return tl.where(log_mass > -INF, clamp((share - 0.25) / (1 / 1.1 - 0.25), 0.0, 1.0), 1.0)


@triton.jit
def _weight_and_evidence(answers: _Answers, member: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[ROWS, 1] the weight of a member's mode against its bank, and how well the member explains the row."""
    at, attended = member * answers.stride, answers.active & (answers.has_bank != 0)
    log_mass = tl.load(answers.log_mass + at, attended, -INF)
    weight = refinement_weight(log_mass, tl.load(answers.concentration + at, attended, 1.0))
    found = tl.load(answers.found + at, answers.active & ((weight != 0) | (answers.is_amortised != 0)), -INF)
    in_bank = log_mass - tl.load(answers.log_entries + member) - HALF_LOG_2PI * answers.exact
    larger = tl.maximum(in_bank, found, propagate_nan=tl.PropagateNan.ALL)
    return weight, tl.where(answers.is_amortised != 0, found, larger)


@triton.jit
def _odds(evidence: tl.tensor, best: tl.tensor, members: tl.tensor, FAR_WORSE: tl.constexpr) -> tl.tensor:
    """Members count alike, but for one that explains a row far worse than the best."""
    behind = clamp(evidence - best + FAR_WORSE, -INF, 0.0)
    return tl.exp(tl.where(members == 1, 0.0, behind).to(tl.float64))
