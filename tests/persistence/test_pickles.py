"""What was written against commit 0a9b0d0 still works: its pickles, its names and its arguments.

That commit made everything in fixtures/pickles. The models were fitted on `X`, with banks of 768 entries to
keep the files small, and results.npz holds what they gave there. test_migrations.py checks their fills.
"""

import inspect
import json
import pickle
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import vadfast
from tests.tables import correlated, hide

FIXTURES = Path(__file__).parents[1] / "fixtures" / "pickles"
SIGNATURES = json.loads((FIXTURES / "signatures.json").read_text())
WHOLE = correlated(60, 4, noise=0.3)
WHOLE[:, 3] = WHOLE[:, 3] > 0  # fitted as a category
X, Y = hide(WHOLE), WHOLE[:, 0] + WHOLE[:, 1]

ANSWERS = {
    "model": lambda model: {
        "mean": model.posteriors.mean,
        "std": model.posteriors.std,
        "loss": model.history["loss"],
    },
    "classifier": lambda classifier: {"loss": classifier.held_out_loss_},
    "baseline": lambda classifier: {"probabilities": classifier.predict_proba(X)},
    "posterior": vars,
    "pooled": vars,
}


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def arguments(function):
    """The names that may go by position, in order, and each name's default as text."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {
        "positional": [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD],
        "defaults": {
            each.name: None if each.default is each.empty else repr(each.default) for each in parameters
        },
    }


@pytest.mark.parametrize("name", ANSWERS)
def test_a_pickle_holds_the_results_that_it_held(name):
    opened = unpickled(name)
    for each in (opened, pickle.loads(pickle.dumps(opened))):
        with np.load(FIXTURES / "results.npz") as results:
            for key, found in ANSWERS[name](each).items():
                assert_allclose(found, results[f"{name}.{key}"], atol=1e-5, equal_nan=False, err_msg=key)


def test_a_pickled_predictor_predicts_as_well_as_it_did():
    chances, means = unpickled("classifier").predict_proba(X), unpickled("regressor").predict(X)
    with np.load(FIXTURES / "results.npz") as old:
        old_chances, old_means = old["classifier.probabilities"], old["regressor.mean and std"][0]
    for found, expected, labels in ((chances[:, 0], old_chances[:, 0], Y > 0), (means, old_means, Y)):
        assert np.linalg.norm(found - labels) == pytest.approx(np.linalg.norm(expected - labels), rel=0.05)


def test_a_pickled_estimator_keeps_its_options_and_labels():
    imputer, classifier = unpickled("imputer"), unpickled("classifier")
    assert imputer.get_params()["kinds"] == classifier.get_params()["kinds"] == {3: "category"}
    assert imputer.get_feature_names_out()[[0, -1]].tolist() == ["x0", "missingindicator_x3"]
    assert_array_equal(classifier.classes_, ["high", "low"])


def test_what_was_pickled_can_be_trained_again():
    assert np.isfinite(unpickled("model").partial_fit(X).impute(X)).all()
    assert np.isfinite(clone(unpickled("imputer")).fit_transform(X)).all()
    assert np.corrcoef(clone(unpickled("regressor")).fit(X, Y).predict(X), Y)[0, 1] > 0.5


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_name_takes_the_arguments_that_it_took(name):
    found, old = attrgetter(name)(vadfast), SIGNATURES[name]
    if old is not None:  # it is None for a module, a property, and Model, which users do not construct
        new = arguments(found)
        assert new["positional"][: len(old["positional"])] == old["positional"]
        assert new["defaults"].items() >= old["defaults"].items()
        assert all(new["defaults"][added] is not None for added in new["defaults"].keys() - old["defaults"])


def test_the_public_names_are_still_exported():
    for prefix, module in {"": vadfast, "masks.": vadfast.masks, "kernels.": vadfast.kernels}.items():
        names = {name.removeprefix(prefix) for name in SIGNATURES if name.startswith(prefix)}
        assert {name for name in names if "." not in name} <= set(module.__all__)
