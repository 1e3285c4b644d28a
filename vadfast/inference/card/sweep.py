"""The regressions' stage of a draw on a card. `Regressions.sweep` defines it."""

from dataclasses import fields, replace
from typing import TypeVar

import torch
import triton
from torch import Tensor
from torch.nn import functional

from ...kernels.randomness import generator
from ...kernels.torch_ops.cells import INPUTS
from ...kernels.triton import launching
from ...kernels.triton.fill import sweep as kernels
from ...kernels.triton.fill.drawing import PREDICTED_LINES, Drawing, Limits, Sweeping
from ...kernels.triton.fill.prediction import CELL_WARPS, CELLS
from ...kernels.triton.fill.residuals import Donors
from ...kernels.triton.fill.tables import MOST_REGISTERS, table_of
from ...regressions import block as blocks
from ...regressions import donors, mending, rounding, sweep
from ...regressions.block import Block
from ...regressions.linear.coefficients import CoefficientDraws, ObservedRows
from ...regressions.linear.normal import Normal
from ...regressions.stage import Regressions
from .chunk import Chunk
from .conditioning import Conditioner
from .noise import Noise
from .predictors import compiled_in, predictors_of
from .rules import Truncation

_Part = TypeVar("_Part", Normal, ObservedRows)

_FACTOR_CELLS = 1 << 27  # at once
_PROGRAMS_PER_PROCESSOR = 16  # several times what one holds
_NO_RULES = None, None, None, None, 0, 0, 0  # in place of `Truncation.arguments`


class Sweeps:
    def __init__(self, regressions: Regressions) -> None:
        self._blocks = []
        is_done = torch.zeros_like(regressions.latent_draws)
        for block in regressions.blocks:
            self._blocks.append(_BlockSweep(block, is_done[block.features.column], regressions.starts))
            is_done[block.features.column[block.is_own]] = True

    def __call__(
        self,
        chunk: Chunk,
        cells: Tensor,
        draws: range,
        seed: int,
        noise: Noise,
        truncation: Truncation | None,
    ) -> None:
        """Completes `cells` [draws, rows, columns]. The `seed` is that of the coefficients."""
        chances = torch.stack([noise.uniform("sweep", draw, chunk.columns + 1) for draw in draws])
        for index, block in enumerate(self._blocks):
            block(chunk, cells, chances, block.parameters(seed, index, draws), truncation)


class _BlockSweep:
    """`is_done` [features] marks those that earlier blocks draw."""

    def __init__(self, block: Block, is_done: Tensor, starts: Tensor) -> None:
        features, order = block.features, _order(block, is_done)
        self._block, self._swept = block, int((block.is_own | is_done).sum())
        self._condition = Conditioner(block, order, block.is_own)
        self._predictors = predictors_of(block, order, starts, drawing=True)
        self._sweeping = _sweeping(block, order, self._condition.readings, self._predictors.inputs)
        own = block.donors
        self._donors = Donors._make(
            each.contiguous() for each in (*own.splits, own.counts, own._starts, own.residuals)
        )
        widest = max(span.stop - span.start for span in features.spans)
        self._lines = 2 * len(features) + PREDICTED_LINES.value * widest  # of a workspace
        self._device, self._order = order.device, order.cpu()
        self._normal, self._observed = _on_host(block.normal), _on_host(block.observed)

    def parameters(self, seed: int, index: int, draws: range) -> tuple[Tensor, Tensor]:
        """Each draw's departures from the fitted regressions, and the seeds of its keys' errors.

        They are worked out on the host, which has their random numbers, and sent without a wait.
        """
        randoms = [generator(seed, f"coefficients {index}", draw) for draw in draws]
        coefficients, order = CoefficientDraws(self._normal, self._observed, randoms), self._order
        # On the centred features. One product for all the draws could round each by how many there are.
        each = [own.contiguous() @ coefficients._whiten.T for own in coefficients._slopes.unbind(1)]
        slopes = torch.stack(each, dim=1)[:, :, order]
        scalars = torch.stack([coefficients._intercepts, coefficients.factors], dim=2)
        parameters = torch.cat([slopes, scalars], dim=2)[order].transpose(0, 1)
        seeds = torch.tensor([int(random.integers(2**62)) for random in randoms], device="cpu")
        return launching.upload(parameters, self._device), launching.upload(seeds, self._device)

    def __call__(
        self,
        chunk: Chunk,
        cells: Tensor,
        chances: Tensor,
        parameters: tuple[Tensor, Tensor],
        truncation: Truncation | None,
    ) -> None:
        features, draws = len(self._order), len(cells)
        step = max(_FACTOR_CELLS // features**2, 1)
        for rows in (slice(first, first + step) for first in range(0, chunk.rows, step)):
            part = chunk.part(rows)
            found = self._condition(part, wants_factor=True)
            most = _PROGRAMS_PER_PROCESSOR * launching.processors(cells.device)
            programs = min(triton.cdiv(part.rows, CELLS.value) * draws, most)
            launching.launch(
                kernels.sweep_rows,
                programs,
                CELL_WARPS,
                *(cells[:, rows], chances[:, rows], part.is_left),
                *(found.x, found.variance, found.factor, found.gaps, found.gap_counts),
                *(*parameters, self._predictors, self._sweeping, self._donors),
                cells.new_empty(programs, self._lines, CELLS.value),
                chances.new_empty(programs, 2 * INPUTS, CELLS.value),
                *(draws, chunk.rows, part.rows, chunk.columns, features, self._swept),
                *(len(self._block.keys.columns), self._lines, self._donors.splits.shape[1].bit_length()),
                *(truncation.arguments(rows, programs) if truncation else _NO_RULES),
                *(truncation is not None, *compiled_in(self._block), donors.TREES, donors.STEPS),
                num_stages=1,
                maxnreg=MOST_REGISTERS,
            )


def _on_host(part: _Part) -> _Part:
    return replace(part, **{field.name: getattr(part, field.name).cpu() for field in fields(part)})


def _order(block: Block, is_done: Tensor) -> Tensor:
    """As in `Sweep`. A column's features have the same turn and weight, so they stay together."""
    features = block.features
    firsts = torch.tensor(features.firsts, device=is_done.device)[features.owner]
    turn = torch.where(block.is_own, block.turn, 2 * len(features)).masked_fill(is_done, -1)
    order = torch.arange(len(features), device=is_done.device)
    latent_share = block.weights.latent_draws[firsts]
    for key in (~block.is_drawn, features.owner, -latent_share, ~features.is_class, turn):
        order = order[key[order].argsort(stable=True)]
    return order


def _sweeping(block: Block, order: Tensor, readings: Tensor, inputs: Tensor) -> Sweeping:
    """`inputs` are already in the sweep's order."""
    limits = Limits(
        latent_noise=blocks.LATENT_NOISE,
        exact_noise=blocks.EXACT_NOISE,
        most_factor=mending.MOST_FACTOR,
        most_term=mending.MOST_TERM,
        correction_scale=mending.CORRECTION_SCALE,
        least_chance=mending.LEAST_CHANCE,
        furthest=rounding.FURTHEST,
        most_surprise=sweep.MOST_SURPRISE,
    )
    factors = torch.stack([_padded(inputs[:, side]) for side in mending.PAIRS], dim=1)
    slopes = block.slopes[order].mT.split([mending.PRODUCTS, INPUTS, 2], dim=2)
    tensors = factors, torch.stack([_padded(each) for each in slopes], dim=2), block.rounding.levels.T
    tables = readings, _drawings(block, order), readings.new_tensor(limits)
    return Sweeping._make(each.contiguous() for each in (*tables, *tensors))


def _padded(terms: Tensor) -> Tensor:
    return functional.pad(terms, (0, INPUTS - terms.shape[-1]))


def _drawings(block: Block, order: Tensor) -> Tensor:
    features, counts = block.features, block.rounding.counts
    sizes = features.owner[order].unique_consecutive(return_counts=True)[1]
    table = Drawing(
        number=torch.arange(len(order), device=order.device),
        stop=sizes.cumsum(0).repeat_interleave(sizes)[order.argsort()],
        is_class=features.is_class,
        label=features.limits[1].where(features.is_two_valued, features.level),
        last_label=features.limits[0].where(features.is_two_valued, features.base),
        spread=block.donors.spread,
        reach=block.donors.reach,
        first_tree=block.donors.firsts,
        first_level=counts.cumsum(0) - counts,
        levels=counts,
    )
    return table_of(table)[:, order]
