"""The caller's tf32 setting does not reach vadfast's matrix products, and is put back afterwards."""

import contextlib

import pytest
import torch

import vadfast
from tests.tables import correlated, hide
from vadfast.kernels.gpu.precision import full_precision
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.selfcheck.ops import check_against_reference

GPU_PRODUCTS, CPU_PRODUCTS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
FULL = ("ieee", "ieee", "highest")


def settings():
    overall = None
    with contextlib.suppress(RuntimeError):  # torch raises it after a mix of its older and newer settings
        overall = torch.get_float32_matmul_precision()
    return GPU_PRODUCTS.fp32_precision, CPU_PRODUCTS.fp32_precision, overall


@pytest.fixture(autouse=True)
def torchs_defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = GPU_PRODUCTS.fp32_precision = CPU_PRODUCTS.fp32_precision = "none"


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(GPU_PRODUCTS, "allow_tf32", True),
        lambda: setattr(GPU_PRODUCTS, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["high", "medium", "allow_tf32", "for cuda", "for all"],
)
def test_each_way_to_lower_it_is_undone_and_put_back_after_an_error(lower):
    lower()
    before = settings()
    with contextlib.suppress(KeyError), full_precision():
        assert settings() == FULL != before
        raise KeyError
    assert settings() == before


def test_the_libraries_go_on_following_torchs_setting_for_all():
    torch.backends.fp32_precision = "tf32"
    with full_precision():
        pass
    torch.backends.fp32_precision = "ieee"
    assert settings() == FULL


def test_calls_may_end_in_any_order_as_on_two_threads():
    torch.set_float32_matmul_precision("high")
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        first.enter_context(full_precision())
        second.enter_context(full_precision())
        first.close()
        assert settings() == FULL
    assert settings() == ("tf32", "tf32", "high")


def test_a_decoder_runs_in_full_precision():
    seen, table = set(), hide(correlated(rows=20, columns=2))

    class Decoder(torch.nn.Linear):
        def forward(self, z):
            seen.add(settings())
            return super().forward(z)

    torch.set_float32_matmul_precision("high")
    vadfast.fit(table, decoder=Decoder(2, 2), epochs=1, effort="fast").sample(2)
    assert seen == {FULL}


def test_the_self_check_runs_in_full_precision():
    """It also serves the public ops, and would blame a backend for what torch rounded."""
    seen = set()

    class Watched(ReferenceOps):
        def run_network(self, *arguments):
            seen.add(settings())
            return super().run_network(*arguments)

    torch.set_float32_matmul_precision("high")
    check_against_reference(Watched(), torch.device("cpu"))
    assert seen == {FULL}
