"""Runs a problem on one backend, watching what it writes, and on the reference in float64."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch

from vadfast.kernels.backends import select_steps
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latents import Latents
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.steps import DecoderAdam, Problem, Steps
from vadfast.kernels.torch_ops.bank import Entries
from vadfast.kernels.torch_ops.networks import NetworkData
from vadfast.kernels.torch_ops.trees import Splits

MARGIN = 64  # elements, which keeps the alignment
POISON = 0x7FF5A5A5  # a NaN that no arithmetic gives, in float32 and, twice over, in float64
# The inputs that an op may change.
IN_PLACE = {
    "latent_adam": ("table", "steps"),
    "infer_steps": ("table", "steps"),
    "train_step": ("table", "steps", "weights", "moments"),
    "train_networks": ("state",),
}


class Target:
    """A backend on its device. Problems go in, and results come out, as tensors on the CPU."""

    def __init__(self, ops, device):
        self.ops, self.device = ops, device

    def skip_if_interpreted(self):
        if self.ops.name == "triton" and self.device.type == "cpu":
            pytest.skip("too slow in Triton's interpreter")

    def run(self, op, problem, misaligned=()):
        """The op's outputs, then the inputs that it may change.

        Inputs and outputs lie between poisoned margins, and outputs start poisoned. So a stray read or a
        missed write gives NaN, and a stray write fails here. The `misaligned` inputs start one element late.
        """
        buffers = []

        def allocate(shape, dtype, shift=0):
            size, start = math.prod(shape) * dtype.itemsize, (MARGIN + shift) * dtype.itemsize
            words = torch.full(((2 * start + size) // 4 + 1,), POISON, dtype=torch.int32, device=self.device)
            buffers.append((words.view(torch.uint8), start, start + size))
            return words.view(torch.uint8)[start : start + size].view(dtype).view(shape)

        def place(name, value):
            return allocate(value.shape, value.dtype, int(name in misaligned)).copy_(value)

        arguments = _convert(problem, place)
        zeros = _zeros_from(allocate) if op == "condition" else contextlib.nullcontext()
        with _outputs_from(allocate), zeros, np.errstate(all="ignore"):  # the interpreter computes on NumPy
            results = call(self.ops, op, arguments)

        for buffer, start, end in buffers:
            poison = torch.full_like(buffer.view(torch.int32), POISON).view(torch.uint8)
            poison[start:end] = buffer[start:end]
            assert torch.equal(buffer, poison), "a write went outside its tensor"
        for name, value in problem.items():
            if isinstance(value, torch.Tensor) and name not in IN_PLACE.get(op, ()):
                assert same_bits(arguments[name].cpu(), value), f"the input {name} was changed"
        return [None if result is None else result.cpu() for result in results]

    def check(self, op, problem, misaligned=(), tolerance=2e-5):
        """`run`, and compare with the reference."""
        results = self.run(op, problem, misaligned)
        assert_match(results, expected(op, problem), tolerance)
        return results


def expected(op, problem):
    return call(ReferenceOps(), op, in_float64(problem))


def in_float64(problem):
    """A copy."""
    return _convert(
        problem,
        lambda _, value: value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True),
    )


def assert_match(results, wanted, tolerance=2e-5):
    """Equal to float32's rounding. NaN never matches."""
    for got, want in zip(results, wanted, strict=True):
        if want is None:
            assert got is None
        elif want.is_floating_point():
            assert got.dtype == torch.float32
            assert want.isfinite().all()
            # Sums cancel, so the error follows the size of a typical element as well as this one's.
            typical = float(want.abs().mean()) if want.numel() else 0.0
            absolute = tolerance * max(typical, 0.5)
            torch.testing.assert_close(got.cpu().double(), want, rtol=tolerance, atol=absolute)
        else:
            torch.testing.assert_close(got.cpu(), want)


def same_bits(first, second):
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and first.numpy().tobytes() == second.numpy().tobytes()


def _convert(problem, convert):
    return {
        name: convert(name, value) if isinstance(value, torch.Tensor) else value
        for name, value in problem.items()
    }


def call(ops, op, arguments):
    arguments = dict(arguments)
    if op in ("masked_gaussian", "condition", "grow_trees"):
        return list(getattr(ops, op)(**arguments))
    if op in ("run_network", "run_networks"):
        return list(getattr(ops, op)(**arguments))
    if op in ("curve_means", "gather_inputs", "tree_inputs"):
        return [getattr(ops, op)(**arguments)]
    if op in ("decode", "gauss_newton"):
        decoder = _decoder(arguments)
        results = getattr(select_steps(ops, decoder), op)(decoder, **arguments)
        return [results] if op == "decode" else list(results)
    if op == "train_networks":
        ops.train_networks(data=NetworkData(*map(arguments.pop, NetworkData._fields)), **arguments)
        return list(arguments["state"].unbind(1))
    if op == "run_trees":
        return [ops.run_trees(Splits(*map(arguments.pop, ("splits", "thresholds"))), **arguments)]
    if op == "bank_attention":
        entries = Entries(*map(arguments.pop, ("keys", "values", "entry_tags")))
        return list(ops.bank_attention(entries, **arguments))
    changed = [arguments[name] for name in IN_PLACE.get(op, ())]
    latents = Latents._over(arguments.pop("table"), arguments.pop("steps"))
    if op in ("reparameterize", "latent_adam"):
        return [*(getattr(ops, op)(latents, **arguments) or ()), *changed]
    return [*_call_step(ops, op, latents, arguments), *changed]


def _decoder(arguments):
    take = arguments.pop
    return Mlp(**take("layout"), floor=take("floor"), limits=take("limits"), weights=take("weights"))


def _call_step(ops, op, latents, arguments):
    take = arguments.pop
    decoder = _decoder(arguments)
    problem = Problem(decoder, take("x"), latents, take("samples"), take("stream"))
    steps = Steps(ops) if take("general", False) else select_steps(ops, decoder)
    if op == "weigh_samples":
        return steps.weigh_samples(problem, **arguments)
    arguments["schedule"] = arguments["schedule"].cpu()
    if op == "infer_steps":
        return [steps.infer_steps(problem, **arguments)]
    optimizer = DecoderAdam(decoder.weights, take("decoder_rate"))
    optimizer.moments, optimizer.steps = take("moments"), take("decoder_steps")
    results = steps.train_step(
        problem, optimizer=None if optimizer.moments is None else optimizer, **arguments
    )
    return [*results, torch.tensor(optimizer.steps)]


@contextlib.contextmanager
def _outputs_from(allocate):
    original = torch.Tensor.new_empty

    def new_empty(self, *size, **options):
        plain = original(self, *size, **options)
        return allocate(plain.shape, plain.dtype) if plain.numel() else plain

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield


def _zeros_from(allocate):
    """For an op that writes only some elements of its outputs."""

    def new_zeros(self, *size):
        return allocate(torch.empty(*size, device="meta").shape, self.dtype).zero_()

    return mock.patch.object(torch.Tensor, "new_zeros", new_zeros)
