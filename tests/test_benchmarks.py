"""The benchmarks' own logic: a wrong baseline or score would make their figures meaningless."""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import vadfast
from benchmarks import ablation, gpu, heuristics, jobs, linear, mice, samplers, validity
from benchmarks.draws import continuous, covered, energy_distance
from benchmarks.eager import Trainer
from benchmarks.imputers import forest_imputer, forgetful_forest
from benchmarks.shapes import Shape, make_table
from benchmarks.speed import Run
from benchmarks.tables import find, hide, score, usual_rows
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


def test_a_set_names_its_tables_and_each_has_its_cut(tmp_path):
    names = ["meat_spectra", "mfeat", "mosi", "tissue_genes", "card", "mine"]
    for name in names:
        (tmp_path / f"{name}.npz").touch()
    paths = find(tmp_path, ["short", "card", "mine"])
    assert [path.stem for path in paths] == names
    assert [usual_rows(path) for path in paths] == [500, 500, 500, 500, 2000, 5000]
    with pytest.raises(FileNotFoundError, match="lacks gss_spending"):
        find(tmp_path, ["wide"])


def test_batched_conditioning_is_the_textbook_formula():
    truth = correlated(rows=40)
    partial, mean, covariance = hide(truth, rate=0.5), truth.mean(axis=0), np.cov(truth.T)
    partial[0], partial[1] = np.nan, truth[1]
    filled, spread = partial.copy(), np.zeros((6, 6))
    for row, gap in zip(filled, np.isnan(partial), strict=True):
        slopes = np.linalg.solve(covariance[~gap][:, ~gap], covariance[~gap][:, gap])
        row[gap] = mean[gap] + (row - mean)[~gap] @ slopes
        spread[np.ix_(gap, gap)] += covariance[gap][:, gap] - covariance[gap][:, ~gap] @ slopes
    got = linear.condition(*map(torch.from_numpy, (partial, mean, covariance)))
    np.testing.assert_allclose(got[0], filled, atol=1e-9)
    np.testing.assert_allclose(got[1], spread, atol=1e-9)


def test_gaussian_em_is_as_good_as_knowing_the_normal():
    truth = correlated(rows=1000) * [1, 10, 1000, 1, 1, 0.001] + 50
    partial = hide(truth)
    known, _ = linear.condition(*map(torch.from_numpy, (partial, truth.mean(axis=0), np.cov(truth.T))))
    filled = linear.gaussian_em(partial)
    assert score(filled, truth, partial) == pytest.approx(score(known.numpy(), truth, partial), rel=0.02)
    np.testing.assert_array_equal(filled[~np.isnan(partial)], truth[~np.isnan(partial)])


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
def test_shrinking_lowers_each_singular_value(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    expected = left * (values - 2).clip(0) @ right
    np.testing.assert_allclose(linear.shrink(torch.from_numpy(x), 2), expected, atol=1e-9)


@pytest.mark.parametrize("peer", [linear.gaussian_em, linear.soft_impute])
def test_a_linear_peer_shrinks_little_on_a_low_rank_table_and_much_on_noise(peer):
    truth = correlated(rows=40, columns=50, noise=0.01)
    assert score(peer(hide(truth)), truth, hide(truth)) < 0.03
    noise = np.random.default_rng(1).standard_normal((100, 20))
    assert score(peer(hide(noise)), noise, hide(noise)) < 1.1


@pytest.mark.parametrize("n", [19, 99])
@pytest.mark.parametrize("values", [2, 7, 10**9])
def test_right_draws_cover_ninety_percent_whatever_their_number_and_ties(n, values):
    cells = np.random.default_rng(0).integers(values, size=(n + 1, 20_000))
    assert covered(cells[1:], cells[0]).mean() == pytest.approx(0.9, abs=0.006)
    low, high = np.sort(cells[1:], axis=0)[[n // 20, -1 - n // 20]]
    inside = (low <= cells[0]) & (cells[0] <= high)
    np.testing.assert_array_equal(covered(cells[1:], cells[0], split_ties=False), inside)


def test_a_number_of_draws_without_an_exact_interval_is_refused():
    with pytest.raises(ValueError, match="not 20"):
        covered(np.zeros((20, 3)), np.zeros(3))


def test_dummies_and_point_masses_are_not_continuous():
    x = correlated()[:, 0]
    table = np.column_stack([x, (20 * x).round(), x > 0, x.clip(0)])
    assert continuous(table).tolist() == [True, True, False, False]


def test_the_energy_distance_is_scipys_in_standard_deviations():
    truth, other = correlated(columns=1), correlated(columns=1, seed=1) + 0.5
    expected = scipy.stats.energy_distance(other[:, 0], truth[:, 0]) ** 2 / truth.std()
    assert energy_distance(100 * other, 100 * truth) == pytest.approx(expected)
    assert energy_distance(truth[::-1], truth) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "arguments", "hidden"),
    [
        ("trial", {"columns": 3}, 0.4),
        ("survey_trial", {"people": validity.simulate_people(20_000, 4)}, 0.4),
        ("sparse_links", {"columns": 8}, 0.3),
        ("cutoff", {}, 0.5),
        ("small", {}, 0.5),
        ("exposure", {"columns": 3}, 0.37),
    ],
)
def test_a_studys_reference_has_its_true_slopes(name, arguments, hidden):
    sample = validity.STUDIES[name][0](np.random.default_rng(0), rows=20_000, **arguments)
    fitted = sample.analyse(sample.reference)
    for term, slope in sample.slopes.items():
        assert fitted.params[term] == pytest.approx(slope, abs=3.5 * fitted.bse[term])
    assert sample.table.isna().mean().max() == pytest.approx(hidden, abs=0.02)


def test_a_study_tells_a_sound_imputer_from_one_that_ignores_the_treatment():
    def complete_rows(table, seed, n):
        return [table.dropna()] * n

    def means(table, seed, n):
        return [table.fillna({"y": table["y"].mean()})] * n

    sound, biased = (
        validity.run(validity.trial, 3, imputer, draws=2, rows=10_000, columns=1)
        for imputer in (complete_rows, means)
    )
    assert (sound.ratio, sound.error, sound.coverage) == pytest.approx((1, 0, 1), abs=1e-9)
    assert sound.width == pytest.approx(2 * 1.96 * 2 / np.sqrt(6000), rel=0.03)
    assert (biased.ratio, biased.coverage) == pytest.approx((0.6, 0), abs=0.05)


def test_the_bias_of_interactions_is_a_mean_over_fourteen_coefficients():
    whole = validity.simulate_interactions(300)
    shifted = whole.assign(y=whole["y"] + 7)  # moves only the intercept
    assert validity.interactions(whole, 1, lambda table, seed, n: [shifted]) == pytest.approx(0.5)


def test_without_r_mice_is_skipped_with_a_message(monkeypatch, capsys):
    monkeypatch.setattr(mice, "installed", lambda: False)
    assert list(samplers.available(["vadfast", "mice-cart"])) == ["vadfast"]
    assert "mice-cart is skipped" in capsys.readouterr().err


def test_mice_fills_from_other_columns_whatever_their_names_and_labels():
    if not mice.installed():
        pytest.skip("needs R with mice")
    x = np.random.default_rng(0).standard_normal(200)
    truth = pd.DataFrame({'a "b" ~ c': x, "`; 1": x / 1000, 3: np.where(x > 0, "NA", "it's,\né")})
    partial = truth.mask(np.arange(200)[:, None] % 10 == np.arange(3))
    (completed,) = mice.mice(partial, n=1, method="cart")
    pd.testing.assert_frame_equal(completed.mask(partial.isna()), partial, check_exact=True)
    assert (completed[3] == truth[3]).mean() > 0.98
    assert (1000 * completed["`; 1"] - x).abs().mean() < 0.03


@pytest.mark.parametrize("name", heuristics.HEURISTICS)
def test_a_model_fits_and_draws_with_each_heuristic_off(name):
    table = hide(correlated(150, 4))
    with heuristics.without(name):
        model = vadfast.fit(table, hidden=(8,), epochs=2, effort="fast", members=1)
        assert np.isfinite([model.impute(table), *model.draw(table, n=1)]).all()


def test_a_shared_training_run_gives_the_same_model():
    table, shared = hide(correlated(150, 4)), ablation.SharedTraining()

    def case():
        return {"sum": vadfast.fit(table, hidden=(8,), epochs=2, effort="fast").impute(table).sum()}

    first, again, ablated = (
        ablation.measure(case, name, shared)["sum"] for name in ("none", "none", "regressions")
    )
    assert first == again == case()["sum"] != ablated
    assert shared.seconds_saved > 0


def test_an_ablation_gives_percentages_and_points():
    figures = [("none", 2.0, 1.0), ("networks", 2.2, 3.0)]
    records = [{"group": "g", "case": "a", "off": o, "error": e, "coverage off": c} for o, e, c in figures]
    assert ablation.changes(records).loc["g", "networks"].tolist() == pytest.approx([10, 2])


@pytest.mark.parametrize(("scale", "least", "most"), [(1, 0, 1), (0.5, 20, 100)])
def test_the_ablations_coverage_is_off_only_for_wrong_draws(scale, least, most):
    true, *drawn = np.random.default_rng(0).standard_normal((20, 20_000))
    assert least <= ablation.draw_figures(scale * np.array(drawn), true)["coverage off"] < most
    assert ablation.draw_figures(np.sign(drawn), np.sign(true))["coverage off"] < 1


def test_a_job_is_timed_and_scored_in_a_folders_own_vadfast(tmp_path, capsys):
    truth = correlated(rows=40, columns=4)
    with contextlib.ExitStack() as stack:
        run = jobs.Run({"now": jobs.Checkout(Path(jobs.__file__).parents[1], stack)}, tmp_path, None)
        found = run.fill(truth, hide(truth))
    assert 0 < found["now"]["error"] < 1
    run.show("job", [found | {"before": {"fill": ratio * found["now"]["fill"]}} for ratio in (1, 4)], "fill")
    assert "| 2.00x |" in capsys.readouterr().out
