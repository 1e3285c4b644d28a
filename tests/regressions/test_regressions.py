"""Relations that run straight from some columns to another, which a few latents cannot carry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vadfast
from tests.tables import TINY, correlated, coverage, hide, rmse
from vadfast.regressions import partners
from vadfast.training import regressions as regressing
from vadfast.training.validation import held_out

FAST = {"effort": "fast"}


def with_total(rows, columns, seed=0):
    parts = np.random.default_rng(seed).standard_normal((rows, columns))
    return np.column_stack([parts, parts.sum(1)])


def without_last(truth, rows=slice(None)):
    table = truth.copy()
    table[rows, -1] = np.nan
    return table


def test_a_line_is_followed_into_a_block_of_gaps():
    t = np.arange(1000.0)
    truth = np.column_stack([t, 2 * t + 5 * np.random.default_rng(0).standard_normal(1000)])
    table = without_last(truth, slice(500, None))
    model = vadfast.fit(table)
    line = np.polyval(np.polyfit(t[:500], truth[:500, 1], 1), t)
    assert rmse(model.impute(table), truth, table) < 1.05 * rmse(np.column_stack([t, line]), truth, table)
    assert 0.85 < coverage(model.draw(table, n=59), truth, table) < 0.98  # all the cells share one slope


@pytest.mark.parametrize("columns", [10, 60])
def test_a_total_is_the_sum_of_its_parts(columns, tmp_path):
    truth, new = with_total(1000, columns), with_total(100, columns, seed=1)
    vadfast.fit(without_last(truth, slice(300)), **FAST).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    for rows in (truth[:300], new):
        table = without_last(rows)
        for filled in (model.impute(table), *model.draw(table, n=2)):
            assert rmse(filled, rows, table) < 0.02 * truth[:, -1].std()


def test_draws_keep_a_total_when_several_of_its_cells_are_missing():
    truth = with_total(1000, 10)
    table = hide(truth, 0.15)
    for drawn in vadfast.fit(table, **FAST).draw(table, n=2):
        assert (drawn[:, :-1].sum(1) - drawn[:, -1]).std() < 0.1 * truth[:, -1].std()


def test_one_missing_dummy_of_a_set_is_settled_by_the_others():
    random = np.random.default_rng(0)
    truth = np.hstack([np.eye(8)[random.integers(8, size=800)], random.standard_normal((800, 4))])
    table = truth.copy()
    table[np.arange(400), random.integers(8, size=400)] = np.nan
    model = vadfast.fit(table, **FAST)
    assert rmse(model.impute(table), truth, table) < 0.02
    assert np.mean(model.draw(table, n=5) != truth) < 0.001


@pytest.mark.parametrize("seen", [10, 30])
def test_a_column_seen_in_a_few_rows_is_learned_from_those(seen):
    x, noise = np.random.default_rng(0).standard_normal((2, 1000))
    truth = np.column_stack([x, 3 * x + 0.1 * noise])
    table = without_last(truth, slice(seen, None))
    assert rmse(vadfast.fit(table).impute(table), truth, table) < 0.15


@pytest.mark.parametrize("seen", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_cells_are_not_explained_by_chance(seed, seen):
    table = without_last(np.random.default_rng(seed).standard_normal((300, 6)), slice(seen, None))
    assert np.abs(vadfast.fit(table, **TINY).impute(table)[:, -1]).max() < 4


@pytest.mark.parametrize("seed", range(3))
def test_a_slope_that_rests_on_two_cells_does_not_throw_a_fill(seed):
    truth = np.hstack([correlated(rows=1000, seed=seed, noise=1), np.zeros((1000, 2))])
    truth[:2, -2:] = [[2, 1], [4, 2.1]]  # all but collinear
    model = vadfast.fit(truth, **TINY)
    assert np.abs(model.impute([[*[np.nan] * 6, 4, 1]])[0, :6]).max() < 5


def test_a_column_that_is_always_positive_is_drawn_positive():
    truth = correlated(rows=600, noise=0.7)
    truth[:, 0] = np.abs(truth[:, 0] + 1) + 0.01
    table = hide(truth)
    assert np.array(vadfast.fit(table, **FAST).draw(table, n=50))[:, :, 0].min() > 0


def test_history_is_honest_when_every_row_is_repeated():
    truth = correlated(rows=700, noise=1.0)
    model = vadfast.fit(np.repeat(truth[:200], 10, axis=0))
    new = hide(truth[200:], 0.1)
    stated = np.sqrt(np.mean(model.history["held_out_rmse"] ** 2))
    assert stated == pytest.approx(rmse(model.impute(new), truth[200:], new), rel=0.15)


def test_history_states_the_error_of_impute_and_not_of_the_latent_model():
    truth = with_total(2000, 20)
    model = vadfast.fit(truth, **FAST)
    new = with_total(2000, 20, seed=1)
    table = hide(new, 0.1)
    filled, stated = model.impute(table), np.sqrt(np.mean(model.history["held_out_rmse"] ** 2))
    assert stated == pytest.approx(rmse(filled, new, table), rel=0.1)
    assert stated < 0.95 * rmse(model.reconstruct(table), new, table)


def test_a_table_with_fewer_rows_than_columns_is_filled_at_its_full_rank():
    random = np.random.default_rng(0)
    truth = random.standard_normal((120, 30)) @ random.standard_normal((30, 150)) / 30**0.5
    truth += 0.05 * random.standard_normal(truth.shape)
    table = hide(truth, 0.2)
    assert rmse(vadfast.fit(table, **FAST).impute(table), truth, table) < 0.25


def test_draws_far_from_the_observed_rows_carry_doubt_about_the_slope():
    x, noise = np.random.default_rng(0).standard_normal((2, 400))
    table = np.column_stack([x, np.where(np.abs(x) < 0.2, x + noise, np.nan)])
    near, far = np.std(vadfast.fit(table, **FAST).draw([[0, np.nan], [2.5, np.nan]], n=200), axis=0)[:, 1]
    assert far > 1.8 * near


def test_a_line_is_drawn_into_its_gaps():
    x, noise = np.random.default_rng(0).standard_normal((2, 600))
    table = np.column_stack([x, np.where(x > 0, np.nan, x + noise / 2)])
    slopes = [np.polyfit(*each.T, 1)[0] for each in vadfast.fit(table, **FAST).draw(table, n=10)]
    assert abs(np.mean(slopes) - np.polyfit(*table[x <= 0].T, 1)[0]) < 0.08


def test_a_table_of_several_blocks_is_filled_from_partners_wherever_they_lie(monkeypatch, tmp_path):
    monkeypatch.setattr(partners, "MOST_FEATURES", 11)
    monkeypatch.setattr(partners, "_LEAST_FEATURES", 11)
    truth = np.hstack([with_total(400, 5), with_total(400, 5, seed=1)])
    table = truth.copy()
    table[:100, [5, 11]] = np.nan
    order = np.random.default_rng(0).permutation(12)
    truth, table = truth[:, order], table[:, order]
    vadfast.fit(table, **TINY).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    assert len(model._ensemble.regressions.blocks) > 1
    for filled in (model.impute(table), *model.draw(table, n=2)):
        assert rmse(filled, truth, table) < 0.1


def test_partial_fit_learns_a_relation_that_only_the_new_rows_show():
    first, second, new = (with_total(400, 12, seed) for seed in range(3))
    model = vadfast.fit(without_last(first, slice(5, None)), **TINY)
    table = without_last(new)
    before = rmse(model.impute(table), new, table)
    assert rmse(model.partial_fit(second).impute(table), new, table) < 0.2 * before


def test_the_papers_recipe_fills_from_the_decoder_alone():
    table = without_last(with_total(200, 5), slice(50))
    model = vadfast.fit(table, preset="paper", epochs=3)
    assert_array_equal(model.impute(table)[:50, -1], model.reconstruct(table)[:50, -1])


def test_a_row_is_filled_the_same_alone_as_among_others():
    table = hide(with_total(600, 8))
    model = vadfast.fit(table, **FAST)
    alone = np.vstack([model.impute(row[None]) for row in table[:20]])
    assert_allclose(alone, model.impute(table)[:20], atol=1e-5, equal_nan=False)


def with_copy(rows, seed):
    x, noise = np.random.default_rng(seed).standard_normal((2, rows))
    return np.column_stack([x, 32 + 1.8 * x, 0.7 * x + 0.7 * noise])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("gaps", ["apart", "together", "none"])
def test_a_column_and_its_copy_are_drawn_well_where_both_are_missing(gaps, seed):
    table = with_copy(800, seed)
    if gaps == "apart":
        table = hide(table, 0.3, seed + 50)
    elif gaps == "together":
        table[:200, :2] = np.nan
    new = with_copy(500, seed + 10)
    asked = new * [np.nan, np.nan, 1]
    drawn = np.array(vadfast.fit(table, **FAST).draw(asked, n=39))
    assert drawn[:, :, 0].std(0).mean() == pytest.approx(0.5**0.5, rel=0.25)
    assert 0.78 < coverage(drawn, new, asked) < 0.96
    assert np.abs(drawn[:, :, 1] - 32 - 1.8 * drawn[:, :, 0]).max() < 0.05


def test_a_curve_is_learned_for_columns_that_go_missing_together():
    x, noise = np.random.default_rng(0).standard_normal((2, 2000))
    y = np.abs(x) + 0.1 * noise
    truth = np.column_stack([x, y, 2 * y])
    table = truth.copy()
    table[:600, 1:] = np.nan
    drawn = vadfast.fit(table, **FAST).draw(table, n=1)[0]
    assert rmse(drawn[:, 1], y, table[:, 1]) < 0.25


def test_draws_of_a_small_skewed_table_do_not_pile_up_at_its_least_value():
    table = hide(np.exp(1.5 * correlated(rows=150, noise=0.3)))
    drawn = np.array(vadfast.fit(table, **FAST).draw(table, n=20))
    assert (drawn > np.nanmin(table, axis=0))[:, np.isnan(table)].mean() > 0.95


@pytest.mark.parametrize(("old", "new"), [(3000, 300), (300, 3000)])
def test_an_update_counts_by_its_rows_although_the_regressions_take_samples(old, new, monkeypatch):
    def rows(count, slope):
        x, noise = np.random.default_rng(count).standard_normal((2, count))
        return np.column_stack([x, slope * x + 0.3 * noise])

    monkeypatch.setattr(regressing, "_WORK", 1)
    monkeypatch.setattr(regressing, "_LEAST_ROWS", 300)
    monkeypatch.setattr(held_out, "_LEAST_ROWS", 100)
    monkeypatch.setattr(held_out, "_MOST_ROWS", 100)
    model = vadfast.fit(rows(old, 1), **TINY).partial_fit(rows(new, 0))
    low, high = np.mean(model.draw([[-1, np.nan], [1, np.nan]], n=400), axis=0)[:, 1]
    assert (high - low) / 2 == pytest.approx(old / (old + new), abs=0.2)


@pytest.mark.filterwarnings("ignore:X has values far outside")
def test_many_small_updates_narrow_the_draws():
    table = hide(correlated(rows=600, noise=0.3), 0.2)

    def spread(model):
        return np.std(model.draw(table[300:], n=20), axis=0)[np.isnan(table[300:])].mean()

    model = vadfast.fit(table[:10], **TINY)
    for rows in np.split(table[10:300], 29):
        model.partial_fit(rows)
    assert spread(model) < 1.4 * spread(vadfast.fit(table[:300], **TINY))


@pytest.mark.parametrize("shape", [(100, 100), (50, 30), (40, 8)])
def test_a_far_cell_that_its_row_contradicts_does_not_throw_the_fills(shape):
    random = np.random.default_rng(0)
    truth = random.normal(size=(shape[0], 2)) @ random.normal(size=(2, shape[1]))
    truth += 0.02 * random.normal(size=shape)
    table = hide(truth)
    model = vadfast.fit(table[2:], **FAST)
    rows = table[:2].copy()
    rows[:, 0] = truth[:, 0].mean() + 5 * truth[:, 0].std()
    with pytest.warns(vadfast.DriftWarning):
        errors = (model.impute(rows) - truth[:2]) / truth.std(0)
    assert np.abs(errors[:, 1:]).max() < 0.5
