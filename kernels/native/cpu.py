"""The threaded SIMD kernels of csrc/cpu."""

from typing import Any

import torch
from torch import Tensor

from ..decoder import Decoder
from ..gauss_newton import Mode, empty_mode
from ..interrupts import per_call, pieces
from ..latent_rule import LatentRule
from ..steps import DecoderAdam, Problem, Steps, Weighed
from ..thread_count import native_threads
from ..torch_ops.bank import Attention, Entries
from ..torch_ops.conditional import Conditional, Extra
from ..torch_ops.networks import BATCH, NetworkData
from ..torch_ops.trees import Splits, no_splits
from . import builds, conditional
from .base import NativeOps

# Starting a thread takes about as long as this many rows of a pointwise op.
_ROWS_PER_THREAD = 1024
# A thread's share of a batch, in rows x samples, below which barriers cost more than it saves.
_TILE_ROWS_PER_THREAD = 32
# Rows x samples in a full tile, and rows in the widest panel. Cutting finer would leave lanes idle.
_TILE_ROWS, _PANEL_ROWS = 128, 32
# What an entry's exponential, a cell's quadrature and a step down a tree cost, in multiply-adds.
_SOFTMAX_WORK, _CURVE_WORK, _STEP_WORK = 16, 200, 16
# What one input of a cell costs at each level of a growing tree. More targets add little to it.
_SPLIT_WORK = 4
# The multiply-adds that pay for starting a thread.
_WORK_PER_THREAD = 1 << 20


class CpuOps(NativeOps):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set = builds.chosen_instruction_set(instruction_set)

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def parts(self, batch: int) -> int:
        return _threads(batch // _ROWS_PER_THREAD)

    def launch(self, op: str, device: torch.device, **arguments: Any) -> None:
        if op == "masked_gaussian":
            threads = arguments["parts"]
        else:
            threads = self.parts(len(arguments["latents" if arguments["rows"] is None else "rows"]))
        self.call(op, threads=threads, **arguments)

    def bank_attention(self, entries: Entries, queries: Tensor, tags: Tensor, uniforms: Tensor) -> Attention:
        rows = len(queries)
        result = Attention(
            queries.new_empty(rows, entries.values.shape[1]),
            queries.new_empty(rows),
            queries.new_empty(rows),
            queries.new_empty(uniforms.shape, dtype=torch.int64),
        )
        threads = _threads(rows // 64)
        work = len(entries.keys) * (queries.shape[1] + entries.values.shape[1] + _SOFTMAX_WORK)
        by_row = {"queries": queries, "query_tags": tags, "uniforms": uniforms, **result._asdict()}
        for part in pieces(rows, work / threads, _TILE_ROWS * threads):
            self.call(
                "bank_attention",
                threads=threads,
                keys=entries.keys,
                values=entries.values,
                entry_tags=entries.tags,
                **_cut(by_row, part),
            )
        return result

    def condition(self, precision: Tensor, x: Tensor, extra: Extra = None) -> Conditional:
        mean, variance, more = conditional.condition(self.call, precision.numpy(), x.numpy(), extra)
        more_tensor = None if more is None else torch.from_numpy(more)
        return Conditional(torch.from_numpy(mean), torch.from_numpy(variance), more_tensor)

    def train_networks(self, state: Tensor, data: NetworkData, rates: Tensor, steps_done: int) -> None:
        work = 3 * BATCH * state[:, 0].numel()
        threads = _threads(min(len(state), len(rates) * work // _WORK_PER_THREAD))
        for part in pieces(len(rates), work / threads):
            steps = {"rates": rates[part], "steps_done": steps_done + part.start}
            self.call("train_networks", threads=threads, state=state, **data._asdict(), **steps)

    def run_network(self, weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
        return self.run_networks(weights, inputs, mean, std, rows, None)

    def run_networks(
        self,
        weights: Tensor,
        inputs: Tensor,
        mean: Tensor,
        std: Tensor,
        rows: Tensor,
        networks: Tensor | None,
    ) -> Tensor:
        mean, std = mean.double(), std.double()
        outputs = mean.new_empty(2, len(rows), mean.shape[2])
        work = mean.shape[2] * weights.shape[-1]
        threads = _threads(len(rows) * work // (8 * _WORK_PER_THREAD))
        shared = {"weights": weights, "inputs": inputs, "mean": mean, "std": std}
        by_row = {"rows": rows, "networks": networks, "shifts": outputs[0], "factors": outputs[1]}
        for part in pieces(len(rows), max(1, work) / threads):
            self.call("run_network", threads=threads, **shared, **_cut(by_row, part))
        return outputs

    def grow_trees(
        self,
        inputs: Tensor,
        targets: Tensor,
        ranges: Tensor,
        chances: Tensor,
        least_cells: int,
        refines: bool,
    ) -> Splits:
        trees, nodes, _ = chances.shape
        result, most = no_splits(trees, nodes, inputs.device), int(ranges.diff().max()) if trees else 0
        work = max(1, _SPLIT_WORK * most * nodes.bit_length() * inputs.shape[1])
        threads = _threads(min(trees, trees * work // (2 * _WORK_PER_THREAD)))
        shared = {"inputs": inputs, "targets": targets, "most_cells": most, "least_cells": least_cells}
        by_tree = {"ranges": ranges, "chances": chances, "splits": result[0], "thresholds": result[1]}
        for part in pieces(trees, work / threads, threads):
            self.call("grow_trees", threads=threads, refines=refines, **shared, **_cut(by_tree, part))
        return result

    def run_trees(
        self, splits: Splits, leaves: Tensor, inputs: Tensor, first: Tensor, stop: Tensor
    ) -> Tensor:
        sums, most = leaves.new_empty(len(inputs)), int((stop - first).max()) if len(inputs) else 0
        work = max(1, _STEP_WORK * most * splits.inputs.shape[1].bit_length())
        threads = _threads(len(inputs) * work // (2 * _WORK_PER_THREAD))
        shared = {"splits": splits.inputs, "thresholds": splits.thresholds, "leaves": leaves}
        by_cell = {"inputs": inputs, "first": first, "stop": stop, "sums": sums}
        for part in pieces(len(inputs), work / threads):
            self.call("run_trees", threads=threads, **shared, **_cut(by_cell, part))
        return sums

    def curve_means(self, curves: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        by_row, work = (
            {"mean": mean, "std": std, "result": torch.empty_like(mean)},
            _CURVE_WORK * mean.shape[1],
        )
        threads = _threads(len(mean) * work // (8 * _WORK_PER_THREAD))
        for part in pieces(len(mean), max(1, work) / threads):
            self.call("curve_means", threads=threads, curves=curves, **_cut(by_row, part))
        return by_row["result"]

    def call(self, op: str, **arguments: object) -> None:
        builds.call(op, self.instruction_set, **arguments)


class CpuSteps(Steps):
    """The tile kernels, for an `Mlp`. Where their work is cut into calls has no say in the results."""

    ops: CpuOps
    side_by_side = True

    def train_step(
        self,
        problem: Problem,
        rows: Tensor,
        batch_size: int,
        schedule: Tensor,
        rule: LatentRule,
        optimizer: DecoderAdam | None,
        row_weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if len(schedule) * batch_size < len(rows):
            raise ValueError("the schedule needs one factor for each batch")
        gradient, bound = torch.empty_like(problem.decoder.weights), problem.x.new_empty(len(rows))
        threads = _tile_threads(problem, min(batch_size, len(rows)))
        for part in pieces(len(rows), 3 * _forward_work(problem) / threads, batch_size):
            factors = schedule[part.start // batch_size : part.stop // batch_size]
            self.ops.call(
                "train_step",
                threads=threads,
                **vars(problem),
                rows=rows[part],
                bound=bound[part],
                batch_size=batch_size,
                schedule=factors,
                rule=rule,
                row_weights=row_weights,
                gradient=gradient,
                moments=optimizer.moments if optimizer else None,
                decoder_rule=optimizer.rule if optimizer else rule,
                decoder_steps=optimizer.steps if optimizer else 0,
            )
            if optimizer:
                optimizer.steps += len(factors)
        return bound, gradient

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        passes = 2 * len(schedule)
        if len(schedule) == 1 or per_call(passes * _forward_work(problem) * _tile_rows(problem)):
            bound = problem.x.new_empty(len(rows))
            by_row = {"rows": rows, "bound": bound}
            self._over_rows("infer_steps", problem, passes, by_row, schedule=schedule, rule=rule)
            return bound
        # Even one tile's steps are too long for a call. The bounds are summed in the kernel's own order.
        total = problem.x.new_zeros(len(rows))
        for factor in schedule.split(1):
            total += self.infer_steps(problem, rows, factor, rule)
        return total / len(schedule)

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        x, decoder, count = problem.x, problem.decoder, len(rows)
        outputs: dict[str, Any] = {
            "concentration": x.new_empty(count),
            "eps_moments": x.new_empty(count, 2, decoder.latent_dim),
            "cells": x.new_empty(count, 2, decoder.columns) if cells else None,
            "probabilities": x.new_empty(count, decoder.logits) if cells else None,
        }
        bound = x.new_empty(count)
        self._over_rows("weigh_samples", problem, 1, {"rows": rows, "bound": bound, **outputs})
        return Weighed(bound, **outputs)

    def decode(self, decoder: Decoder, z: Tensor, x: Tensor | None = None) -> Tensor:
        rows, samples, _ = z.shape
        result = z.new_empty((rows, samples, decoder.outputs) if x is None else (rows, samples))
        threads, by_row = _threads(rows * samples // _TILE_ROWS), {"z": z, "x": x, "result": result}
        for part in pieces(rows, samples * decoder.work / threads, _PANEL_ROWS):
            self.ops.call("decode", threads=threads, decoder=decoder, **_cut(by_row, part))
        return result

    def gauss_newton(self, decoder: Decoder, x: Tensor, start: Tensor, steps: int, root: bool) -> Mode:
        rows, latents = start.shape
        mode = empty_mode(decoder, x, root)
        threads = _threads(rows // _PANEL_ROWS)
        work = (latents + 2 * steps + 2) * decoder.work + latents**2 * (decoder.outputs + latents // 3) // 2
        by_row = {"x": x, "start": start, **mode._asdict()}
        for part in pieces(rows, work / threads, _PANEL_ROWS * threads):
            self.ops.call("gauss_newton", threads=threads, decoder=decoder, steps=steps, **_cut(by_row, part))
        return mode

    def _over_rows(
        self, op: str, problem: Problem, passes: int, by_row: dict[str, Any], **arguments: object
    ) -> None:
        """For an op that takes each row by itself, `passes` times through the decoder or back."""
        count = len(by_row["rows"])
        threads = _tile_threads(problem, count)
        for part in pieces(count, passes * _forward_work(problem) / threads, _tile_rows(problem) * threads):
            self.ops.call(op, threads=threads, **vars(problem), **_cut(by_row, part), **arguments)


def _cut(by_row: dict[str, Any], part: slice) -> dict[str, Any]:
    if not part.start and all(each is None or len(each) <= part.stop for each in by_row.values()):
        return by_row  # slicing would be a good part of a small call's time
    return {name: None if each is None else each[part] for name, each in by_row.items()}


def _forward_work(problem: Problem) -> int:
    return problem.samples * problem.decoder.work


def _tile_rows(problem: Problem) -> int:
    return max(1, _TILE_ROWS // _PANEL_ROWS // problem.samples) * _PANEL_ROWS


def _tile_threads(problem: Problem, at_once: int) -> int:
    # A thread needs a panel of rows to itself, however many samples each has.
    return _threads(min(at_once // 16, at_once * problem.samples // _TILE_ROWS_PER_THREAD))


def _threads(useful: int) -> int:
    return max(1, min(native_threads(), useful))
