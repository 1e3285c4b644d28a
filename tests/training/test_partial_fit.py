from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide, rmse
from vadfast.model.likelihoods import encode
from vadfast.training import amortised

SMALL = {"effort": "fast", "members": 1, "hidden": (32, 32), "latent_dim": 2, "epochs": 30}


def arc(rows, low, high, seed):
    """Part of a closed curve, of which no part predicts another."""
    random = np.random.default_rng(seed)
    angle = random.uniform(low, high, (rows, 1))
    waves = np.hstack([np.cos(angle), np.sin(angle), np.cos(2 * angle), np.sin(2 * angle), np.cos(3 * angle)])
    return waves + 0.05 * random.standard_normal(waves.shape)


def error(model, truth):
    partial = hide(truth, 0.15, seed=9)
    return rmse(model.impute(partial), truth, partial)


def test_new_rows_are_learned_and_old_ones_are_not_forgotten():
    old, new = arc(300, 0, 4, seed=2), arc(300, 4, 6, seed=3)
    first, second = hide(arc(800, 0, 4, seed=0), 0.15), hide(arc(800, 4, 6, seed=1), 0.15)
    model, partial = vadfast.fit(first, **SMALL), hide(old, 0.15, seed=9)
    before = rmse(model.reconstruct(partial), old, partial), error(model, new)
    assert model.partial_fit(second) is model
    assert rmse(model.reconstruct(partial), old, partial) < before[0] + 0.1
    # More of the curve leaves more doubt about an old row, even in a fit to all the rows.
    assert error(model, old) < 1.1 * error(vadfast.fit(np.vstack([first, second]), **SMALL), old)
    assert error(model, new) < 0.7 * before[1]
    assert model.posteriors.mean.shape == (1, 800, 2)


def test_many_small_updates_do_no_harm():
    model, truth = (
        vadfast.fit(hide(correlated(rows=300)), **SMALL | {"hidden": (16,)}),
        correlated(200, seed=5),
    )
    before = error(model, truth), model.log_likelihood(truth).mean()
    for rows in np.split(hide(correlated(rows=45, seed=6)), 15):
        model.partial_fit(rows)
    assert error(model, truth) < 1.05 * before[0]
    assert model.log_likelihood(truth).mean() > before[1] - 0.3


def test_what_cannot_be_learned_is_named():
    X = correlated(rows=60)
    model = vadfast.fit(np.column_stack([X[:, :5], np.ones(60)]), **TINY)
    with pytest.warns(UserWarning, match="empty or constant in fit: 5"):
        model.partial_fit(X)
    with pytest.raises(ValueError, match="no observed cell"):
        model.partial_fit(X, np.zeros(X.shape, bool))


def test_a_few_rows_count_little_beside_many(tmp_path):
    truth = correlated(rows=2000)
    vadfast.fit(hide(truth), **SMALL | {"epochs": 5}).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    before = error(model, truth[:500])
    model.partial_fit(np.random.default_rng(0).standard_normal((3, 6)))
    assert error(model, truth[:500]) < 1.1 * before
    assert np.isfinite(model.history["held_out_rmse"]).all()
    assert model._ensemble.rows == 2003


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "paper"}, {"inference": "metropolis"}, {"hidden": None}],
    ids=str,
)
def test_every_sort_of_model_moves_repeatably(options):
    X, results = hide(correlated(rows=120)), []
    own = {"decoder": torch.nn.Linear(2, 6)} if "hidden" in options else {}
    for _ in range(2):
        model = vadfast.fit(X[:60], **TINY | options | own)
        old, before = vadfast.Model(model._ensemble), model.impute(X[:20])
        results.append(model.partial_fit(X[60:]).impute(X[:20]))
        np.testing.assert_array_equal(vadfast.Model(old._ensemble).impute(X[:20]), before)
    assert np.array_equal(*results)
    assert np.abs(results[0] - before).max() > 1e-4


def test_a_frames_kinds_stay_and_a_broken_dependency_goes():
    group = np.arange(300) % 3
    table = pd.DataFrame(
        {"x": group + 0.1 * np.cos(np.arange(300)), "a": [*"abc"] * 100, "b": [*"pqr"] * 100}
    )
    model = vadfast.fit(table, **TINY)
    broken = "if a == 'a' then b == 'p'", "if b == 'q' then a == 'b'"
    assert all(each in str(model.rules) for each in broken)
    model.partial_fit(pd.DataFrame({"b": ["q", "r"], "a": ["a", "c"], "x": [np.nan, 2.0]}))
    assert not any(each in str(model.rules) for each in broken)
    assert "if a == 'c' then b == 'r'" in str(model.rules)
    assert model.schema == {"x": "number", "a": "category", "b": "category"}


def test_a_refusal_leaves_the_model_as_it_was():
    X = hide(correlated(rows=100))
    model = vadfast.fit(X, **TINY)
    before = model.impute(X)
    with pytest.raises(ValueError, match="5 columns"):
        model.partial_fit(X[:, :5])
    np.testing.assert_array_equal(model.impute(X), before)
    with pytest.raises(ValueError, match="cannot carry an encoder on"):
        vadfast.fit(X, inference="encoder", **TINY).partial_fit(X)


@pytest.mark.parametrize("name", ["v1-default", "v2-mixed"])
def test_a_model_of_an_earlier_format_carries_on(name):
    model = vadfast.load(Path(__file__).parents[1] / "fixtures" / f"{name}.safetensors")
    assert model.partial_fit(model.sample(30)).posteriors.mean.shape[1] == 30


def shop(rows, kinds, seed, low=0.0):
    """Each kind has a price of its own, and the price follows the weight."""
    random = np.random.default_rng(seed)
    kind, weight = random.choice([*kinds], rows), low + random.uniform(0, 1, rows)
    price = np.array([3 * "cabd".index(each) for each in kind]) + 2 * weight + 0.1 * random.normal(size=rows)
    size = np.where(weight - low > 0.5, "large", "small")
    return pd.DataFrame({"kind": kind, "size": size, "weight": weight, "price": price})


@pytest.mark.parametrize("rows", [200, 1500])  # of which the second fits all the parts again
def test_a_new_category_is_learned(rows, tmp_path):
    vadfast.fit(shop(2000, "abc", 0), effort="fast").partial_fit(shop(rows, "abcd", 1)).save(
        tmp_path / "model"
    )
    model, truth = vadfast.load(tmp_path / "model"), shop(400, "abcd", 2)
    errors = (model.impute(truth.assign(price=np.nan)).price - truth.price).abs()
    assert (errors.groupby(truth.kind).mean() < 0.3).all()  # taken for a gap, "d" gives 6
    for filled in (model.impute(truth.assign(kind=None)), *model.draw(truth.assign(kind=None), n=1)):
        assert ((filled.kind == truth.kind).groupby(truth.kind).mean() > 0.7).all()


@pytest.mark.parametrize("low", [6, -3, 500])
def test_values_beyond_the_old_range_are_learned(low):
    def table(rows, seed, low):
        return shop(rows, "c", seed, low)[["weight", "price"]]

    model = vadfast.fit(table(1000, 0, 0).abs(), effort="fast").partial_fit(table(200, 1, low))
    for truth in (table(200, 2, low), table(200, 2, 0)):
        for filled in (
            model.impute(truth.assign(price=np.nan)),
            *model.draw(truth.assign(price=np.nan), n=1),
        ):
            assert (filled.price - truth.price).abs().mean() < 0.3


def test_a_scale_grows_but_the_users_bounds_stay():
    def ratings(rows, top):
        score = np.random.default_rng(top).integers(1, top + 1, rows)
        return pd.DataFrame({"rating": score, "x": score + 0.1 * np.cos(np.arange(rows))})

    for bounds, wanted in ((None, 8), ({"rating": (1, 5)}, 5)):
        model = vadfast.fit(ratings(1000, 5), bounds=bounds, effort="fast").partial_fit(ratings(200, 8))
        assert model.impute({"rating": None, "x": 8.0})["rating"] == wanted


def test_an_update_keeps_amortised_inference_and_rules_with_a_new_category(monkeypatch, tmp_path):
    monkeypatch.setattr(amortised, "_LEAST_ROWS", 0)
    monkeypatch.setattr(amortised, "_AS_GOOD", 9)
    old = shop(1500, "abc", 0)
    model = vadfast.fit(old, effort="fast", bounds={"price": ("weight - 1", None)})
    x = encode(
        model._ensemble.members[0].transform, torch.from_numpy(model._runner.open(old, None).read(slice(50)))
    )
    before = model._ensemble.amortised.encoders[0](x)[0]
    model.partial_fit(shop(100, "abcd", 1)).save(tmp_path / "model")
    torch.testing.assert_close(vadfast.load(tmp_path / "model")._ensemble.amortised.encoders[0](x)[0], before)


def test_an_update_can_take_a_category_past_the_limit_of_indicators(tmp_path):
    def table(classes):
        return pd.DataFrame(
            {"kind": [f"k{each % classes}" for each in range(800)], "x": np.cos(np.arange(800))}
        )

    vadfast.fit(table(60), **TINY).partial_fit(table(70)[:140]).save(tmp_path / "model")
    filled = vadfast.load(tmp_path / "model").impute(table(70).assign(x=np.nan))
    assert filled.notna().all().all()
