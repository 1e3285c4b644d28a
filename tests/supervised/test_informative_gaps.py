"""The predictor uses the gaps that say something about the label, and no others."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss
from torch import nn

import vadfast
from benchmarks.prediction.gaps import simulate
from tests.tables import TINY, correlated, hide
from vadfast import VADClassifier, VADRegressor
from vadfast.persistence import storage
from vadfast.supervised import selection
from vadfast.supervised.outcomes import Classes
from vadfast.supervised.screening import informative

SMALL = {"hidden": (16,), "epochs": 8, "learning_rate": 0.03, "prediction_samples": 32}
ONE = TINY | {"members": 1}
WHOLE, RANDOM = correlated(600, 4), np.random.default_rng(1)
FRAME = pd.DataFrame(hide(WHOLE[:, :3]), columns=list("abc")).assign(whole=WHOLE[:, 3])
FRAME.insert(0, "kind", pd.Categorical(RANDOM.choice(["x", "y", None], 600)))
UNSTATED = FRAME["kind"].isna().to_numpy()
RISK = RANDOM.random(600) < np.where(UNSTATED, 0.85, 0.15)


@pytest.fixture(scope="module")
def generator():
    return vadfast.fit(FRAME, **ONE)


@pytest.fixture(scope="module")
def classifier(generator):
    return VADClassifier(**SMALL | {"epochs": None}, generator=generator).fit(FRAME, RISK)


def risks(classifier):
    chance = classifier.predict_proba(FRAME)[:, 1]
    return chance[UNSTATED].mean(), chance[~UNSTATED].mean()


def test_the_default_finds_the_gap_that_matters(classifier):
    assert "kind" in classifier.informative_gaps_
    assert_allclose(risks(classifier), [0.85, 0.15], atol=0.1)


@pytest.mark.parametrize(
    "options", [{"training": "joint"}, {"training": "impute"}, {"predictor": nn.Linear(6, 2)}], ids=str
)
def test_so_do_the_other_ways_to_train_and_a_users_network(generator, options):
    found = VADClassifier(**SMALL, **options, generator=generator).fit(FRAME, RISK)
    assert_allclose(risks(found), [0.85, 0.15], atol=0.15)


def test_what_was_published_and_what_was_switched_off_see_no_flags(generator):
    paper = vadfast.fit(FRAME, **ONE, preset="paper")
    for options in (
        {"generator": generator, "use_gaps": False},
        {"generator": paper},
        {"generator": "zero", "use_gaps": True},
    ):
        assert VADClassifier(**SMALL, **options).fit(FRAME, RISK).informative_gaps_ == []
    every = VADClassifier(**SMALL, generator=paper, use_gaps=True).fit(FRAME, RISK)
    assert every.informative_gaps_ == ["kind", "a", "b", "c"]


def test_a_gap_in_a_column_that_had_none_is_averaged_over(classifier):
    emptied = classifier.predict_proba(FRAME[:100].assign(whole=np.nan))
    assert np.abs(emptied - classifier.predict_proba(FRAME[:100])).mean() < 0.05


@pytest.mark.parametrize("training", ["separate", "impute"])
def test_a_regressor_uses_the_gaps_of_a_constant_column(training):
    X = np.column_stack([WHOLE[:, 0], np.where(UNSTATED, np.nan, 1)])
    regressor = VADRegressor(**SMALL, generator_options=ONE, training=training)
    regressor.fit(X, X[:, 0] + 3 * UNSTATED)
    assert regressor.informative_gaps_ == [1]
    assert_allclose(regressor.predict([[0, np.nan], [0, 1]]), [3, 0], atol=0.4)


@pytest.mark.parametrize("training", ["separate", "joint"])
def test_the_held_out_rows_can_refuse_the_flags(generator, training, monkeypatch):
    """The proposed network is spoiled, after joint training has moved the generator."""
    train, y = selection.train, WHOLE[:, 3]

    def spoiled(objective, recipe, progress):
        losses = train(objective, replace(recipe, epochs=1), progress)
        objective.task.network.shift.fill_(5)
        return losses

    monkeypatch.setattr(selection, "informative", lambda task, *_: (task.missing.any(0), 3.0))
    monkeypatch.setattr(selection, "train", spoiled)
    options = SMALL | {"epochs": None, "generator": generator, "training": training, "importance_samples": 1}
    found, plain = (
        VADRegressor(**options, use_gaps=each).fit(FRAME[:100], y[:100]) for each in ("auto", False)
    )
    assert found.informative_gaps_ == []
    assert found.held_out_loss_ == plain.held_out_loss_
    assert torch.equal(
        found.generator_._ensemble.members[0].decoder.weights,
        plain.generator_._ensemble.members[0].decoder.weights,
    )
    assert_array_equal(found.predict(FRAME.dropna()), plain.predict(FRAME.dropna()))


class Zeroed:
    """Stands for the inputs of a table of standard normal numbers."""

    classes, transform = (), SimpleNamespace(columns=20)
    __call__ = staticmethod(torch.nan_to_num)


def screened(chance, seed, base=0.5, share=0.2):
    """The columns proposed if a predictor says `base`, and the truth is `chance(x, gaps)`."""
    random = torch.Generator().manual_seed(seed)
    x, gaps = torch.randn(3000, 20, generator=random), torch.rand(3000, 20, generator=random) < share
    y, outcome = torch.rand(3000, generator=random) < chance(x, gaps), Classes(2)
    task = SimpleNamespace(x=x.masked_fill(gaps, np.nan), missing=gaps, weights=torch.ones(3000))
    task.network, task.outcome = SimpleNamespace(features=Zeroed()), outcome
    residuals = outcome.residuals(torch.tensor([1 - base, base]).expand(3000, 2), y)
    return informative(task, torch.arange(3000), *residuals)[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("base", "share"), [(0.5, 0.2), (0.01, 0.2), (0.01, 0.003)])
def test_false_alarms_are_rare_even_with_rare_classes_and_gaps(base, share):
    assert sum(bool(screened(lambda x, gaps: base, seed, base, share)) for seed in range(40)) <= 4


@pytest.mark.parametrize(
    ("logit", "expected"),
    [
        (lambda x, gaps: 2 * (gaps[:, 3] - 0.2), {3}),
        (lambda x, gaps: 2 * gaps[:, 3] * x[:, 5], {3}),
        (lambda x, gaps: 3 * gaps[:, 3] * (x[:, 5].abs() - 0.7), {3}),
        (lambda x, gaps: 6 * (gaps[:, 3] - 0.2) * (gaps[:, 5] - 0.2), {3, 5}),
        (lambda x, gaps: 0.3 * (gaps.sum(1) - 4), set(range(20))),
    ],
    ids=["alone", "times a value", "times a size", "times a gap", "count"],
)
def test_the_tests_find_each_sort_of_effect(logit, expected):
    for seed in range(3):
        found = screened(lambda x, gaps: logit(x, gaps.float()).sigmoid(), seed)
        assert expected <= set(found)
        assert len(found) <= len(expected) + 2


def test_flags_are_saved_and_checked(classifier, tmp_path):
    classifier.save(tmp_path / "saved")
    for opened in (vadfast.load(tmp_path / "saved"), pickle.loads(pickle.dumps(classifier))):
        assert opened.informative_gaps_ == classifier.informative_gaps_
        assert_array_equal(opened.predict_proba(FRAME[:40]), classifier.predict_proba(FRAME[:40]))
    for damage in (
        lambda arrays, info: arrays["predictor.flags.columns"].fill(5),
        lambda arrays, info: arrays["predictor.flags.columns"].fill(-1),
        lambda arrays, info: arrays.pop("predictor.shift"),
        lambda arrays, info: info["predictor"].update(flags=0),
    ):
        arrays, info = storage.read(tmp_path / "saved")
        damage(arrays, info)
        storage.write(tmp_path / "damaged", arrays, info)
        with pytest.raises(ValueError, match="damaged"):
            vadfast.load(tmp_path / "damaged")


def test_a_short_table_is_predicted_better_than_by_a_coin():
    """Stopped by 30 held-out rows, the first had a log loss of 1.09, and the second learned nothing."""
    losses = []
    for rows, seed in ((3300, 0), (1300, 7)):
        X, y = simulate("one", rows, seed)
        classifier = VADClassifier(random_state=seed, prediction_samples=128).fit(X[:300], y[:300])
        losses.append(log_loss(y[300:1300], classifier.predict_proba(X[300:1300])))
    assert np.mean(losses) < np.log(2)
