"""curve_means in each build, against the reference. tests/data/test_transform.py checks the maths."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vadfast.data.transform_fit import choose_transform
from vadfast.kernels.backends import select
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.sources.array import ArrayTable

REFERENCE = select("reference", torch.device("cpu"))
NAMES = ("curves", "mean", "std")


def problem(rows, columns):
    """Columns take turns: straight, skewed, with a point mass at either end, two-valued and constant."""
    random = np.random.default_rng(0)
    z = random.normal(size=(500, columns))
    shapes = [
        lambda v: v,
        np.exp,
        lambda v: np.expm1(v).clip(0),
        lambda v: v.clip(max=0),
        np.sign,
        np.ones_like,
    ]
    table = np.stack([shapes[place % len(shapes)](each) for place, each in enumerate(z.T)], axis=1)
    transform = choose_transform(ArrayTable(table), "column", True, None, random)[0]
    mean, log_std = torch.from_numpy(3 * random.standard_normal((2, rows, columns), np.float32))
    return transform, mean, log_std.exp()


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (1, 1), (65, 6), (200, 17), (3, 48)])
def test_each_build_matches_the_reference(cpu_target, rows, columns):
    transform, mean, std = problem(rows, columns)
    found, wanted = (transform.mean(ops, mean, std) for ops in (cpu_target.ops, REFERENCE))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=2e-5)


@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (1, 1), (65, 6), (3, 300)])
def test_triton_matches_the_reference_and_nan_stays(triton_target, rows, columns):
    transform, mean, std = problem(rows, columns)
    mean[3:4], std[4:5] = math.nan, math.nan
    watched = SimpleNamespace(
        curve_means=lambda *given: triton_target.run("curve_means", dict(zip(NAMES, given, strict=True)))[0]
    )
    found, wanted = (transform.mean(ops, mean, std) for ops in (watched, REFERENCE))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=2e-5, equal_nan=True)
    assert found.isnan().any(1).tolist() == [row in (3, 4) for row in range(rows)]


def test_a_row_depends_on_neither_its_neighbours_nor_the_threads_and_nan_stays(cpu_target):
    transform, mean, std = problem(20_000, 7)
    mean[3, :5], std[4, :5] = math.nan, math.nan
    with limit_native_threads(3):
        whole = transform.mean(cpu_target.ops, mean, std)
    assert torch.equal(whole[70:71], transform.mean(cpu_target.ops, mean[70:71], std[70:71]))
    assert whole[3:5, :5].isnan().all()
