import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import Pipeline

from tests.tables import TINY, correlated, hide
from vadfast import VADClassifier, VADRegressor

SMALL = {"hidden": (8,), "epochs": 3, "prediction_samples": 16, "generator_options": TINY | {"members": 1}}
X, Y = hide(correlated(90, 3)), correlated(90, 3)[:, 0]
FRAME, WEIGHTS = pd.DataFrame(X, columns=list("abc")), np.resize([0, 1, 4], 90)


@pytest.mark.parametrize(
    "options",
    [{"generator": "zero", "epochs": None}, {"training": "separate"}, {"training": "joint"}],
    ids=str,
)
def test_weights_set_the_odds_between_rows_that_look_alike(options):
    rows, y = np.repeat(X[:60], 2, axis=0), np.resize([0, 1], 120)
    options, weights = SMALL | {"epochs": 20, "learning_rate": 0.03} | options, 1 + 3 * y
    chance = VADClassifier(**options).fit(rows, y, weights).predict_proba(rows)[:, 1]
    assert chance.mean() == pytest.approx(0.8, abs=0.07)
    assert VADRegressor(**options).fit(rows, y, weights).predict(rows).mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.from_pandas, pa.table])
def test_a_row_of_weight_zero_is_left_out(container):
    kept, wild = WEIGHTS > 0, FRAME.copy()
    wild[~kept] = 1e9
    found = VADRegressor(**SMALL).fit(container(wild), np.where(kept, Y, 1e300), WEIGHTS)
    expected = VADRegressor(**SMALL).fit(
        container(FRAME[kept].reset_index(drop=True)), Y[kept], WEIGHTS[kept]
    )
    assert_array_equal(found.predict(container(FRAME)), expected.predict(container(FRAME)))


def test_a_class_of_weight_zero_keeps_its_column():
    classifier = VADClassifier(**SMALL, generator="zero").fit(X, np.resize(list("abc"), 90), WEIGHTS)
    assert classifier.classes_.tolist() == list("abc")
    assert classifier.predict_proba(X)[:, 0].max() < 0.05


def test_only_the_ratios_of_weights_count():
    regressor = VADRegressor(**SMALL, generator="zero")
    expected = regressor.fit(X, Y).predict(X)
    for weights in (np.full(90, 1e308), [1e-300] * 90, torch.full((90,), 3), pd.Series([True] * 90)):
        assert_array_equal(regressor.fit(X, Y, sample_weight=weights).predict(X), expected)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "one number for each of X's 3 rows"),
        (2.0, "one number for each"),
        ([1, -1, 1], "not negative"),
        ([1, np.inf, 1], "finite"),
        ([1, None, 1], "no gaps"),
        (np.ma.array([1, 1, 1], mask=[0, 1, 0]), "no gaps"),
        (["1", "2", "3"], "numbers"),
        ([0, 0, 1], "zero for every row that has a label"),
    ],
)
def test_bad_weights_are_named(weights, message):
    regressor = VADRegressor(generator="zero", epochs=1).fit(X[:3], Y[:3])
    for call in (regressor.score, regressor.fit):
        with pytest.raises(ValueError, match=f"sample_weight .*{message}"):
            call(X[:3], [1, 2, None], weights)


def test_weights_pass_through_a_pipeline_and_are_routed_to_fit_and_score():
    regressor, train, test = VADRegressor(**SMALL, generator="zero"), slice(45, None), slice(45)
    alone = clone(regressor).fit(X[train], Y[train], WEIGHTS[train])
    expected = r2_score(Y[test], alone.predict(X[test]), sample_weight=WEIGHTS[test])
    piped = Pipeline([("last", regressor)]).fit(X[train], Y[train], last__sample_weight=WEIGHTS[train])
    assert_allclose(piped.score(X[test], Y[test], sample_weight=WEIGHTS[test]), expected)
    with sklearn.config_context(enable_metadata_routing=True):
        regressor.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        routed = cross_validate(piped, X, Y, cv=KFold(2), params={"sample_weight": WEIGHTS})
    assert_allclose(routed["test_score"][0], expected)
