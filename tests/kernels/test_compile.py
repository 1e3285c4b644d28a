"""The GPU kernels compile. This needs compilers, and no GPU.

Only the tile kernels use `wgmma`, so only their Triton code differs between sm_80 and sm_90, and sm_86
has the instructions of sm_80. VADFAST_SWEEP=1 compiles for the other cards too.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_stages import DRAW_KERNELS, FILL_KERNELS, RULE_KERNELS, WIDE_KERNELS
from vadfast.kernels.native.cuda import CudaOps

ROOT = Path(__file__).parents[2]
either_card = pytest.mark.parametrize("capability", [80, 90])
SWEEP = os.environ.get("VADFAST_SWEEP") == "1"
# The first adds to a program's own sums, and the others to the lengths of lists.
WITH_ATOMICS = {
    "step_tiles",
    "encode_rows",
    "choose_refined",
    "choose_redrawn",
    "average_members",
    "encode_features",
    "write_guesses",
    "solve_rows",
    "copy_unfamiliar",
}
IN_FLOAT64 = {"condition", "run_networks", "draw_cells", "sweep_rows", *FILL_KERNELS, *RULE_KERNELS} - {
    "choose_refined",
    "find_modes",
}


def run(*command, **options):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def compile_triton(capability, group, cache):
    """Each kernel's report, after the checks that all must pass."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    done = run(
        sys.executable, "-m", "tests.kernels.triton.compile_triton", str(capability), group, env=environment
    )
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for kernel in kernels:
        assert kernel["cubin"], kernel
        assert kernel["target"].startswith(f"sm_{capability}"), kernel
        # Every card gives a program the second, and every card with bfloat16 the first.
        assert kernel["shared_bytes"] <= (99 if group == "fused128" else 48) << 10, kernel
        assert kernel["reused"], kernel
        assert kernel["atomics"] == (kernel["op"] in WITH_ATOMICS), kernel
        assert kernel["float64"] == (kernel["op"] in IN_FLOAT64), kernel
    return kernels


@pytest.mark.parametrize("capability", [80, 90] if SWEEP else [90])
def test_every_triton_variant_compiles(capability, tmp_path):
    kernels = compile_triton(capability, "ops", tmp_path)
    names = {kernel["op"] for kernel in kernels}
    # These gather their elements.
    most_stack = {"condition": 64, "train_networks": 256, "run_networks": 0, "run_trees": 0}
    most_stack |= {"grow_trees": 64, "gather_inputs": 0, "tree_inputs": 0, "curve_means": 0}
    assert names == {"masked_gaussian", "reparameterize", "latent_adam", "attend", "pick", *most_stack}
    for kernel in kernels:
        if kernel["op"] in most_stack:
            assert kernel["stack_bytes"] <= most_stack[kernel["op"]], kernel
        else:
            assert kernel["vector_loads"] or kernel["width"] % 4, kernel
        assert not kernel["tf32"], kernel


@pytest.mark.parametrize("capability", [80, 86, 90] if SWEEP else [80, 90])
def test_three_binaries_serve_every_model_that_fits_the_tiles(capability, tmp_path):
    step, update, weigh = compile_triton(capability, "tiles", tmp_path)
    assert update["stack_bytes"] == 0, update
    for kernel in (step, weigh):
        assert kernel["tensor_core_instructions"], kernel
        assert kernel["vector_loads"], kernel
        assert kernel["stack_bytes"] <= 1024, kernel


@pytest.mark.skipif(not SWEEP, reason="set VADFAST_SWEEP=1")
def test_the_tile_kernels_compile_for_a_card_without_bfloat16(tmp_path):
    assert len(compile_triton(75, "tiles", tmp_path)) == 3


@pytest.mark.parametrize(
    ("capability", "group"),
    [(90, "fused"), *([(80, "fused"), (86, "fused128"), (90, "fused128")] if SWEEP else [])],
)
def test_the_fused_kernels_have_one_binary_for_each_padded_size_and_no_wgmma(capability, group, tmp_path):
    _, *kernels = compile_triton(capability, group, tmp_path)
    assert len(kernels) == 4
    for kernel in kernels:
        assert kernel["tensor_core_instructions"], kernel
        assert not kernel["wgmma"], kernel  # with which they gave wrong results on an H100


@pytest.mark.skipif(not SWEEP, reason="set VADFAST_SWEEP=1")
@either_card
def test_two_binaries_serve_every_decoder_that_the_fused_kernels_do_not(capability, tmp_path):
    kernels = compile_triton(capability, "wide", tmp_path)
    assert tuple(kernel["op"] for kernel in kernels) == WIDE_KERNELS
    for kernel in kernels:
        assert kernel["stack_bytes"] <= 1024, kernel


@pytest.mark.skipif(not SWEEP, reason="set VADFAST_SWEEP=1")
@either_card
def test_the_kernels_of_a_fill_have_one_binary_for_every_chunk_and_no_wgmma(capability, tmp_path):
    kernels = compile_triton(capability, "fill", tmp_path)
    assert {kernel["op"] for kernel in kernels} == {
        *FILL_KERNELS,
        *DRAW_KERNELS,
        *RULE_KERNELS,
        "attend",
        "pick",
    }
    for kernel in kernels:
        assert not kernel["wgmma"], kernel


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/cuda/*.cu")), ids=lambda path: path.name)
@either_card
def test_the_cuda_kernels_compile(source, capability, tmp_path):
    done = run(
        *("nvcc", "-std=c++17", "-Icsrc", f"-arch=sm_{capability}", "-cubin", "-Werror=all-warnings"),
        *("-Xptxas=-v", "--keep", f"--keep-dir={tmp_path}", source, "-o", tmp_path / "kernels.cubin"),
    )
    assert (tmp_path / "kernels.cubin").read_bytes()[:4] == b"\x7fELF"
    log = done.stdout + done.stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    ptx = (tmp_path / f"{source.stem}.ptx").read_text()
    assert re.search(r"ld\.global(\.nc)?\.v4\.[bfu]32", ptx)
    assert re.search(r"st\.global\.v4\.[bfu]32", ptx)
    assert not re.search(r"\b(atom|red)\.|\.f64", ptx)


@pytest.mark.skipif(importlib.util.find_spec("vadfast.kernels._cuda") is None, reason="built without nvcc")
def test_the_cuda_module_loads_anywhere_and_raises_cuda_errors():
    module = CudaOps().module
    assert not module.supports(10**6)
    with pytest.raises(RuntimeError, match="CUDA error"):
        module.masked_gaussian(device=10**6, queue=0)
