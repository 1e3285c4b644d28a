"""The benchmarks' own logic: a wrong baseline or score would make their figures meaningless."""

import numpy as np
import pytest
import torch

from benchmarks import gpu
from benchmarks.eager import Trainer
from benchmarks.imputers import forest_imputer, forgetful_forest
from benchmarks.shapes import Shape, make_table
from benchmarks.speed import Run
from benchmarks.tables import hide, score
from tests.tables import correlated


def test_the_eager_baseline_really_trains():
    torch.manual_seed(0)
    x = make_table(Shape(rows=512, columns=12, latents=2, hidden=16), "cpu")
    trainer = Trainer(x, latents=2, hidden=16, batch_size=64)
    for _ in range(150):
        trainer.run(torch.randperm(len(x)))
    mean, _ = trainer.decoder(trainer.table[:, 0, 0])
    assert (mean - x).square().nanmean() < 0.1 * x.square().nanmean()


def test_from_one_start_the_eager_baseline_ends_at_vadfasts_error():
    torch.manual_seed(0)
    figures = list(gpu.error(Run("cpu", rounds=1, epochs=10, batch_size=256, rows=2000)))
    assert [str(figure) for figure in figures if figure.missed] == []
    assert figures[0].values < 0.6


@pytest.mark.parametrize(("value", "missed"), [(1.0, False), (0.5, True), (3.0, True), (np.nan, True)])
def test_a_figure_outside_its_target_is_missed(value, missed):
    figure = gpu.Figure("a ratio", np.array([value, value, 1.0]), "{:.1f}", least=0.9, most=2)
    assert figure.missed == ("MISSED" in str(figure)) == missed


@pytest.mark.parametrize("mechanism", ["mcar", "mar", "mnar"])
def test_cells_are_hidden_at_the_rate_asked(mechanism):
    rates = np.isnan(hide(correlated(rows=5000), mechanism)).mean(axis=0)
    assert (rates == 0).sum() == (2 if mechanism == "mar" else 0)
    assert np.abs(rates[rates > 0] - 0.3).max() < 0.03


def test_the_score_is_in_standard_deviations_and_nan_if_a_gap_is_left():
    truth = correlated() * [1, 10, 100, 1, 1, 1]
    partial = hide(truth)
    assert score(truth + 0.5 * truth.std(axis=0), truth, partial) == pytest.approx(0.5)
    assert np.isnan(score(partial, truth, partial))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_forgetful_forest_is_the_chained_forest():
    partial = hide(correlated(rows=40, columns=3))
    np.testing.assert_allclose(
        forgetful_forest(partial, 1), forest_imputer(1).fit_transform(partial), atol=1e-9
    )
