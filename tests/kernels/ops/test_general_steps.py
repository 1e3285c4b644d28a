"""The whole steps through torch, between each backend's three ops."""

import pytest

from tests.kernels.step_problems import STEP_OPS, step_problem


@pytest.mark.parametrize(
    "options",
    [
        {"noise": "cell", "samples": 3},
        {"noise": "column", "samples": 1},
        {"noise": "fixed", "samples": 2, "censored": False, "activation": "relu", "skip": False},
        {"noise": "column", "samples": 2, "columns": 0},
    ],
    ids=["cell", "column", "fixed", "only_categories"],
)
@pytest.mark.parametrize("op", STEP_OPS)
def test_the_general_path(target, op, options):
    target.check(op, step_problem(op, batch=5, batch_size=3, general=True, **options), tolerance=5e-5)
