"""The fused kernels against the reference."""

import math

import pytest
import torch

from tests.conftest import GPU
from tests.kernels.step_problems import decoder_problem
from tests.kernels.target import expected, same_bits
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.selfcheck.steps import check_fused
from vadfast.kernels.steps import Steps

triton_steps = pytest.importorskip("vadfast.kernels.triton.steps")
TOLERANCE = 5e-5
OPS = ("decode", "gauss_newton")
DECODERS = {
    "column": {"noise": "column", "activation": "relu", "samples": 1, "hidden": (9, 4, 6), "classes": ()},
    "fixed": {"noise": "fixed", "skip": False, "samples": 16, "latents": 1, "columns": 1, "censored": False},
    "several heads": {"noise": "cell", "samples": 3, "columns": 33, "classes": (1, 31, 32, 2, 3)},
    "only categories": {"noise": "column", "columns": 0, "samples": 64, "batch": 1},
}
WIDE = {"latents": 17, "hidden": (67, 128), "noise": "cell"}


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        *((options, OPS) for options in (*DECODERS.values(), WIDE)),
        ({"latents": 12, "hidden": (64,) * 3}, OPS),  # the default for a narrow table
        ({"latents": 64, "hidden": (128,) * 2}, ("decode",)),  # its encoder
        *((options, ()) for options in ({"hidden": (129,)}, {"hidden": ()}, {"classes": (33,)})),
    ],
    ids=str,
)
def test_which_decoders_take_the_fused_kernels(triton_target, options, fused, monkeypatch):
    problem, steps = problem_for("decode", **options), triton_steps.TritonSteps(triton_target.ops)
    decoder = Mlp(**problem["layout"], **{name: problem[name] for name in ("floor", "limits", "weights")})
    monkeypatch.setattr(triton_steps, "PackedMlp", lambda decoder: True)
    assert tuple(op for op in OPS if steps.packed(op, decoder)) == fused


def problem_for(op, **options):
    return decoder_problem(op, **{"batch": 3} | options)


def check(target, op, problem, misaligned=()):
    if op != "gauss_newton":
        return target.check(op, problem, misaligned, TOLERANCE)
    results = target.run(op, problem, misaligned)
    for found, wanted in zip(results, expected(op, problem), strict=True):
        # As on the CPU: a step that gains nothing but rounding may be kept by one and undone by the other.
        torch.testing.assert_close(found.double(), wanted, atol=4e-3, rtol=1e-3)
    return results


@pytest.mark.parametrize("options", DECODERS.values(), ids=DECODERS)
@pytest.mark.parametrize("op", OPS)
def test_kinds_of_decoder(triton_target, op, options):
    problem = problem_for(op, **options)
    check(triton_target, op, problem, misaligned=tuple(problem))


@pytest.mark.parametrize("op", OPS)
def test_a_wide_decoder(triton_target, op):
    check(triton_target, op, problem_for(op, **WIDE))


def test_decoding_gives_the_outputs_if_it_has_no_rows(triton_target):
    check(triton_target, "decode", problem_for("decode", **DECODERS["several heads"]) | {"x": None})


def test_no_rows(triton_target):
    problem = problem_for("gauss_newton")
    problem |= {name: problem[name][:0] for name in ("x", "start")}
    assert [len(each) for each in triton_target.run("gauss_newton", problem)] == [0] * 6


def test_a_step_that_overshoots_is_undone(triton_target):
    problem = problem_for("gauss_newton", hidden=(16, 16), batch=13) | {"steps": 1}
    problem["weights"][:-7] *= 4
    stayed = (expected("gauss_newton", problem)[0] == problem["start"]).all(1)
    assert 0 < stayed.sum() < len(stayed)
    assert torch.equal((triton_target.run("gauss_newton", problem)[0] == problem["start"]).all(1), stayed)


def test_the_curvature_keeps_the_prior_in_sight_beside_a_noise_of_one_percent(triton_target):
    """With fewer cells than latents, the prior alone holds some directions."""
    problem = problem_for("gauss_newton", latents=12, columns=4, classes=(), censored=False) | {"steps": 0}
    problem["floor"][:], problem["weights"][-4:] = 0.01, -200
    found, wanted = triton_target.run("gauss_newton", problem), expected("gauss_newton", problem)
    torch.testing.assert_close(found[4].double(), wanted[4], atol=0.05, rtol=0)  # log det, in nats


def test_a_row_depends_on_neither_its_neighbours_nor_its_place(triton_target, monkeypatch):
    problem, row = problem_for("gauss_newton", batch=8, noise="cell", latents=2) | {"steps": 1}, 9
    problem["x"][row - 1, 0], problem["start"][row + 1, 0] = 1e15, math.nan
    alone = triton_target.run(
        "gauss_newton", problem | {n: problem[n][row : row + 1] for n in ("x", "start")}
    )
    monkeypatch.setattr("vadfast.kernels.triton.fused.calls.JACOBIAN_CELLS", 6 * 128)  # six rows at once
    together = triton_target.run("gauss_newton", problem)
    assert all(same_bits(one[0], whole[row]) for one, whole in zip(alone, together, strict=True))
    assert together[2][row + 1].isnan()


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_nan_in_the_weights_reaches_the_log_likelihood(triton_target, activation):
    for place, cell in ((0, 0.1), (-1, -math.inf)):  # in the first layer, and a censored cell's std
        problem = problem_for("decode", activation=activation, columns=1, classes=())
        problem["x"][:], problem["weights"][place] = cell, math.nan
        assert triton_target.run("decode", problem)[0].isnan().all()


@pytest.mark.skipif(not GPU, reason="too slow in Triton's interpreter")
@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        *((op, (16, 64, 3)) for op in OPS),
        ("gauss_newton", (32, 128, 3)),
        ("decode", (64, 128, 2)),
        ("find_modes", (16, 64, 3)),
        ("find_modes", (32, 64, 3)),
    ],
    ids=str,
)
def test_the_self_check_passes(triton_target, op, sizes):
    check_fused(
        triton_steps.TritonSteps(triton_target.ops, most_programs=2), triton_target.device, op, *sizes
    )


@pytest.mark.parametrize(
    ("op", "output"), [("decode", slice(None)), *(("gauss_newton", i) for i in range(6))]
)
def test_the_self_check_catches_one_wrong_element(op, output):
    def spoilt(*arguments):
        results = getattr(Steps, op)(steps, *arguments)
        results[output].view(-1)[-1:].add_(0.1)
        return results

    steps = Steps(ReferenceOps())
    check_fused(steps, torch.device("cpu"), op, 16, 64, 3)
    setattr(steps, op, spoilt)
    with pytest.raises(RuntimeError, match=f"{op} gave"):
        check_fused(steps, torch.device("cpu"), op, 16, 64, 3)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("op", OPS)
def test_a_full_card_matches_the_reference_and_repeats_bit_for_bit(triton_target, op):
    problem = problem_for(op, batch=70_000, latents=12, hidden=(64,) * 3, columns=20, noise="cell")
    problem |= {"steps": 0} if op == "gauss_newton" else {}  # among so many steps, some gain only rounding
    check(triton_target, op, problem)
    problem |= {"steps": 3} if op == "gauss_newton" else {}
    first, *others = (triton_target.run(op, problem) for _ in range(3))
    assert all(all(map(same_bits, first, each)) for each in others)
