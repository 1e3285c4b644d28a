"""Tables with few rows and many gaps in each, over which the regressions can afford few passes."""

import math

import numpy as np
import torch

import vadfast
from tests.tables import coverage, hide, rmse
from vadfast.data.ranks import ALONE
from vadfast.kernels.backends import select
from vadfast.regressions.examples import left_out_examples
from vadfast.regressions.linear import normal


def short_table():
    random = np.random.default_rng(0)
    return random.normal(size=(150, 30)) @ random.normal(size=(30, 140)) / 30**0.5 + 0.3 * random.normal(
        size=(150, 140)
    )


def test_few_passes_fill_about_as_well_as_many_and_their_draws_cover(monkeypatch):
    truth = short_table()
    table, calls, quickly_tuned = hide(truth), [], normal.NormalFit.quickly_tuned
    monkeypatch.setattr(
        normal.NormalFit, "quickly_tuned", lambda *each: calls.append(1) or quickly_tuned(*each)
    )
    quick = vadfast.fit(table, effort="fast")
    monkeypatch.setattr(normal, "_MANY_GAPS", math.inf)
    slow = vadfast.fit(table, effort="fast")
    assert len(calls) == 1
    assert rmse(quick.impute(table), truth, table) < 1.04 * rmse(slow.impute(table), truth, table)
    assert 0.86 < coverage(quick.draw(table, n=39), truth, table) < 0.95


def test_where_all_rows_have_the_same_gaps_a_left_out_cell_gets_its_exact_prediction():
    x, ops = torch.from_numpy(short_table()[:, :9]), select("reference", torch.device("cpu"))
    fitted = normal.NormalFit(ops, x, ALONE)
    fitted = fitted.converged(fitted.start(), 1.0)
    x[:, 6:] = math.nan
    features = type("Features", (), {"support": torch.zeros(2, 9)})
    examples = left_out_examples(features, fitted, x, normal.NormalFit(ops, x, ALONE).expected(fitted), ALONE)
    x[:, 2] = math.nan
    exact = fitted.given(ops, x)
    torch.testing.assert_close(examples.mean[2, :, 0], exact.mean[:, 2])
    torch.testing.assert_close(examples.std[2, :, 0], exact.variance[:, 2].sqrt())
