import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from vadfast.data.transform_fit import choose_transform
from vadfast.kernels.backends import select
from vadfast.sources.array import ArrayTable

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal(3000)
COLUMNS = {
    "normal": NORMAL,
    "skewed": np.exp(NORMAL),
    "skewed left": -np.exp(NORMAL),
    "heavy tails": np.sinh(2 * NORMAL),
    "mostly zero": np.expm1((NORMAL - 1).clip(min=0)),
    "capped": NORMAL.clip(max=1),
    "two values": 3.0 + 2 * (NORMAL > 0.5),
}


def transform_of(column):
    return choose_transform(ArrayTable(column[:, None]), "column", True, None, np.random.default_rng(0))[0]


@pytest.mark.parametrize("name", COLUMNS)
def test_the_inverse_undoes_the_transform(name):
    transform, x = transform_of(COLUMNS[name]), torch.tensor(COLUMNS[name])[:, None]
    assert_allclose(transform.inverse(transform.forward(x)), x, rtol=1e-9, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("name", COLUMNS)
def test_the_mean_is_that_of_the_inverse(name):
    transform = transform_of(COLUMNS[name])
    eps = torch.special.ndtri((torch.arange(20_000, dtype=torch.float64) + 0.5) / 20_000)[:, None]
    for mean, std in ((0.0, 0.5), (0.8, 0.4), (-1.0, 0.6)):
        ours = transform.mean(select("reference", eps.device), torch.tensor([[mean]]), torch.tensor([[std]]))
        assert_allclose(
            ours.item(), transform.inverse(mean + std * eps).mean(), rtol=0.01, atol=0.003, equal_nan=False
        )


def test_only_columns_that_need_it_are_curved_or_censored():
    transforms = {name: transform_of(column) for name, column in COLUMNS.items()}
    assert [name for name, transform in transforms.items() if not transform.curved] == [
        "normal",
        "capped",
        "two values",
    ]
    masses = {
        name: transform.censored[transform.censored.isfinite()].tolist()
        for name, transform in transforms.items()
    }
    assert {name: each for name, each in masses.items() if each} == {
        "mostly zero": [0],
        "capped": [1],
        "two values": [3, 5],
    }


def test_a_column_observed_only_outside_the_sample_is_still_scaled():
    column = np.full(400_000, np.nan)
    column[1000:1030] = 50 + 10 * NORMAL[:30]
    assert 0.7 < transform_of(column).forward(torch.tensor(column[1000:1030, None])).std() < 1.3


def test_a_wild_cell_does_not_stretch_a_flat_curve_past_float32():
    transform = transform_of(np.concatenate([[1e300], np.linspace(1e20, 2e20, 200), NORMAL]))
    furthest = transform.inverse(torch.tensor([[torch.inf]]))
    assert transform.curved
    assert 1e20 <= furthest < transform.spread * torch.finfo(torch.float32).max
