"""Choosing a backend, and the check that a GPU backend passes on its first use."""

import functools
import sys
import warnings
from unittest import mock

import pytest
import torch

import vadfast
from tests.kernels.step_problems import decoder_problem
from tests.kernels.target import assert_match, call, expected
from tests.tables import TINY, correlated, hide
from vadfast.kernels import backends, masked_gaussian
from vadfast.kernels.backends import UnavailableError, select, select_steps
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.selfcheck.ops import check_against_reference
from vadfast.kernels.selfcheck.steps import check_steps
from vadfast.kernels.steps import Steps

CPU, GPU, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")


class Faulty(ReferenceOps):
    """The reference, with one output of one op passed through `spoil`."""

    name = "faulty"

    def __init__(self, op="latent_adam", output=0, spoil=lambda value: value.add_(1)):
        def spoilt(*arguments):
            results = getattr(ReferenceOps(), op)(*arguments)
            changed = (arguments[0].table, arguments[0].steps) if op == "latent_adam" else arguments[:1]
            outputs = (results,) if op == "run_trees" else results
            spoil((changed if outputs is None else outputs)[output].view(-1)[-1:])
            return results

        setattr(self, op, spoilt)


@pytest.fixture
def uncached(monkeypatch):
    """Selection starts afresh, and what it loads is forgotten afterwards."""
    monkeypatch.setattr(backends, "_load", functools.cache(backends._load.__wrapped__))


@pytest.fixture
def uninstall(uncached, monkeypatch):
    return lambda module: monkeypatch.setitem(sys.modules, f"vadfast.kernels.{module}", None)


def test_a_named_backend_is_the_one_that_runs(backend, device):
    assert select(backend, device).name == backend


def test_auto_takes_the_kernels_without_a_warning():
    with warnings.catch_warnings(action="error"):
        assert select("auto", CPU).name == "cpu"
        if torch.cuda.is_available():
            assert select("auto", GPU).name in ("cuda", "triton")


def test_auto_warns_and_says_why_when_it_falls_back(uninstall):
    uninstall("native.cpu")
    with pytest.warns(RuntimeWarning, match="slow pure-torch backend: the cpu backend is not installed"):
        assert masked_gaussian(torch.ones(2, 3), torch.ones(1, 2, 3)).isfinite().all()
    with pytest.warns(RuntimeWarning, match="no kernels for meta"):
        assert select("auto", META).name == "reference"


def test_auto_tries_both_gpu_backends(uninstall):
    uninstall("_cuda")
    uninstall("triton.ops")
    with pytest.warns(RuntimeWarning, match="triton backend is not installed.*cuda backend is not installed"):
        assert select("auto", GPU).name == "reference"


@pytest.mark.parametrize(
    ("name", "module"), [("cpu", "native.cpu"), ("triton", "triton.ops"), ("cuda", "_cuda")]
)
def test_a_named_backend_that_is_missing_raises(uninstall, name, module):
    uninstall(module)
    with pytest.raises(UnavailableError, match=f"the {name} backend is not installed"):
        select(name, CPU)


@pytest.mark.parametrize(("name", "device"), [("cpu", GPU), ("cuda", CPU), ("triton", META)])
def test_a_named_backend_on_the_wrong_device_raises(name, device):
    with pytest.raises(UnavailableError, match=f"the {name} backend"):
        select(name, device)


def test_triton_takes_cpu_tensors_only_in_its_interpreter(uncached, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("vadfast.kernels.triton.ops.INTERPRETED", False)
    with pytest.raises(UnavailableError, match="does not run on device 'cpu'"):
        select("triton", CPU)


def test_a_wrong_gpu_backend_raises_on_every_attempt_and_auto_does_not_hide_it(uncached, monkeypatch):
    monkeypatch.setattr("vadfast.kernels.native.cuda.CudaOps", Faulty)
    monkeypatch.setitem(backends._PREFERRED, "cpu", ("cuda", "cpu"))
    for name in ("cuda", "cuda", "auto"):
        with pytest.raises(RuntimeError, match="failed its self-check"):
            select(name, CPU)


@pytest.mark.parametrize("spoil", [lambda value: value.mul_(1.1), lambda value: value.fill_(torch.nan)])
@pytest.mark.parametrize(
    ("op", "output"),
    [
        *(("masked_gaussian", output) for output in range(3)),
        ("reparameterize", 0),
        ("reparameterize", 1),
        ("latent_adam", 0),
        *(("bank_attention", output) for output in range(3)),
        *(("condition", output) for output in range(3)),
        ("train_networks", 0),
        *(("run_network", output) for output in range(2)),
        ("run_trees", 0),
    ],
)
def test_the_self_check_catches_one_wrong_element(op, output, spoil):
    with pytest.raises(RuntimeError, match=f"the faulty backend .* {op} gave"):
        check_against_reference(Faulty(op, output, spoil), CPU)


def test_the_self_check_catches_a_wrong_step_count():
    with pytest.raises(RuntimeError, match="latent_adam gave a step count"):
        check_against_reference(Faulty("latent_adam", 1), CPU)


def test_the_self_check_catches_a_wrong_pick():
    with pytest.raises(RuntimeError, match="bank_attention gave a picked"):
        check_against_reference(Faulty("bank_attention", 3), CPU)


def test_the_self_check_catches_conditioning_in_float32():
    class Coarse(ReferenceOps):
        def condition(self, precision, *others):
            return super().condition(precision.float().double(), *others)

    with pytest.raises(RuntimeError, match="condition gave"):
        check_against_reference(Coarse(), CPU)


@pytest.mark.parametrize("op", ["train_networks", "run_network"])
def test_the_self_check_catches_networks_in_tf32(op):
    def coarse(weights, *others):
        weights.view(torch.int32).add_(0x1000).bitwise_and_(~0x1FFF)
        return getattr(ReferenceOps(), op)(weights, *others)

    ops = ReferenceOps()
    setattr(ops, op, coarse)
    with pytest.raises(RuntimeError, match=f"{op} gave"):
        check_against_reference(ops, CPU)


def test_the_self_check_catches_scores_in_tf32():
    class Coarse(ReferenceOps):
        def bank_attention(self, entries, *others):
            keys = ((entries.keys.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
            return super().bank_attention(entries._replace(keys=keys), *others)

    with pytest.raises(RuntimeError, match="bank_attention gave"):
        check_against_reference(Coarse(), CPU)


@pytest.mark.parametrize("spoil", [lambda value: value.add_(0.1), lambda value: value.fill_(torch.nan)])
@pytest.mark.parametrize(
    ("op", "output"),
    [("train_step", 0), ("train_step", 1), ("infer_steps", 0), *(("weigh_samples", i) for i in range(5))],
)
def test_the_check_of_the_steps_catches_one_wrong_element(op, output, spoil):
    def spoilt(*arguments):
        results = getattr(Steps, op)(steps, *arguments)
        spoil(results[output].view(-1)[-1:])
        return results

    steps = Steps(ReferenceOps())
    setattr(steps, op, spoilt)
    with pytest.raises(RuntimeError, match=f"{op} gave"):
        check_steps(steps, CPU)


def test_the_check_of_the_steps_catches_products_in_tf32(monkeypatch):
    def coarse(value):
        if value.dtype != torch.float32:
            return value
        return value + (
            ((value.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - value.detach()
        )

    linear = torch.nn.functional.linear
    monkeypatch.setattr("torch.nn.functional.linear", lambda h, w, b: linear(coarse(h), coarse(w), b))
    with pytest.raises(RuntimeError, match="failed its self-check"):
        check_steps(Steps(ReferenceOps()), CPU)


@pytest.fixture
def launches(uncached, monkeypatch):
    """Stands in for the tile kernels, and writes nothing. Triton's other ops are the reference's."""
    launching, launch = pytest.importorskip("vadfast.kernels.triton.launching"), mock.Mock()
    monkeypatch.setattr(launching, "launch", launch)
    monkeypatch.setattr("vadfast.kernels.triton.ops.INTERPRETED", False)
    monkeypatch.setattr(
        "vadfast.kernels.triton.ops.TritonOps", type("Ops", (ReferenceOps,), {"name": "triton"})
    )
    monkeypatch.setitem(backends._PREFERRED, "cpu", ("triton",))
    return launch


def steps_of(backend):
    tensors = dict.fromkeys(("floor", "limits", "weights"), torch.ones(2))
    decoder = Mlp(latent_dim=2, hidden=(), noise="cell", activation="relu", skip=True, **tensors)
    return select_steps(select(backend, CPU), decoder)


@pytest.mark.parametrize(
    ("error", "why"),
    [
        (None, "the triton backend failed its self-check .* train_step gave"),
        (OSError("no ptxas"), "no ptxas"),
    ],
    ids=["wrong results", "no compiler"],
)
def test_faulty_tile_kernels_warn_under_auto_and_raise_on_every_attempt_if_named(launches, error, why):
    launches.side_effect = error
    for attempt in range(2):
        launches.reset_mock()
        with pytest.warns(RuntimeWarning, match=f"through torch.*{why}"):
            assert type(steps_of("auto")) is Steps
        assert launches.called == (attempt == 0)
        with pytest.raises(type(error) if error else RuntimeError, match=why):
            steps_of("triton")


def test_a_fit_under_auto_is_right_although_the_tile_kernels_are_wrong(launches):
    table = hide(correlated(rows=20, columns=3))
    with pytest.warns(RuntimeWarning, match="through torch"):
        filled = vadfast.fit(table, **TINY).impute(table)
    assert (filled == vadfast.fit(table, backend="reference", **TINY).impute(table)).all()


def test_faulty_fused_kernels_warn_under_auto_and_raise_if_named(launches, monkeypatch):
    monkeypatch.setattr("vadfast.kernels.selfcheck.steps.check_steps", lambda steps, device: None)
    launches.side_effect = OSError("no ptxas\nand then the whole kernel")
    problem = decoder_problem("decode") | {"x": None}
    with pytest.warns(RuntimeWarning, match="without its fused kernels, which is slower: no ptxas. Please"):
        assert_match(call(select("auto", CPU), "decode", problem), expected("decode", problem))
    with pytest.raises(OSError, match="no ptxas"):
        call(select("triton", CPU), "decode", problem)


def test_a_full_card_is_not_held_against_the_tile_kernels(launches):
    launches.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        steps_of("auto")


def test_auto_takes_tile_kernels_that_pass(launches, monkeypatch):
    monkeypatch.setattr("vadfast.kernels.selfcheck.steps.check_steps", lambda steps, device: None)
    assert type(steps_of("auto")).__name__ == "TritonSteps"


def test_the_self_check_passes_whatever_torchs_global_state_and_leaves_it_alone(target):
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with META, torch.inference_mode(), torch.autocast(target.device.type, torch.bfloat16):
            check_against_reference(target.ops, target.device)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)
