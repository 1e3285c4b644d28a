"""Tests and times vadfast on a GPU, in stages of under six minutes. The most telling come first."""

import argparse
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .gpu.runner import Command, Runner

STAGE_SECONDS = 340
FILL_KERNELS = (
    *("fill_exact", "encode_rows", "row_features", "choose_refined", "find_modes", "average_members"),
    *("encode_features", "condition_rows", "blend_cells", "complete_classes", "add_votes", "write_guesses"),
    *("copy_unfamiliar", "find_trust", "fall_back"),
)
DRAW_KERNELS = ("choose_redrawn", "sample_about_modes", "choose_latents", "draw_cells", "sweep_rows")
RULE_KERNELS = ("settle_rows", "give_cells", "solve_rows")
WIDE_KERNELS = ("decode_wide", "find_wide_modes")
TRITON_KERNELS = (
    *("step_tiles", "update_decoder", "weigh_tiles", "masked_gaussian", "reparameterize", "latent_adam"),
    *("attend", "pick", "condition", "train_networks", "run_network", "run_trees"),
    *("grow_level", "gather_inputs", "tree_inputs", "curve_means", "pack_weights", "decode_tiles"),
    *("differentiate", "factorise", "take_steps"),
)
CUDA_KERNELS = ("vadfast",)  # their namespace

# On Hopper, the tile kernels use `wgmma`, which Triton's own ptxas is reported to miscompile at times.
# The first setting takes the CUDA toolkit's ptxas, and the second uses `mma` instead.
_PTXAS = shutil.which("ptxas")
ASSEMBLER_SETTINGS = [*([{"TRITON_PTXAS_PATH": _PTXAS}] if _PTXAS else []), {"DISABLE_MMA_V3": "1"}]


def _python(arguments: str) -> Command:
    return Command([sys.executable, *shlex.split(arguments)])


def _tests(paths: str, selection: str, workers: int = 8) -> Command:
    """With -v, a stage that runs out of time still shows how far it got."""
    command = _python(f"-m pytest -v --tb=short --durations=5 -n {workers} {paths} -k '{selection}'")
    return command._replace(variables={"OMP_NUM_THREADS": "2"})


def _sanitized(
    tool: str, kernels: Sequence[str], selection: str, path: str = "tests/test_backends.py"
) -> Command:
    """A short fit and the self-checks launch every op's kernels. torch's cache would hide a stray access."""
    only = [word for name in kernels for word in ("--kernel-name", f"kns={name}")]
    tests = _tests(path, selection, workers=0)
    words = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only, *tests.words]
    return Command(words, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {})


_RACES, _ON_THE_CARD = "a_full_card_matches", "not on-host and not test_compile and not cpu-"
_FILL_TESTS = "tests/inference/test_card_fill.py tests/inference/test_card_rules.py"
_WIDE_TESTS = "tests/kernels/triton/test_wide.py"
STAGES = {
    "build": [_python("setup.py -q build_ext --inplace")],
    "kernels": [
        _python("-m benchmarks.gpu.selfcheck")._replace(retries=ASSEMBLER_SETTINGS, seconds=120),
        _tests("tests/kernels/test_gpu_launch.py", _RACES),
        _tests(f"{_FILL_TESTS} {_WIDE_TESTS}", "not simulated and not another_shape", workers=4),
        _python("-m benchmarks.gpu.targets --parts kernels --rows 2000000"),
    ],
    "tests": [_tests("tests/kernels", f"{_ON_THE_CARD} and not offsets and not {_RACES}")],
    "features": [
        _tests("tests/test_backends.py tests/test_gpu.py tests/inference/test_card_checks.py", _ON_THE_CARD),
        _tests(_FILL_TESTS, "another_shape", workers=6),
        # One at a time, since each may take 36 GB of the card.
        _tests("tests/kernels", f"{_ON_THE_CARD} and offsets", workers=0),
    ],
    "sanitize": [
        _sanitized("memcheck", TRITON_KERNELS + CUDA_KERNELS, "triton or cuda"),
        _sanitized(
            "memcheck",
            (*FILL_KERNELS, *DRAW_KERNELS, *RULE_KERNELS, "attend", "pick"),
            "as_torch_does and not another_shape",
            _FILL_TESTS,
        ),
        _sanitized("memcheck", WIDE_KERNELS, "a_round_and or lanes", _WIDE_TESTS),
        _sanitized("racecheck", CUDA_KERNELS, "cuda"),  # it takes Triton's own reductions for races
    ],
    "speed": [_python("-m benchmarks.gpu.targets --parts ops training")],
    "defaults": [
        _python("-m benchmarks.gpu.targets --parts defaults --rounds 1 --rows 2000000"),
        _python("-m benchmarks.gpu.targets --parts defaults --rounds 1"),
    ],
    "accuracy": [
        _python("-m benchmarks.gpu.targets --parts error"),
        _python("-m benchmarks.gpu.targets --parts tables"),
    ],
    "peers": [
        _python("-m benchmarks.gpu.targets --parts peers --rounds 2"),
        _python("-m pytest benchmarks -v -k cuda --benchmark-max-time=0.2"),
    ],
}
GROUPS = {"check": ("kernels", "tests", "features", "peers"), "bench": ("speed", "defaults", "accuracy")}


def chosen(names: Sequence[str]) -> list[str]:
    """The stages that stages and groups name, in their own order. With no names, all of them."""
    wanted = {stage for name in names or STAGES for stage in GROUPS.get(name, [name])}
    return [stage for stage in STAGES if stage == "build" or stage in wanted]


def _has_gpu() -> bool:
    """In a process of its own, so that this one holds none of the card."""
    question = _python("-c 'import sys, torch; sys.exit(not torch.cuda.is_available())'")
    return subprocess.run(question.words, check=False, timeout=STAGE_SECONDS).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="*", choices=[*STAGES, *GROUPS], default=[], help="all by default")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"), help="it is added to")
    options = parser.parse_args()
    if not _has_gpu():  # the tests would pass in Triton's interpreter
        parser.error("torch sees no GPU")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running command is ended too
    stages = {name: STAGES[name] for name in chosen(options.stages)}
    passed = Runner(options.report, STAGE_SECONDS).run(stages)
    print(f"The output and the figures are in {options.report}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
