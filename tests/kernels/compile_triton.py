"""Compiles every launch variant of the Triton kernels with no GPU, and prints a JSON line on each.

Run as a module in a process of its own, without TRITON_INTERPRET. The real launchers are called on CPU
tensors, so the signatures and specialisations are those of a real launch; only the launch is left out.
"""

import itertools
import json
import sys

import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.problems import PROBLEMS
from tests.kernels.target import call
from vadfast.kernels import triton_kernels
from vadfast.kernels.latents import LatentRule
from vadfast.kernels.philox import Stream
from vadfast.kernels.triton_ops import TritonOps

# Each op's options that select a different kernel.
SWITCHES = {
    "masked_gaussian": ("per_cell", "mask", "gather", "gradients"),
    "reparameterize": ("gather",),
    "latent_adam": ("gather", "weights"),
}
NARROW = {"masked_gaussian": 32, "reparameterize": 16, "latent_adam": 16}
OTHER_WIDTHS = (1, 50, 4096)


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
        self.kernel, self.compiled = kernel, None

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.compiled = self.kernel.warmup(*arguments, grid=grid, **options)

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
    ptx = kernel.asm["ptx"]
    return {
        "op": op,
        "width": width,
        "options": options,
        "cubin": kernel.asm["cubin"][:4] == b"\x7fELF",
        "target": next(line.split()[1] for line in ptx.splitlines() if line.startswith(".target")),
        "vector_loads": "ld.global.v4" in ptx,
        "atomics": "atom." in ptx or "red.global" in ptx,
        "float64": "xf64" in kernel.asm["ttir"],
        "shared_bytes": kernel.metadata.shared,
        "reused": compile_for(op, other) is kernel,
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    for op, names in SWITCHES.items():
        setattr(triton_kernels, op, CompileOnly(getattr(triton_kernels, op)))
        for values in itertools.product((False, True), repeat=len(names)):
            print(json.dumps(report(op, NARROW[op], dict(zip(names, values, strict=True)))))
        for width in OTHER_WIDTHS:
            print(json.dumps(report(op, width, {})))


if __name__ == "__main__":
    main(int(sys.argv[1]))
