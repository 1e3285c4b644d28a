"""Whole steps in Triton: which decoders fit the tile kernels, their buffers and grids, and the CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
import triton
from torch import Tensor

from ..decoder import Decoder, Mlp
from ..gauss_newton import Mode
from ..latent_rule import LatentRule
from ..ops import Ops
from ..steps import DecoderAdam, Problem, Steps, Weighed
from . import launching
from . import tiles as triton_tiles
from .fused.calls import PackedMlp
from .fused.packing import MOST_MODE_WIDTH, MOST_NEWTON_LATENTS, padded_sizes
from .mlp import WARPS
from .ops import _rule_arguments, _stream_arguments
from .plan import LANES, Call, Shape, shape_of, write_plan
from .tiles import UPDATE_BLOCK
from .wide.calls import WideMlp

Tensors = tuple[Tensor, ...]

# A tile is one program's work, so past these a layer is better spread over the card by torch.
MOST_FEATURES, MOST_WEIGHTS = 4096, 1 << 19
# The workspaces together stay below the L2 cache of an A100 or H100. The card has no say, so that the
# order of the gradient's sum is the same on all of them.
CACHE_BYTES, MOST_PROGRAMS = 36 << 20, 256
WEIGHING_LANES = 16  # for each row, so that a few rows with many samples still fill a tile
# No size is compiled into the wide kernels, so one decoder tries them. It has several blocks of each part.
WIDE_CHECK = ("wide", 20, 72, 2)


def fits(decoder: Mlp) -> bool:
    shape = shape_of(decoder, 1)
    return shape.features <= MOST_FEATURES and shape.weights <= MOST_WEIGHTS


class TritonSteps(Steps):
    """The tile kernels, for an `Mlp` that `fits`. No call waits for the device.

    A step needs all of a row's samples in one tile, and takes the general path if they are too many.
    `decode` and `gauss_newton` take it unless the fused kernels cover the decoder, and `is_sound` trusts
    their binaries for it.
    """

    def __init__(
        self,
        ops: Ops,
        most_programs: int = MOST_PROGRAMS,
        is_sound: Callable[[tuple[str, int, int, int]], bool] = lambda fused: True,
    ) -> None:
        super().__init__(ops)
        self._most_programs, self._is_sound = most_programs, is_sound
        self._training: _Training | None = None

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
        if problem.samples > LANES.value:
            return super().train_step(problem, rows, batch_size, schedule, rule, optimizer, row_weights)
        if len(schedule) != triton.cdiv(len(rows), batch_size):
            raise ValueError("the schedule must have one factor for each batch")
        shape = _shape(problem)._replace(trains=True, weighted=row_weights is not None)
        plan = _plan(problem, shape, len(rows), batch_size, optimizer.steps if optimizer else 0)
        copied = (rows, plan, _rates(problem, rule, optimizer, schedule))
        # The kernels leave an absent tensor alone, so any other can stand in for it.
        spare = problem.decoder.weights
        held: Tensors = (
            spare if row_weights is None else row_weights,
            optimizer.moments if optimizer else spare,
        )
        held += _inputs(problem)
        programs = self._programs(shape, min(batch_size, len(problem.x)))
        if self._training is None or not self._training.serves(shape, programs, held, copied):
            self._training = _Training(shape, programs, held, copied)
        results = self._training.run(copied, len(schedule))
        if optimizer:
            optimizer.steps += len(schedule)
        return results

    def infer_steps(self, problem: Problem, rows: Tensor, schedule: Tensor, rule: LatentRule) -> Tensor:
        if problem.samples > LANES.value:
            return super().infer_steps(problem, rows, schedule, rule)
        x, shape = problem.x, _shape(problem)._replace(visits=len(schedule))
        bound, rates = x.new_empty(len(rows)), _rates(problem, rule, None, schedule)
        unused = (bound, bound)  # the rows' weights and the gradient's sums
        self._over_rows(triton_tiles.step_tiles, problem, shape, rows, bound, _upload(rates, x), *unused)
        return bound

    def weigh_samples(self, problem: Problem, rows: Tensor, cells: bool) -> Weighed:
        x, decoder, shape = problem.x, problem.decoder, _shape(problem)
        width = shape.singles - (shape.means if cells else shape.eps)
        shape = shape._replace(row_lanes=min(shape.samples, WEIGHING_LANES), features=shape.features + width)
        log_evidence, concentration = x.new_empty(len(rows)), x.new_empty(len(rows))
        means = x.new_empty(len(rows), width)
        self._over_rows(
            triton_tiles.weigh_tiles, problem, shape, rows, log_evidence, concentration, means, width
        )
        outputs, eps = means.tensor_split([width - 2 * shape.latents], dim=1)
        weighed = Weighed(log_evidence, concentration, eps.unflatten(1, (2, -1)).contiguous(), None, None)
        if not cells:
            return weighed
        mean, probabilities, square = outputs.split([decoder.columns, decoder.logits, decoder.columns], dim=1)
        return weighed._replace(
            cells=torch.stack([mean, square], 1), probabilities=probabilities.contiguous()
        )

    def decode(self, decoder: Decoder, z: Tensor, x: Tensor | None = None) -> Tensor:
        if (packed := self.packed("decode", decoder)) is None:
            return super().decode(decoder, z, x)
        pairs = z.flatten(0, 1).contiguous()
        if x is None:
            packed.decode(pairs, None, outputs := z.new_empty(*z.shape[:2], decoder.outputs), None)
            return outputs
        packed.decode(pairs, x.contiguous(), None, log_lik := z.new_empty(z.shape[:2]))
        return log_lik

    def gauss_newton(self, decoder: Decoder, x: Tensor, start: Tensor, steps: int, root: bool) -> Mode:
        if (packed := self.packed("gauss_newton", decoder)) is None:
            return super().gauss_newton(decoder, x, start, steps, root)
        return packed.gauss_newton(x.contiguous(), start.contiguous(), steps, root)

    def packed(self, op: str, decoder: Decoder) -> PackedMlp | None:
        """None unless the fused kernels can run `op` on the decoder."""
        assert isinstance(decoder, Mlp)
        padded = padded_sizes(decoder)
        if _is_on_an_old_card(decoder):
            return None
        if op != "decode" and decoder.latent_dim > MOST_NEWTON_LATENTS:
            return None
        if op == "find_modes" and padded and padded.width > MOST_MODE_WIDTH:
            return None
        return PackedMlp(decoder) if padded and self._is_sound((op, *padded)) else None

    def for_fills(self, op: str, decoder: Decoder) -> PackedMlp | WideMlp | None:
        """The fused kernels, or else the wide ones. None if the card can run neither."""
        assert isinstance(decoder, Mlp)
        if _is_on_an_old_card(decoder):
            return None
        return self.packed(op, decoder) or (WideMlp(decoder) if self._is_sound(WIDE_CHECK) else None)

    def _over_rows(self, kernel: Any, problem: Problem, shape: Shape, rows: Tensor, *others: object) -> None:
        """One launch, with all the rows as its batch."""
        x, programs = problem.x, self._programs(shape, len(rows))
        plan = _upload(_plan(problem, shape, len(rows), len(rows)), x)
        workspaces = x.new_empty(programs, shape.features, LANES.value)
        arguments: tuple[Any, ...] = (*_inputs(problem), rows.contiguous(), plan, workspaces, *others)
        launching.launch(kernel, programs, WARPS, *arguments, num_stages=1)

    def _programs(self, shape: Shape, rows: int) -> int:
        """The fewest that take no more turns than the most would."""
        tiles = triton.cdiv(rows, LANES.value // shape.row_lanes)
        most = min(self._most_programs, CACHE_BYTES // (4 * shape.features * LANES.value))
        return triton.cdiv(tiles, triton.cdiv(tiles, most))


class _Training:
    """A training step's two launches, on memory that stays in place, so that a graph can replay them.

    The `held` tensors are used where they lie. Those that are `copied` change from call to call.
    """

    def __init__(self, shape: Shape, programs: int, held: Tensors, copied: Tensors) -> None:
        row_weights, moments, x, *inputs = held
        self._key = _key(shape, programs, held)
        self._buffers = rows, plan, rates = [x.new_empty(len(each), dtype=each.dtype) for each in copied]
        self._bound, self._gradient = x.new_empty(len(rows)), x.new_empty(shape.weights)
        workspaces = x.new_empty(programs, shape.features, LANES.value)
        sums, blocks = x.new_empty(programs, shape.weights), triton.cdiv(shape.weights, UPDATE_BLOCK.value)
        stepping = (x, *inputs, rows, plan, workspaces, self._bound, rates, row_weights, sums)
        updating = (inputs[-1], moments, self._gradient, sums, plan, rates, programs)

        def step() -> None:
            launching.launch(triton_tiles.step_tiles, programs, WARPS, *stepping, num_stages=1)
            launching.launch(triton_tiles.update_decoder, blocks, WARPS, *updating)

        self._step = step  # which also keeps alive all that the graph points to
        self._replay: Callable[[], None] | None = None
        self._warm = False

    def serves(self, shape: Shape, programs: int, held: Tensors, copied: Tensors) -> bool:
        room = all(len(each) <= len(buffer) for each, buffer in zip(copied, self._buffers, strict=True))
        return room and self._key == _key(shape, programs, held)

    def run(self, copied: Tensors, batches: int) -> tuple[Tensor, Tensor]:
        for each, buffer in zip(copied, self._buffers, strict=True):
            buffer[: len(each)].copy_(each, non_blocking=True)
        with torch.cuda.device_of(self._bound):
            for _ in range(batches):
                # The first step is launched plainly, since loading a kernel can break a capture.
                if self._warm and self._replay is None:
                    self._replay = launching.capture(self._step, self._bound.device)
                (self._replay or self._step)()
                self._warm = True
        return self._bound[: len(copied[0])].clone(), self._gradient.clone()


def _is_on_an_old_card(decoder: Mlp) -> bool:
    """It has neither bfloat16, which the fused kernels need, nor tf32, without which the wide ones spill."""
    return decoder.weights.is_cuda and torch.cuda.get_device_capability(decoder.weights.device) < (8, 0)


def _key(shape: Shape, programs: int, held: Tensors) -> tuple[object, ...]:
    return shape, programs, *(each.data_ptr() for each in held)


def _inputs(problem: Problem) -> Tensors:
    decoder, latents = problem.decoder, problem.latents
    x, floor, limits = (each.contiguous() for each in (problem.x, decoder.floor, decoder.limits))
    return x, latents.table, latents.steps, floor, limits, decoder.weights


def _shape(problem: Problem) -> Shape:
    return shape_of(cast(Mlp, problem.decoder), problem.samples)


def _plan(problem: Problem, shape: Shape, rows: int, batch_size: int, decoder_steps: int = 0) -> Tensor:
    call = Call(0, 0, rows, batch_size, *_stream_arguments(problem.stream), decoder_steps)
    return _staged(write_plan(call, shape, cast(Mlp, problem.decoder)), torch.int64, problem)


def _rates(problem: Problem, rule: LatentRule, optimizer: DecoderAdam | None, schedule: Tensor) -> Tensor:
    decoder_rule = replace(optimizer.rule if optimizer else rule, adam=optimizer is not None)
    values = [*_rule_arguments(rule), *_rule_arguments(decoder_rule), *schedule.tolist()]
    return _staged(values, torch.float32, problem)


def _staged(values: Sequence[float], dtype: torch.dtype, problem: Problem) -> Tensor:
    """On the host, and pinned for a GPU, so that a copy joins its queue and does not wait for it."""
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=problem.x.is_cuda)


def _upload(staged: Tensor, beside: Tensor) -> Tensor:
    return staged.to(beside.device, non_blocking=True)
