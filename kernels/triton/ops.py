"""The ops in Triton: outputs, tiles and grids for the kernels in the modules beside this one."""

import math
from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from ..interrupts import stop_if_asked
from ..latent_rule import LatentRule
from ..latents import Latents
from ..ops import Likelihood, Ops
from ..philox import Stream
from ..torch_ops.bank import Attention, Entries
from ..torch_ops.cells import INPUTS
from ..torch_ops.conditional import Conditional, Extra
from ..torch_ops.networks import NetworkData
from ..torch_ops.trees import Splits, no_splits
from . import bank as triton_bank
from . import cells as triton_cells
from . import condition as triton_condition
from . import launching, maths
from . import networks as triton_networks
from . import pointwise as triton_kernels
from . import quadrature as triton_quadrature
from . import trees as triton_trees
from .lists import RowList

INTERPRETED = bool(maths.INTERPRETED)

# A thread takes four elements of a tile: one 16-byte access, or one Philox block. Given more, Triton lays
# out the mask's bytes differently from the floats, and converts between them through shared memory.
CELLS_PER_TILE, LATENTS_PER_TILE = 1024, 512
ELEMENTS_PER_WARP = 4 * 32

# The bank's tile of scores, and the most features, value columns and picks that a program holds at once.
# With chunks of 64 entries, the product with the values spills registers.
BANK_ROWS, BANK_CHUNK, BANK_WARPS = 64, 32, 8
BANK_DEPTH, BANK_STRIP, BANK_PICKS = 32, 64, 64

# The elements in a tile of `condition`, and the most in one launch's scratch or temporary factor (256 MiB).
CONDITION_TILE, CONDITION_WARPS, CONDITION_CELLS = 1024, 8, 1 << 25

# The examples that a network learns from at once, and the widest design whose weights stay in registers.
TRAIN_ROWS, TRAIN_DESIGN, TRAIN_WARPS = 32, 32, 8
# The cells and the inputs that a program of `run_network` takes at once.
RUN_ROWS, RUN_STRIP, RUN_WARPS = 128, 16, 4

# A thread of `run_trees` takes one cell.
TREE_CELLS, TREE_WARPS = 128, 4
# The cells of a node that are tried at once.
GROW_CELLS, GROW_WARPS = 256, 8

INPUT_CELLS, CURVE_CELLS = 64, 256  # in a program


class TritonOps(Ops):
    name = "triton"

    def runs_on(self, device: torch.device) -> bool:
        return torch.cuda.is_available() if device.type == "cuda" else device.type == "cpu" and INTERPRETED

    def masked_gaussian(
        self,
        x: Tensor,
        mask: Tensor | None,
        rows: Tensor | None,
        mean: Tensor,
        log_std: Tensor,
        weights: Tensor | None,
    ) -> Likelihood:
        samples, batch, columns = mean.shape
        per_cell = log_std.ndim == 3
        tiles, tile_rows, width = _tiling(batch, columns, CELLS_PER_TILE)
        strips, parts = triton.cdiv(columns, width), self.parts(tiles * samples)
        log_lik, d_mean, d_log_std = mean.new_empty(strips, samples, batch), None, None
        if weights is not None:
            d_mean = mean.new_empty(mean.shape)
            d_log_std = mean.new_empty(mean.shape if per_cell else (parts, columns))
        launching.launch(
            triton_kernels.masked_gaussian,
            parts * strips,
            CELLS_PER_TILE // ELEMENTS_PER_WARP,
            *(x, mask, rows, mean, log_std, weights, log_lik, d_mean, d_log_std),
            *(batch, samples, per_cell, columns, tile_rows, width),
        )
        if d_log_std is not None and not per_cell:
            d_log_std = d_log_std.sum(0)
        return Likelihood(log_lik[0] if strips == 1 else log_lik.sum(0), d_mean, d_log_std)

    def parts(self, jobs: int) -> int:
        """How many programs share a strip of columns, each summing its own per-column gradient."""
        # Enough to fill a card, and several waves once the partial sums are cheap beside the batch.
        # The card has no say, so the order of the sum is the same on all of them.
        return max(min(jobs, 1024), min(jobs // 8, 8192))

    def reparameterize(
        self, latents: Latents, rows: Tensor | None, samples: int, stream: Stream
    ) -> tuple[Tensor, Tensor]:
        table = latents.table
        batch, size = len(table if rows is None else rows), table.shape[-1]
        tiles, tile_rows, width = _tiling(batch, size, LATENTS_PER_TILE)
        z, log_ratio = table.new_empty(samples, batch, size), table.new_empty(samples, batch)
        launching.launch(
            triton_kernels.reparameterize,
            tiles * samples,
            LATENTS_PER_TILE // ELEMENTS_PER_WARP,
            *(table, latents.steps, rows, z, log_ratio, batch, samples),
            *_stream_arguments(stream),
            *(size, tile_rows, width),
        )
        return z, log_ratio

    def latent_adam(
        self,
        latents: Latents,
        rows: Tensor | None,
        dz: Tensor,
        weights: Tensor | None,
        stream: Stream,
        rule: LatentRule,
    ) -> None:
        samples, batch, size = dz.shape
        tiles, tile_rows, width = _tiling(batch, size, LATENTS_PER_TILE)
        launching.launch(
            triton_kernels.latent_adam,
            tiles,
            LATENTS_PER_TILE // ELEMENTS_PER_WARP,
            *(latents.table, latents.steps, rows, dz, weights, batch, samples),
            *_stream_arguments(stream),
            *_rule_arguments(rule),
            *(size, tile_rows, width),
        )

    def bank_attention(self, entries: Entries, queries: Tensor, tags: Tensor, uniforms: Tensor) -> Attention:
        rows, width = len(queries), entries.values.shape[1]
        mean, scales = queries.new_empty(rows, width), queries.new_empty(rows, 2)
        log_mass, concentration = queries.new_empty(rows), queries.new_empty(rows)
        picked = queries.new_empty(uniforms.shape, dtype=torch.int64)
        bank = TransposedBank(entries)
        bank.attend(queries, tags, mean, log_mass, concentration, scales)
        bank.pick(queries, tags, scales, uniforms, picked)
        return Attention(mean, log_mass, concentration, picked)

    def condition(self, precision: Tensor, x: Tensor, extra: Extra = None) -> Conditional:
        features, gaps = x.shape[1], x.isnan()
        cells, counts = gaps.flatten().nonzero().flatten(), gaps.sum(1)
        ends, mean, variance = counts.cumsum(0), x.clone(), x.new_zeros(x.shape)
        wanted = (
            None if extra is None else x.new_zeros(len(cells) if extra == "factor" else features, features)
        )
        for alike, size, side in _by_gaps(counts):
            cells_each = size * (features if extra == "covariance" else size)
            for rows in alike.split(max(1, CONDITION_CELLS // cells_each)):
                stop_if_asked()
                # With no factor asked for, any tensor stands in, so that one binary serves every `extra`.
                factor, factor_ends = mean if wanted is None else wanted, ends[rows]
                if extra == "covariance":
                    factor_ends = counts[rows].cumsum(0)
                    factor = x.new_zeros(int(factor_ends[-1]), features)
                tile_rows, strip, warps = condition_tiling(side)
                launching.launch(
                    triton_condition.condition,
                    triton.cdiv(len(rows), tile_rows),
                    warps,
                    *(precision, x, cells, counts, ends, mean, variance),
                    *(rows, x.new_empty(len(rows), size, size), factor, factor_ends),
                    *(len(rows), features, size, int(extra is not None), tile_rows, strip, side),
                )
                if wanted is not None and extra == "covariance":
                    wanted.addmm_(factor.T, factor)
        return Conditional(mean, variance, wanted)

    def train_networks(self, state: Tensor, data: NetworkData, rates: Tensor, steps_done: int) -> None:
        rows, design = data.examples.shape[1], data.examples.shape[2] - 2
        if design > TRAIN_DESIGN:  # wider than any that `fit` makes
            return super().train_networks(state, data, rates, steps_done)
        stop_if_asked()
        launching.launch(
            triton_networks.train_networks,
            len(state) if len(rates) else 0,
            TRAIN_WARPS,
            *(state, *data, rates, rows, design, len(rates), steps_done, TRAIN_ROWS, TRAIN_DESIGN),
        )

    def run_network(self, weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
        return self.run_networks(weights[None], inputs[None], mean, std, rows, torch.zeros_like(rows))

    def run_networks(
        self,
        weights: Tensor,
        inputs: Tensor,
        mean: Tensor,
        std: Tensor,
        rows: Tensor,
        networks: Tensor,
    ) -> Tensor:
        _, features, draws = mean.shape
        outputs, cells = mean.new_empty(2, len(rows), draws, dtype=torch.float64), len(rows) * draws
        stop_if_asked()
        launching.launch(
            triton_networks.run_network,
            triton.cdiv(cells, RUN_ROWS),
            RUN_WARPS,
            *(weights, inputs, mean, std, rows, networks, outputs),
            *(cells, draws, features, inputs.shape[1], RUN_ROWS, RUN_STRIP),
        )
        return outputs

    def gather_inputs(self, values: Tensor, inputs: Tensor, row: Tensor, feature: Tensor) -> Tensor:
        result = values.new_empty(len(row), INPUTS, dtype=torch.float32)
        tensors = (values.float(), inputs.contiguous(), row, feature, result)
        arguments = (*tensors, len(row), values.shape[1], INPUT_CELLS)
        launching.launch(triton_cells.gather_inputs, triton.cdiv(len(row), INPUT_CELLS), 4, *arguments)
        return result

    def tree_inputs(self, means: Tensor, stds: Tensor, flagged: bool) -> Tensor:
        """Laid out by input, so that neighbouring cells' walks share lines of cache. That is 10x faster."""
        result = means.new_empty((1 + flagged) * INPUTS, len(means))
        arguments = (means, stds, result, len(means), int(flagged), INPUT_CELLS)
        launching.launch(triton_cells.tree_inputs, triton.cdiv(len(means), INPUT_CELLS), 4, *arguments)
        return result.T

    def curve_means(self, curves: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        result = mean.new_empty(mean.shape)
        arguments = (curves, mean, std, result, mean.numel(), mean.shape[1], CURVE_CELLS)
        launching.launch(triton_quadrature.curve_means, triton.cdiv(mean.numel(), CURVE_CELLS), 4, *arguments)
        return result

    def grow_trees(
        self,
        inputs: Tensor,
        targets: Tensor,
        ranges: Tensor,
        chances: Tensor,
        least_cells: int,
        refines: bool,
    ) -> Splits:
        (trees, nodes, _), sizes = chances.shape, ranges[:, 1] - ranges[:, 0]
        result, starts = no_splits(trees, nodes, inputs.device), sizes.cumsum(0) - sizes
        order = (ranges[:, 0] - starts).repeat_interleave(sizes)
        if not len(order) or not nodes:
            return result
        order += torch.arange(len(order), device=order.device)
        next_order, spans = torch.empty_like(order), order.new_zeros(trees, nodes, 2)
        spans[:, 0] = torch.stack([starts, sizes], dim=1)
        inputs = inputs.contiguous()
        for depth in range(nodes.bit_length()):
            stop_if_asked()
            launching.launch(
                triton_trees.grow_level,
                trees << depth,
                GROW_WARPS,
                *(inputs, targets, chances, spans, order, next_order, *result),
                *(inputs.shape[1], nodes, 1 << depth, least_cells, int(refines)),
                *(targets.shape[1], GROW_CELLS),
            )
            order, next_order = next_order, order
        return result

    def run_trees(
        self, splits: Splits, leaves: Tensor, inputs: Tensor, first: Tensor, stop: Tensor
    ) -> Tensor:
        cells = len(inputs)
        sums = leaves.new_empty(cells)
        stop_if_asked()
        launching.launch(
            triton_trees.run_trees,
            triton.cdiv(cells, TREE_CELLS),
            TREE_WARPS,
            *(*splits, leaves, inputs, first, stop, sums),
            *(cells, *inputs.stride(), splits.inputs.shape[1], TREE_CELLS),
        )
        return sums


class TransposedBank:
    """Launches the bank's kernels, on all the rows or on those that are `chosen`."""

    def __init__(self, entries: Entries) -> None:
        self._entries, (self._count, self._features) = entries, entries.keys.shape
        # [features, entries]. With whole chunks, every load of it is aligned.
        self._keys = entries.keys.new_zeros(self._features, triton.cdiv(self._count, BANK_CHUNK) * BANK_CHUNK)
        self._keys[:, : self._count] = entries.keys.T
        self._tile = BANK_ROWS, BANK_CHUNK, _side(self._features, BANK_DEPTH)

    def attend(
        self,
        queries: Tensor,
        tags: Tensor,
        mean: Tensor,
        log_mass: Tensor,
        concentration: Tensor,
        scales: Tensor,
        chosen: RowList | None = None,
    ) -> None:
        rows, width = mean.shape
        launching.launch(
            triton_bank.attend,
            triton.cdiv(rows, BANK_ROWS),
            BANK_WARPS,
            *(queries, tags, self._keys, self._entries.tags),
            *((self._entries.values, mean) if width else (None, None)),
            *(log_mass, concentration, scales, *(chosen or (None, None))),
            *(rows, self._count, self._features, width, *self._tile, _side(width, BANK_STRIP)),
        )

    def pick(
        self,
        queries: Tensor,
        tags: Tensor,
        scales: Tensor,
        uniforms: Tensor,
        picked: Tensor,
        chosen: RowList | None = None,
    ) -> None:
        rows, picks = uniforms.shape
        run = _side(picks, BANK_PICKS)
        launching.launch(
            triton_bank.pick,
            triton.cdiv(rows, BANK_ROWS) * triton.cdiv(picks, run),
            BANK_WARPS,
            *(queries, tags, self._keys, self._entries.tags),
            *(scales, uniforms, picked, *(chosen or (None, None))),
            *(rows, self._count, picks, self._features, *self._tile, run),
        )


def _by_gaps(counts: Tensor) -> Iterator[tuple[Tensor, int, int]]:
    """The rows with up to 4 gaps, then 16, 64 and so on, with the most that they have and that limit.

    A row's own count picks its binary, so its neighbours neither change its bits nor widen its tile.
    """
    most, below, side = int(counts.max()) if len(counts) else 0, 0, 4
    while below < most:
        rows = ((counts > below) & (counts <= side)).nonzero().flatten()
        if len(rows):
            yield rows, int(counts[rows].max()), side
        below, side = side, 4 * side


def condition_tiling(side: int) -> tuple[int, int, int]:
    """How many rows' squares a tile takes, how many lines of each, and its warps.

    Every thread repeats a pivot's arithmetic, so up to 16 gaps a single warp is four times as fast as eight.
    """
    if side <= 16:
        return 32 // side, 4, 1
    return 1, max(1, CONDITION_TILE // side), CONDITION_WARPS


def _side(length: int, most: int) -> int:
    """A power of two that covers `length`, from the 16 that tl.dot needs up to `most`."""
    return min(triton.next_power_of_2(max(length, 16)), most)


def _tiling(batch: int, row_length: int, tile_size: int) -> tuple[int, int, int]:
    """How many tiles cover the batch, and a tile's rows and width. Narrow rows share a warp."""
    width = min(max(triton.next_power_of_2(row_length), 4), tile_size)
    return triton.cdiv(batch, tile_size // width), tile_size // width, width


def _stream_arguments(stream: Stream) -> tuple[int, int, int]:
    signed_key = stream.key - (stream.key >> 63 << 64)  # the same 64 bits
    return signed_key, stream.first_row, stream.row_stride


def _rule_arguments(rule: LatentRule) -> tuple[float, ...]:
    """The fields of `triton_kernels.Rule`."""
    return (
        *(int(rule.prior), int(rule.learn_std), int(rule.adam), float(rule.rate)),
        *(float(1 - beta) for beta in rule.betas),
        *(math.log(beta) if beta > 0 else -math.inf for beta in rule.betas),
        *(float(rule.epsilon), float(rule.clip)),
    )
