"""The benchmarks' own logic: a wrong baseline or score would make their figures meaningless."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import vadfast
from benchmarks.data.shapes import Shape, make_table
from benchmarks.data.tables import hide, load, score
from benchmarks.gpu import targets
from benchmarks.method import ablation, heuristics
from benchmarks.method.page import rise
from benchmarks.peers import linear, mice
from benchmarks.peers.eager import Trainer
from benchmarks.performance import checkouts, jobs
from benchmarks.performance.speed import Run
from benchmarks.performance.timing import Figure
from benchmarks.validity import slopes
from benchmarks.validity.cells import continuous, covered, energy_distance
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
    figures = list(targets.error(Run("cpu", rounds=1, epochs=10, batch_size=256, rows=2000)))
    assert [str(figure) for figure in figures if figure.missed] == []
    assert figures[0].values < 0.6


@pytest.mark.parametrize(("value", "missed"), [(1.0, False), (0.5, True), (3.0, True), (np.nan, True)])
def test_a_figure_outside_its_target_is_missed(value, missed):
    figure = Figure("a ratio", np.array([value, value, 1.0]), "{:.1f}", least=0.9, most=2)
    assert figure.missed == ("MISSED" in str(figure)) == missed


def test_cells_are_hidden_at_the_rate_asked():
    assert np.abs(np.isnan(hide(correlated(rows=5000), 0.2)).mean(axis=0) - 0.2).max() < 0.03


def test_the_score_is_in_standard_deviations_and_nan_if_a_gap_is_left():
    truth = correlated() * [1, 10, 100, 1, 1, 1]
    partial = hide(truth)
    assert score(truth + 0.5 * truth.std(axis=0), truth, partial) == pytest.approx(0.5)
    assert np.isnan(score(partial, truth, partial))


@pytest.mark.parametrize(("name", "rows"), [("mosi", 500), ("card", 2000), ("mine", 3000)])
def test_a_table_loses_its_copies_and_constants_and_has_its_cut(name, rows, tmp_path):
    table = np.column_stack([correlated(rows=3000), np.ones(3000)])
    np.savez(tmp_path / name, X=np.tile(table, (2, 1)))
    assert load(tmp_path, name).shape == (rows, 6)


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
        ("survey_trial", {"people": slopes.simulate_people(20_000, 4)}, 0.4),
        ("sparse_links", {"columns": 8}, 0.3),
        ("cutoff", {}, 0.5),
        ("small", {}, 0.5),
        ("exposure", {"columns": 3}, 0.37),
    ],
)
def test_a_studys_reference_has_its_true_slopes(name, arguments, hidden):
    sample = slopes.STUDIES[name][0](np.random.default_rng(0), rows=20_000, **arguments)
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
        slopes.run(slopes.trial, 3, imputer, draws=2, rows=10_000, columns=1)
        for imputer in (complete_rows, means)
    )
    assert (sound.ratio, sound.error, sound.coverage) == pytest.approx((1, 0, 1), abs=1e-9)
    assert sound.width == pytest.approx(2 * 1.96 * 2 / np.sqrt(6000), rel=0.03)
    assert (biased.ratio, biased.coverage) == pytest.approx((0.6, 0), abs=0.05)


def test_the_bias_of_interactions_is_a_mean_over_fourteen_coefficients():
    whole = slopes.simulate_interactions(300)
    shifted = whole.assign(y=whole["y"] + 7)  # moves only the intercept
    assert slopes.interactions(whole, 1, lambda table, seed, n: [shifted]) == pytest.approx(0.5)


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
    assert len(shared.runs) == 1


def test_an_ablation_gives_the_geometric_mean_rise_in_percent():
    tables = {name: {"none": {"error": 2}, "trees": {"error": error}} for name, error in (("a", 2), ("b", 8))}
    assert rise(tables, "ab", "trees", "error") == pytest.approx(100)


def test_the_crps_of_right_normal_draws_is_the_known_one_and_that_of_narrow_ones_is_higher():
    true, *drawn = np.random.default_rng(0).standard_normal((20, 20_000))
    assert ablation.crps(np.array(drawn), true) == pytest.approx(np.pi**-0.5, abs=0.01)
    assert ablation.crps(0.5 * np.array(drawn), true) > 0.6


@pytest.mark.parametrize("name", ["bank-means", "refinement", "rounding"])
def test_a_heuristic_of_the_engine_is_really_turned_off(name, tmp_path):
    table = hide(correlated(300, 12, noise=0.02).round(1))
    vadfast.fit(table, hidden=(8,), epochs=20, effort="fast").save(tmp_path / "model")
    results = []
    for each in ("none", name):
        with heuristics.without(each):
            model = vadfast.load(tmp_path / "model")
            results.append([model.reconstruct(table), *model.draw(table, n=1)])
    assert np.abs(np.subtract(*results)).max() > 0.01


def test_a_job_is_timed_and_scored_in_a_folders_own_vadfast():
    with checkouts.started() as started:
        found = jobs.fill(started, correlated(rows=40, columns=4), seed=0)
    assert 0 < found["now"]["error"] < 1
    runs = [
        found | {"before": {key: ratio * each for key, each in found["now"].items()}} for ratio in (1, 2, 9)
    ]
    assert jobs.compared(runs).loc["fit", "ratio"] == pytest.approx(2)
