"""Compiles every launch variant of the Triton kernels with no GPU, and prints a JSON line on each.

Run as a module in a process of its own, without TRITON_INTERPRET. The real launchers are called on CPU
tensors, so the signatures and specialisations are those of a real launch; only the launch is left out.
Its arguments are a compute capability, such as 90, and then `ops`, `tiles`, `fused`, `fused128`,
`wide` or `fill`.
"""

import collections
import itertools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_stages import DRAW_KERNELS, FILL_KERNELS, RULE_KERNELS, WIDE_KERNELS
from tests.inference.card_models import ROUTES, RULES, amortised, busy_model, most_latents, moved
from tests.kernels.problems import (
    PROBLEMS,
    bank_problem,
    condition_problem,
    forest_problem,
    gathering,
    network_problem,
    training_problem,
)
from tests.kernels.step_problems import STEP_OPS, decoder_problem, step_problem
from tests.kernels.target import call
from vadfast.kernels import backends
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.philox import Stream
from vadfast.kernels.triton import bank as triton_bank
from vadfast.kernels.triton import cells as triton_cells
from vadfast.kernels.triton import condition as triton_condition
from vadfast.kernels.triton import launching
from vadfast.kernels.triton import networks as triton_networks
from vadfast.kernels.triton import pointwise as triton_kernels
from vadfast.kernels.triton import quadrature as triton_quadrature
from vadfast.kernels.triton import tiles as triton_tiles
from vadfast.kernels.triton import trees as triton_trees
from vadfast.kernels.triton.fused import mlp as fused_mlp
from vadfast.kernels.triton.fused import newton as fused_newton
from vadfast.kernels.triton.laplace import Modes, Normals, Rounds
from vadfast.kernels.triton.lists import RowList
from vadfast.kernels.triton.ops import TritonOps
from vadfast.kernels.triton.wide import modes as wide_modes
from vadfast.kernels.triton.wide.calls import WideMlp
from vadfast.model.bank import no_hashes


def stacked(problem):
    """As a fill calls the kernel."""
    changed = {name: problem[name][None] for name in ("weights", "inputs")}
    changed |= {name: problem[name].float() for name in ("mean", "std")}
    return problem | changed | {"networks": torch.zeros_like(problem["rows"])}


def growing(ranges, width, depth):
    tensors = {"inputs": torch.ones(32, width), "targets": torch.ones(32, 3), "ranges": torch.tensor(ranges)}
    return tensors | {
        "chances": torch.zeros(len(ranges), 2**depth - 1, 2),
        "least_cells": depth,
        "refines": depth > 1,
    }


# Each op's options that select a different kernel.
SWITCHES = {
    "masked_gaussian": ("per_cell", "mask", "gather", "gradients"),
    "reparameterize": ("gather",),
    "latent_adam": ("gather", "weights"),
}
NARROW = {"masked_gaussian": 32, "reparameterize": 16, "latent_adam": 16}
OTHER_WIDTHS = (1, 50, 4096)
# Features, value width and picks: no values, values in registers, and every tile at its largest.
BANK_SHAPES = ((15, 0, 1), (32, 16, 20), (3001, 1003, 100))
# The fewest and the most gaps that each binary of `condition` serves, up to 768 features.
GAP_RANGES = ((1, 4), (5, 16), (17, 64), (65, 256), (257, 768))
# One binary must serve each list.
REGRESSION_PROBLEMS = {
    "train_networks": [training_problem(1, [1], 1, 0), training_problem(16, [16, 0], 16, 2**40)],
    "run_networks": [stacked(network_problem(1, 1, 1, 1)), stacked(network_problem(48, 32, 16, 16))],
    "grow_trees": [growing([[0, 20]], 16, 1), growing([[16, 32], [0, 1]], 32, 4)],
    "gather_inputs": [gathering(1), gathering(32)],
    "tree_inputs": [
        {"means": torch.ones(n, 16), "stds": torch.ones(n, 16), "flagged": n > 1} for n in (1, 32)
    ],
    "curve_means": [
        {"curves": torch.ones(7, 2, n), "mean": torch.ones(n, n), "std": torch.ones(n, n)} for n in (1, 16)
    ],
    "run_trees": [forest_problem([(1, 0, 1)], 1, 1), *(forest_problem([(16, 0, 3)], d) for d in (0, 8))],
}
TILE_KERNELS = ("step_tiles", "update_decoder", "weigh_tiles")
# The last two have other binaries for lists.
CARD_KERNELS = (*FILL_KERNELS, *DRAW_KERNELS, *RULE_KERNELS, "attend", "pick")
FUSED_KERNELS = ("decode_tiles", "differentiate", "factorise", "take_steps")
# One binary must serve each list too.
FUSED_MODELS = {
    "fused": [
        {"latents": 12, "hidden": (64,) * 3, "columns": 20, "noise": "cell"},
        {"latents": 1, "hidden": (1, 2, 3), "columns": 1, "classes": (), "noise": "fixed", "batch": 13},
        {"latents": 16, "hidden": (48,) * 3, "columns": 0, "classes": (32, 16), "samples": 1, "skip": False},
    ],
    "fused128": [
        {"latents": 32, "hidden": (128,) * 3},
        {"latents": 17, "hidden": (65, 1, 1), "columns": 500},
    ],
}
WIDE_MODELS = [
    {"latents": 48, "hidden": (288,) * 3, "columns": 64},
    {"latents": 1, "hidden": (), "batch": 13},
]
DECODER_TENSORS = ("floor", "limits", "weights")
BENCHMARK = {"noise": "column", "activation": "relu", "samples": 1, "classes": (), "row_weights": None}
TILE_MODELS = {
    "default": {"latents": 12, "hidden": (64,) * 3, "columns": 20, "noise": "cell"},
    "narrow": BENCHMARK
    | {"latents": 16, "hidden": (64, 64), "columns": 32, "batch": 1024, "batch_size": 1024},
    "paper": BENCHMARK | {"latents": 50, "hidden": (100, 100), "columns": 300},
    "least": {
        "latents": 1,
        "hidden": (),
        "columns": 1,
        "samples": 1,
        "batch": 1,
        "noise": "fixed",
        "moments": None,
    },
    "only classes": {"columns": 0, "samples": 64, "skip": False, "stream": Stream(2**64 - 1, 2**40, 0)},
    "most weights": {"latents": 48, "hidden": (288,) * 3, "columns": 490, "noise": "cell", "samples": 16},
    "most features": {"hidden": (8,), "columns": 2020},
}


class AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompileOnly:
    def __init__(self, kernel):
        self.kernel, self.compiled, self.launches = kernel, None, []

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            self.launches.append(self.compiled)

        return launch


def compile_for(op, problem):
    call(TritonOps(), op, problem)
    return getattr(triton_kernels, op).compiled


def report(op, width, options):
    kernel = compile_for(op, PROBLEMS[op](2, 3, width, **options))
    # Sizes of 1 and multiples of 16 are what Triton would specialise on, and large integers change type.
    other = PROBLEMS[op](1, 16, width, **options)
    changes = {"stream": Stream(2**64 - 1, 2**40, 0), "rule": LatentRule(1, False, False, False, clip=1)}
    other |= {name: value for name, value in changes.items() if name in other}
    return {"op": op, "width": width, "options": options} | describe(kernel, compile_for(op, other))


def report_bank(features, width, picks):
    def compile_both(rows, entries, picks):
        call(TritonOps(), "bank_attention", bank_problem(rows, entries, features, width, picks))
        return triton_bank.attend.compiled, triton_bank.pick.compiled

    for kernel, again in zip(compile_both(3, 5, picks), compile_both(16, 1, picks + 12), strict=True):
        yield {"op": kernel.name, "width": features} | describe(kernel, again)


def report_condition(fewest, most):
    launches = triton_condition.condition.launches = []
    call(TritonOps(), "condition", condition_problem(fewest, [fewest], None))
    call(TritonOps(), "condition", condition_problem(most, [most] * 16, "factor"))
    odd = condition_problem(most + 1, [most] * 3, "covariance")
    call(TritonOps(), "condition", odd | {"x": odd["x"][1:]})  # not aligned to 16 bytes
    first, *others = launches
    line = describe(first, next((other for other in others if other is not first), first))
    return {"op": "condition", "width": most} | line | resources(first)


def report_regression(op):
    name = {"grow_trees": "grow_level", "run_networks": "run_network"}.get(op, op)
    modules = (triton_trees, triton_networks, triton_cells, triton_quadrature)
    module = next(each for each in modules if hasattr(each, name))
    setattr(module, name, kernel := CompileOnly(getattr(module, name)))
    for problem in REGRESSION_PROBLEMS[op]:
        call(TritonOps(), op, problem)
        call(TritonOps(), op, {name: misaligned(value) for name, value in problem.items()})
    first, *others = kernel.launches
    line = describe(first, next((other for other in others if other is not first), first))
    return {"op": op} | line | resources(first)


def misaligned(value):
    """As a network's row of the weights may be, or a feature's share of the rows."""
    if not torch.is_tensor(value):
        return value
    return value.new_empty(value.numel() + 1)[1:].view_as(value).copy_(value)


def describe(kernel, again):
    ptx = kernel.asm["ptx"]
    return {
        "cubin": kernel.asm["cubin"][:4] == b"\x7fELF",
        "target": next(line.split()[1] for line in ptx.splitlines() if line.startswith(".target")),
        "vector_loads": "ld.global.v4" in ptx or "cp.async.cg" in ptx,  # both move 16 bytes
        "tf32": ".tf32" in ptx,
        "wgmma": "wgmma.mma_async" in ptx,
        "atomics": bool(re.search(r"\b(atom\.|red\.global)", ptx)),
        "float64": "xf64" in kernel.asm["ttir"],
        "shared_bytes": kernel.metadata.shared,
        "reused": again is kernel,
    }


def resources(kernel):
    """From the machine code. The stack holds the spilled registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = len(re.findall(r"\b(mma\.sync|wgmma\.mma_async)", kernel.asm["ptx"]))
    return {"registers": registers, "stack_bytes": stack, "tensor_core_instructions": products}


def compile_tiles():
    backends._check_tiles = lambda *_: None  # nothing runs, so nothing could pass
    for name in TILE_KERNELS:
        setattr(triton_tiles, name, CompileOnly(getattr(triton_tiles, name)))
    for options, op in itertools.product(TILE_MODELS.values(), STEP_OPS):
        own = {name: value for name, value in options.items() if op == "train_step" or value is not None}
        call(TritonOps(), op, step_problem(op, **own))
    for name in TILE_KERNELS:
        first, *others = getattr(triton_tiles, name).launches
        assert len(others) + 1 >= len(TILE_MODELS), "a model took the general path"
        line = describe(first, next((other for other in others if other is not first), first))
        print(json.dumps({"op": name} | line | resources(first)))


def compile_fused(group):
    backends._check_tiles = lambda *_: None
    fused_mlp.pack_weights = CompileOnly(fused_mlp.pack_weights)
    for name in FUSED_KERNELS:
        setattr(fused_newton, name, CompileOnly(getattr(fused_newton, name)))
    for options, op in itertools.product(FUSED_MODELS[group], ("decode", "gauss_newton")):
        problem = decoder_problem(op, **options)
        call(TritonOps(), op, problem)
        other = {"x": None} if op == "decode" else {"root": False, "steps": 1}
        call(TritonOps(), op, {name: misaligned(value) for name, value in (problem | other).items()})
    for kernel in (fused_mlp.pack_weights, *(getattr(fused_newton, name) for name in FUSED_KERNELS)):
        first, *others = kernel.launches
        line = describe(first, next((other for other in others if other is not first), first))
        print(json.dumps({"op": first.name} | line | resources(first)))


def compile_wide():
    for name in WIDE_KERNELS:
        setattr(wide_modes, name, CompileOnly(getattr(wide_modes, name)))
    for options, wanted in zip(WIDE_MODELS, (True, False), strict=True):
        problem = decoder_problem("gauss_newton", noise="cell", **options)
        tensors = {name: value if wanted else misaligned(value) for name, value in problem.items()}
        network = WideMlp(Mlp(**problem["layout"], **{name: tensors[name] for name in DECODER_TENSORS}))
        x, z, places = tensors["x"], tensors["start"], torch.zeros(1, dtype=torch.int32)
        network.decode(z, *((x, None, x) if wanted else (None, x, None)))
        picked, normals = (places.long(), Normals(x, x)) if wanted else (None, None)
        rounds = Rounds(3, 16, 0.5) if wanted else Rounds(1, 1, -1.0)
        network.find_modes(x, z, picked, RowList(places, places), rounds, Modes(x, x, x), normals)
    for name in WIDE_KERNELS:
        first, other = getattr(wide_modes, name).launches
        print(json.dumps({"op": name} | describe(first, other) | resources(first)))


def compile_fill():
    """Each route, with and without rules, on chunks whose sizes and alignments Triton would specialise on."""
    binaries = collections.defaultdict(list)

    def launch(kernel, programs, warps, *arguments, **options):
        if kernel.fn.__name__ in CARD_KERNELS:
            compiled = kernel.warmup(*arguments, grid=(programs,), num_warps=warps, **options)
            sizes = tuple(
                each for each, own in zip(arguments, kernel.params, strict=True) if own.is_constexpr
            )
            binaries[compiled.name, sizes].append(compiled)

    backends._check_tiles, launching.launch = lambda *_: None, launch
    for model in (busy_model(), *(amortised(busy_model(), route) for route in ROUTES.values())):
        model = moved(model, TritonOps(), torch.device("cpu"))
        card = model.card_stages
        ruled = [card.rule_stages(replace(model, found=each).solver) for each in (RULES, RULES[:1])]
        for rows, rules in itertools.product((1, 7, 16), (None, *ruled)):
            values = torch.zeros(rows, len(model.schema.modelled), dtype=torch.float64)
            for each in (values, misaligned(values)):
                card.fill(each, None, None, rules)
                list(card.draws(each, no_hashes(each), range(min(rows, 5)), (0, 0), rows, None, rules))
    model, rows = most_latents()
    card = moved(model, TritonOps(), torch.device("cpu")).card_stages
    list(card.draws(rows, no_hashes(rows), range(1), (0, 0), 0, None))
    for first, *others in binaries.values():
        line = describe(first, next((other for other in others if other is not first), first))
        print(json.dumps({"op": first.name} | line | resources(first)), flush=True)


def compile_ops():
    for op, names in SWITCHES.items():
        setattr(triton_kernels, op, CompileOnly(getattr(triton_kernels, op)))
        for values in itertools.product((False, True), repeat=len(names)):
            print(json.dumps(report(op, NARROW[op], dict(zip(names, values, strict=True)))))
        for width in OTHER_WIDTHS:
            print(json.dumps(report(op, width, {})))
    triton_bank.attend, triton_bank.pick = CompileOnly(triton_bank.attend), CompileOnly(triton_bank.pick)
    for shape in BANK_SHAPES:
        for line in report_bank(*shape):
            print(json.dumps(line))
    triton_condition.condition = CompileOnly(triton_condition.condition)
    for gaps in GAP_RANGES:
        print(json.dumps(report_condition(*gaps)))
    for op in REGRESSION_PROBLEMS:
        print(json.dumps(report_regression(op)))


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(int(sys.argv[1])))
    groups = {"ops": compile_ops, "tiles": compile_tiles, "wide": compile_wide, "fill": compile_fill}
    groups.get(sys.argv[2], lambda: compile_fused(sys.argv[2]))()
