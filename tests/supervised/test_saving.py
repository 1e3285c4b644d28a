import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast import VADClassifier, VADRegressor, cli
from vadfast.loading import load_generator
from vadfast.persistence import storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"hidden": (8,), "epochs": 2, "prediction_samples": 16, "generator_options": TINY | {"members": 1}}
X, Y = hide(correlated(60, 3)), correlated(60, 3)[:, 0]
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": pd.cut(X[:, 2], [-9, 0, 9], labels=["low", "high"])})


def through_a_file(estimator, path, **modules):
    estimator.save(path / "saved")
    return vadfast.load(path / "saved", **modules)


@pytest.mark.parametrize(
    "options",
    [
        {"training": "joint", "kinds": {"a": "number"}},
        {"generator": "miwae", "training": "joint"},
        {"training": "impute", "missing_values": -1},
        {"generator": "learnable", "epochs": None},
        {"generator": "channels"},
    ],
)
def test_a_loaded_regressor_is_the_same_regressor(options, tmp_path):
    regressor = VADRegressor(**SMALL | options).fit(FRAME, Y)
    loaded = through_a_file(regressor, tmp_path)
    assert type(loaded) is VADRegressor
    assert loaded.get_params() == regressor.get_params()
    assert loaded.held_out_loss_ == regressor.held_out_loss_
    assert_array_equal(loaded.feature_names_in_, ["a", "b", "c"])
    assert_array_equal(loaded.predict(FRAME, return_std=True), regressor.predict(FRAME, return_std=True))


@pytest.mark.parametrize(
    "classes",
    [
        [False, True],
        ["é", "no"],
        np.array(["a", "b"], object),
        np.uint8([3, 200]),
        [2**60, 2**60 + 1],
        [1.0, 2.0],
    ],
)
def test_labels_keep_their_type(classes, tmp_path):
    classifier = VADClassifier(**SMALL, generator="zero").fit(X, np.array(classes)[(Y > 0).astype(int)])
    assert_array_equal(through_a_file(classifier, tmp_path).predict(X), classifier.predict(X), strict=True)


def test_a_generator_that_was_passed_in_comes_back_as_one(tmp_path):
    model = vadfast.fit(X, **TINY)
    regressor = VADRegressor(**SMALL | {"generator_options": None}, generator=model).fit(X, Y)
    assert_array_equal(clone(through_a_file(regressor, tmp_path)).fit(X, Y).predict(X), regressor.predict(X))
    assert_array_equal(load_generator(tmp_path / "saved").impute(X), model.impute(X))


def test_a_baseline_has_no_generator_to_impute_with(tmp_path):
    assert through_a_file(VADRegressor(generator="zero", epochs=1).fit(X, Y), tmp_path).generator_ is None
    with pytest.raises(ValueError, match="no generator to fill gaps"):
        load_generator(tmp_path / "saved")
    with pytest.raises(ValueError, match="leave decoder= out"):
        vadfast.load(tmp_path / "saved", decoder=nn.Linear(2, 3))
    with pytest.raises(ValueError, match="leave predictor= out"):
        vadfast.load(tmp_path / "saved", predictor=nn.Linear(3, 2))
    with pytest.raises(NotFittedError):
        VADRegressor().save(tmp_path / "saved")


def test_a_users_modules_are_saved_as_weights(tmp_path):
    options = {"generator_options": {"decoder": nn.Linear(2, 3), "epochs": 2}, "predictor": nn.Linear(3, 2)}
    regressor = VADRegressor(**SMALL | options, training="joint").fit(X, Y)
    modules = {"decoder": nn.Linear(2, 3), "predictor": nn.Linear(3, 2)}
    loaded = through_a_file(regressor, tmp_path, **modules)
    assert_array_equal(loaded.predict(X), regressor.predict(X))
    assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), regressor.predict(X))
    assert (loaded.predictor, loaded.generator_options["decoder"]) == (
        modules["predictor"],
        modules["decoder"],
    )
    assert torch.equal(modules["predictor"].weight, regressor._fitted.network.body.weight)
    for name in modules:
        with pytest.raises(ValueError, match=f"pass an instance as {name}="):
            vadfast.load(tmp_path / "saved", **modules | {name: None})
        with pytest.raises(ValueError, match=f"{name} is not like"):
            vadfast.load(tmp_path / "saved", **modules | {name: nn.Linear(4, 4)})


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, info: arrays.pop("predictor.gain"),
        lambda arrays, info: arrays.update({"predictor.body.biases.0": np.zeros(1, np.float32)}),
        lambda arrays, info: arrays["predictor.body.matrices.1"].fill(np.nan),
        lambda arrays, info: info.pop("predictor"),
        lambda arrays, info: info["predictor"]["recipe"].update(method="other"),
        lambda arrays, info: info["predictor"]["recipe"].update(hidden=[9]),
        lambda arrays, info: info["predictor"].update(outcome={"centre": 0, "scale": 1}),
        lambda arrays, info: info["estimator"].update(kind="regressor"),
        lambda arrays, info: info["estimator"]["options"].update(other=1),
        lambda arrays, info: info["estimator"]["attributes"].update(
            classes_={"array": ["<i8", {"list": [1]}]}
        ),
        lambda arrays, info: info["estimator"]["attributes"].pop("n_features_in_"),
        lambda arrays, info: info["estimator"]["attributes"].update(n_features_in_=2),
        lambda arrays, info: info["estimator"]["attributes"].update(feature_names_in_=None),
        lambda arrays, info: info["estimator"]["attributes"].update(classes_={"list": ["no", "yes"]}),
        lambda arrays, info: info["estimator"]["options"].update(hidden={"array": []}),
        lambda arrays, info: info["estimator"]["options"].update(hidden={"array": ["(9,)i8", 1]}),
    ],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    arrays, info = storage.read(FIXTURES / "v3-classifier.safetensors")
    damage(arrays, info)
    storage.write(tmp_path / "damaged", arrays, info)
    with pytest.raises(ValueError, match="damaged"):
        vadfast.load(tmp_path / "damaged")


def test_a_file_cannot_set_the_width_of_its_classes(tmp_path):
    arrays, info = storage.read(FIXTURES / "v3-classifier.safetensors")
    info["estimator"]["attributes"]["classes_"]["array"][0] = "<U1000000"
    storage.write(tmp_path / "wide", arrays, info)
    assert_array_equal(vadfast.load(tmp_path / "wide").classes_, np.array(["no", "yes"]), strict=True)


def test_the_command_line_imputes_with_an_estimators_generator(tmp_path):
    saved, given, filled = FIXTURES / "v3-classifier.safetensors", tmp_path / "in.csv", tmp_path / "out.csv"
    frame = FRAME[:12].dropna(how="all")
    frame.to_csv(given, index=False)
    assert cli.main(["impute", str(given), "-o", str(filled), "--model", str(saved), "--quiet"]) == 0
    expected, found = vadfast.load(saved).generator_.impute(frame), pd.read_csv(filled)
    assert_allclose(found[["a", "b"]], expected[["a", "b"]], atol=1e-4, equal_nan=False)
    assert found["c"].tolist() == expected["c"].tolist()


def test_files_of_version_3_predict_as_well_as_they_did():
    classifier, regressor = (
        vadfast.load(FIXTURES / f"v3-{kind}.safetensors") for kind in ("classifier", "regressor")
    )
    assert classifier.classes_.tolist() == ["no", "yes"]
    with np.load(FIXTURES / "v3-predictions.npz") as old:
        chances = classifier.predict_proba(FRAME[:12]), old["probabilities"]
        means = regressor.predict(X[:12]), old["mean_and_std"][0]
    for (found, expected), labels in ((chances, np.eye(2)[1 * (Y[:12] > 0)]), (means, Y[:12])):
        # By the triangle inequality, the error has then changed by under 5%.
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected - labels)
