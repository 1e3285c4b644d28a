"""The kernels for an MLP of any shape, against the reference."""

import contextlib
import math

import pytest
import torch

from tests.conftest import GPU
from tests.kernels.step_problems import decoder_problem
from tests.kernels.target import same_bits
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.selfcheck.steps import check_fused
from vadfast.kernels.steps import Steps

triton_steps = pytest.importorskip("vadfast.kernels.triton.steps")
laplace = pytest.importorskip("vadfast.kernels.triton.laplace")
RowList = pytest.importorskip("vadfast.kernels.triton.lists").RowList
strict_interpreter = pytest.importorskip("tests.kernels.triton.strict_interpreter").strict_interpreter
slow = pytest.importorskip("tests.inference.test_card_fill").slow
WideMlp = triton_steps.WideMlp
CPU = torch.device("cpu")
SMALL = {"latents": 2, "hidden": (3,), "columns": 2, "classes": ()}
DECODERS = [
    pytest.param({"latents": 9, "hidden": (65,), "columns": 3, "classes": (9,)}, id="several blocks"),
    *(
        pytest.param(options, id=name, marks=slow)
        for name, options in {
            "no hidden layer": {"hidden": (), "latents": 1},
            "no skip": {"hidden": (5, 70, 3, 4), "skip": False, "activation": "relu"},
            "only categories": {"columns": 0, "classes": (1, 70, 2)},
            "the widest default": {"latents": 48, "hidden": (288,) * 3, "columns": 66},
        }.items()
    ),
]


@pytest.fixture
def without_races():
    with contextlib.nullcontext() if GPU else strict_interpreter():
        yield


def problem_for(**options):
    return decoder_problem("gauss_newton", **{"batch": 3, "noise": "cell"} | options)


def unpacked(problem, device, dtype=torch.float32):
    """The decoder, the rows and their starts."""
    tensors = {name: problem[name].to(device, dtype) for name in ("floor", "limits", "weights")}
    return Mlp(**problem["layout"], **tensors), *(problem[name].to(device, dtype) for name in ("x", "start"))


def by_kernel(problem, device, rounds):
    """The outputs, the log-likelihood, the log evidence, the mode and the covariance."""
    decoder, x, start = unpacked(problem, device)
    network, (rows, latents) = WideMlp(decoder), start.shape
    found = laplace.Modes(x.new_empty(rows, decoder.outputs), x.new_empty(rows), x.new_empty(rows))
    normals = laplace.Normals(torch.empty_like(start), x.new_empty(rows, latents, network.padded_latents))
    places = torch.arange(rows, dtype=torch.int32, device=device).flip(0)
    chosen = RowList(places, places.new_full((1,), rows))
    network.find_modes(x, start, None, chosen, laplace.Rounds(*rounds), found, normals)
    roots = normals.inverse_roots[:, :, :latents].cpu().double()
    return [*(each.cpu() for each in (*found, normals.modes)), (roots.mT @ roots).float()]


def by_reference(problem, rounds):
    """Likewise, and then each row's number of rounds."""
    (decoder, x, start), (steps, most, converged) = unpacked(problem, CPU, torch.float64), rounds
    mode = Steps(ReferenceOps()).gauss_newton(decoder, x, start, steps, True)
    taken = torch.ones(len(x), dtype=torch.int64)
    for _ in range(most - 1):
        goes_on = mode.left > converged
        taken += goes_on
        for old, new in zip(
            mode, Steps(ReferenceOps()).gauss_newton(decoder, x, mode.z, steps, True), strict=True
        ):
            old[goes_on] = new[goes_on]
    log_evidence = mode.log_lik - 0.5 * mode.z.square().sum(1) - 0.5 * mode.log_det
    return [mode.outputs, mode.log_lik, log_evidence, mode.z, torch.cholesky_inverse(mode.root)], taken


def assert_close(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        # As for the fused kernels: a step that gains nothing but rounding may be kept or undone.
        torch.testing.assert_close(one.double(), other, atol=4e-3, rtol=1e-3)


@pytest.mark.usefixtures("without_races")
@pytest.mark.parametrize("options", DECODERS)
def test_a_round_and_a_decoding_agree_with_the_reference(triton_target, options):
    problem, rounds = problem_for(**options), (1, 1, 0.5)
    found = by_kernel(problem, triton_target.device, rounds)
    assert_close(found, by_reference(problem, rounds)[0])

    decoder, x, _ = unpacked(problem, triton_target.device)
    z = found[3].repeat_interleave(2, 0).to(x.device)
    outputs, log_lik = z.new_empty(len(z), decoder.outputs), z.new_empty(len(z))
    WideMlp(decoder).decode(z, x, outputs, log_lik)
    assert same_bits(outputs[1::2].cpu(), found[0])
    assert same_bits(log_lik[1::2].cpu(), found[1])


def test_lanes_take_new_rows_as_theirs_converge(triton_target, monkeypatch):
    monkeypatch.setattr("vadfast.kernels.triton.laplace.JACOBIAN_CELLS", 1)  # one program takes all rows
    problem, rounds = problem_for(**SMALL, batch=90), (1, 2, 0.01)
    problem["weights"] *= 3
    wanted, taken = by_reference(problem, rounds)
    assert 0.1 < (taken == 2).double().mean() < 0.9
    assert_close(by_kernel(problem, triton_target.device, rounds), wanted)


@slow
@pytest.mark.usefixtures("without_races")
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
def test_a_row_depends_on_neither_its_neighbours_nor_its_place(triton_target):
    problem, row, rounds = problem_for(batch=140, latents=9), 70, (2, 3, 0.01)
    problem["x"][row - 1, 0], problem["start"][row + 1, 0] = 1e15, math.nan
    one_row = problem | {name: problem[name][row : row + 1] for name in ("x", "start")}
    alone, together = (by_kernel(each, triton_target.device, rounds) for each in (one_row, problem))
    assert all(same_bits(one[0], whole[row]) for one, whole in zip(alone, together, strict=True))
    assert together[1][row + 1].isnan()


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_full_card_agrees_with_the_reference_and_repeats_bit_for_bit(triton_target):
    problem = problem_for(batch=40_000, latents=24, hidden=(144,) * 3, columns=20, classes=(40,))
    unmoved = 0, 1, 0.5  # among so many steps, some would gain only rounding
    assert_close(by_kernel(problem, triton_target.device, unmoved), by_reference(problem, unmoved)[0])
    first, second = (by_kernel(problem, triton_target.device, (3, 4, 0.1)) for _ in range(2))
    assert all(map(same_bits, first, second))


@slow
def test_the_self_check_passes(triton_target):
    check_fused(triton_steps.TritonSteps(triton_target.ops), triton_target.device, *triton_steps.WIDE_CHECK)


@pytest.mark.parametrize(
    ("options", "is_wide"),
    [
        ({"latents": 12, "hidden": (48,) * 3}, False),
        ({"latents": 24, "hidden": (144,) * 3}, True),
        ({"latents": 12, "hidden": (96,) * 3}, True),
        ({"classes": (33,)}, True),
    ],
    ids=str,
)
def test_which_decoders_take_them(triton_target, options, is_wide, monkeypatch):
    decoder = unpacked(problem_for(**options), triton_target.device)[0]
    monkeypatch.setattr(triton_steps, "PackedMlp", lambda decoder: True)
    assert (
        isinstance(triton_steps.TritonSteps(triton_target.ops).for_fills("find_modes", decoder), WideMlp)
        == is_wide
    )
    doubting = triton_steps.TritonSteps(triton_target.ops, is_sound=lambda check: False)
    assert doubting.for_fills("find_modes", decoder) is None
