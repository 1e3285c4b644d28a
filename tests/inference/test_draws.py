"""Multiple imputation, point masses and bounds."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vadfast
from tests.tables import QUICK, correlated, coverage, hide, rmse
from vadfast.inference import draws as drawing


@pytest.mark.parametrize(("noise", "most"), [(0.3, 0.93), (0.001, 0.97)])
def test_intervals_cover_as_they_claim(noise, most):
    """At the lower noise, the columns are determined far more finely than training's noise floor."""
    truth = correlated(rows=2500, columns=8, noise=noise)
    partial = hide(truth)
    model = vadfast.fit(partial[:2000], effort="fast")
    for rows in (slice(500), slice(2000, None)):
        assert 0.85 < coverage(model.draw(partial[rows], n=60), truth[rows], partial[rows]) < most


def test_draws_land_on_both_arcs_of_a_circle():
    generator = np.random.default_rng(0)
    angle = generator.uniform(0, 2 * np.pi, 1500)
    points = np.column_stack([np.cos(angle), np.sin(angle)]) + 0.03 * generator.standard_normal((1500, 2))
    points[:400, 1] = np.nan
    draws = np.array(vadfast.fit(points).draw([[0.0, np.nan], [0.6, np.nan], [np.nan, -0.3]], n=200))
    assert (np.abs(np.linalg.norm(draws, axis=2) - 1) < 0.15).mean() > 0.9
    drawn = draws[:, [0, 1, 2], [1, 1, 0]]
    assert_allclose((drawn > 0).mean(axis=0), 0.5, atol=0.2)
    assert (np.abs(drawn) < 0.4).mean() < 0.04


def test_pooled_slopes_recover_those_of_the_whole_table():
    generator = np.random.default_rng(0)
    x = (generator.standard_normal((1500, 3)) + generator.standard_normal((1500, 1))) / np.sqrt(2)
    whole = np.column_stack([x, x @ [1, -0.5, 0.5] + generator.standard_normal(1500)])
    table = whole.copy()
    table[:, :2][generator.random((1500, 2)) < 0.6 * (x[:, 2:] > 0)] = np.nan

    def slopes(rows):
        return np.linalg.lstsq(rows[:, :3], rows[:, 3], rcond=None)[0]

    draws = vadfast.fit(table).draw(table)
    assert_allclose(np.mean([slopes(each) for each in draws], axis=0), slopes(whole), atol=0.06)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_chunks_get_the_draws_of_the_whole_table(preset):
    table = hide(correlated())
    model = vadfast.fit(table, preset=preset, **QUICK)
    whole = np.array(model.draw(table, n=3, seed=5))
    assert_allclose(
        model.draw(table[150:], n=3, seed=5, row_offset=150), whole[:, 150:], atol=1e-4, equal_nan=False
    )
    hidden = np.isnan(table[150:])
    for other in (
        model.draw(table[150:], n=3, seed=5),
        model.draw(table[150:], n=3, seed=6, row_offset=150),
        whole[[1, 2, 0], 150:],
    ):
        assert (np.array(other) != whole[:, 150:])[:, hidden].mean() > 0.99


def mostly_zero_column(seed):
    """Its hidden cells, their fills, and their draws."""
    truth = correlated(rows=2000, seed=seed, noise=0.3)
    truth[:, 0] = np.expm1((truth[:, 0] - 0.8).clip(min=0))
    table = hide(truth)
    hidden = np.isnan(table[:, 0])
    model = vadfast.fit(table, effort="fast")
    return truth[hidden, 0], model.impute(table)[hidden, 0], np.array(model.draw(table, n=10))[:, hidden, 0]


def test_a_mostly_zero_column_keeps_its_zeros_and_its_mean():
    """In one table, chance alone moves the mean of the hidden cells by a fifth."""
    truth, filled, drawn = map(np.hstack, zip(*map(mostly_zero_column, range(4)), strict=True))
    assert drawn.min() == 0
    assert abs((drawn == 0).mean() - (truth == 0).mean()) < 0.04
    assert_allclose([drawn.mean(), filled.mean()], truth.mean(), rtol=0.2)
    assert np.sqrt(np.mean((filled - truth) ** 2)) < 0.75 * truth.std()


def test_a_two_valued_column_gets_probabilities_and_draws_of_its_values():
    generator = np.random.default_rng(0)
    x = generator.standard_normal(3000)
    chance = 1 / (1 + np.exp(-2 * x))
    table = np.column_stack([x, generator.random(3000) < chance])
    table[:600, 1] = np.nan
    model = vadfast.fit(table, effort="fast")
    assert np.abs(model.impute(table)[:600, 1] - chance[:600]).mean() < 0.05
    assert np.isin(np.array(model.draw(table[:600], n=5))[:, :, 1], [0, 1]).all()


def test_natural_and_given_bounds_hold():
    truth = correlated(noise=0.5)
    truth[:, :2] = np.abs(truth[:, :2])
    table = hide(truth)
    model = vadfast.fit(table, bounds={1: (-np.inf, None), 2: (-0.5, 0.25), -1: (None, 0)}, **QUICK)
    empty = np.full((300, 6), np.nan)
    values = np.vstack([model.reconstruct(table), *model.draw(empty, n=3), model.sample(1000)])
    assert values[:, 0].min() >= 0
    assert values[:, 1].min() < 0
    assert (values[:, 2].min(), values[:, 2].max()) == (-0.5, 0.25)
    assert values[:, 5].max() == 0
    assert np.nanmax(model.impute(table)[:, 2]) == np.nanmax(table[:, 2])  # observed cells are the user's


def test_missing_extremes_are_not_clipped_to_the_observed_range():
    generator = np.random.default_rng(0)
    x = generator.standard_normal(1500)
    truth = np.column_stack([x, x + 0.1 * generator.standard_normal(1500)])
    table = truth.copy()
    table[x > 1.3, 1] = np.nan
    filled = vadfast.fit(table, effort="fast").impute(table)
    assert filled[x > 2, 1].mean() > np.nanmax(table[:, 1]) + 0.3


def test_draws_with_fixed_noise_vary_where_no_cell_could_be_held_out():
    table = hide(correlated(rows=12))
    spread = np.std(vadfast.fit(table, preset="paper", epochs=5).draw(table), axis=0)
    assert spread[np.isnan(table)].min() > 0.2


def test_a_small_table_with_little_structure_is_not_overfitted():
    truth = np.random.default_rng(0).standard_normal((200, 20))
    table = hide(truth)
    model = vadfast.fit(table)
    assert rmse(model.impute(table), truth, table) < 1.05 * rmse(np.zeros_like(truth), truth, table)
    assert coverage(model.draw(table, n=40), truth, table) > 0.84


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("coarse", [False, True])
def test_latent_draws_have_a_linear_decoders_exact_spread(backend, coarse, monkeypatch):
    """With a bank that is too coarse for every row, and with one for which no row needs refining."""
    monkeypatch.setattr(drawing, "refinement_weight", lambda found: torch.full_like(found.log_mass, coarse))
    loadings, random = np.array([[2.0, 1.0], [1.0, 2.0], [2.0, -1.0]]), np.random.default_rng(0)
    decoder = torch.nn.Linear(2, 3, bias=False).requires_grad_(False)
    decoder.weight[:] = torch.tensor(loadings)
    table = random.normal(size=(1500, 2)) @ loadings.T + random.normal(size=(1500, 3))
    options = {"decoder": decoder, "noise": "fixed", "scale": "none", "epochs": 8, "backend": backend}
    [member] = vadfast.fit(table, **options)._ensemble.members
    x, rows = torch.tensor([[3.0, np.nan, np.nan]]).repeat(3000, 1), torch.arange(3000)
    [drawn] = drawing.draw_cells(member, x, rows.int(), rows, range(1), 0, 0, torch.zeros(3))
    signal = loadings @ loadings.T
    gain = signal[0] / (signal[0, 0] + 1)
    np.testing.assert_allclose(drawn.mean(0), 3 * gain, atol=0.15 if coarse else 0.6)
    np.testing.assert_allclose(
        drawn.std(0), np.sqrt(signal.diagonal() - gain * signal[0]), rtol=0.06 if coarse else 0.25
    )
