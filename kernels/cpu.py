"""The threaded SIMD kernels of csrc/cpu."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from .bank import Attention, Entries
from .latents import LatentRule
from .native import NativeOps
from .steps import DecoderAdam, Problem, Steps, Weighed
from .threads import native_threads

_module = importlib.import_module("._cpu", __package__)

# Starting a thread takes about as long as this many rows of a pointwise op.
_ROWS_PER_THREAD = 1024
# A thread's share of a batch, in rows x samples, below which barriers cost more than it saves.
_TILE_ROWS_PER_THREAD = 32


def instruction_sets() -> list[str]:
    """The builds that this processor runs, best first."""
    return _module.instruction_sets()


class CpuOps(NativeOps):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        usable = instruction_sets()
        self.instruction_set = instruction_set or os.environ.get("VADFAST_CPU") or usable[0]
        if self.instruction_set not in usable:
            raise ValueError(
                f"VADFAST_CPU is {self.instruction_set!r}, but this processor runs only {usable}"
            )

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
        self.call(
            "bank_attention",
            threads=_threads(rows // 64),
            queries=queries,
            query_tags=tags,
            uniforms=uniforms,
            keys=entries.keys,
            values=entries.values,
            entry_tags=entries.tags,
            **result._asdict(),
        )
        return result

    def call(self, op: str, **arguments: object) -> None:
        getattr(_module, op)(instruction_set=self.instruction_set, **arguments)


class CpuSteps(Steps):
    """The tile kernels, for an `Mlp`."""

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
        weights = problem.decoder.weights
        gradient = weights.new_empty(len(weights))
        bound = self._run(
            "train_step",
            problem,
            rows,
            at_once=min(batch_size, len(rows)),
            batch_size=batch_size,
            schedule=schedule,
            rule=rule,
            row_weights=row_weights,
            gradient=gradient,
            moments=optimizer.moments if optimizer else None,
            decoder_rule=optimizer.rule if optimizer else rule,
            decoder_steps=optimizer.steps if optimizer else 0,
        )
        if optimizer:
            optimizer.steps += len(schedule)
        return bound, gradient

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        return self._run("infer_steps", problem, rows, at_once=len(rows), schedule=schedule, rule=rule)

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        x, decoder, count = problem.x, problem.decoder, len(rows)
        outputs: dict[str, Any] = {
            "concentration": x.new_empty(count),
            "eps_moments": x.new_empty(count, 2, decoder.latent_dim),
            "cells": x.new_empty(count, 2, decoder.columns) if cells else None,
            "probabilities": x.new_empty(count, decoder.logits) if cells else None,
        }
        return Weighed(self._run("weigh_samples", problem, rows, at_once=count, **outputs), **outputs)

    def _run(self, op: str, problem: Problem, rows: Tensor, at_once: int, **arguments: object) -> Tensor:
        bound = problem.x.new_empty(len(rows))
        # A thread needs a panel of rows to itself, however many samples each has.
        threads = _threads(min(at_once // 16, at_once * problem.samples // _TILE_ROWS_PER_THREAD))
        self.ops.call(op, threads=threads, rows=rows, bound=bound, **vars(problem), **arguments)
        return bound


def _threads(useful: int) -> int:
    return max(1, min(native_threads(), useful))
