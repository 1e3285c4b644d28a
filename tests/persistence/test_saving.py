import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from numpy.testing import assert_allclose, assert_equal

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.persistence import storage

TABLE = hide(np.exp(correlated(rows=60)))
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    vadfast.fit(TABLE, **TINY).save(path)
    return path


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_loaded_model_is_the_same_model(preset, tmp_path):
    model = vadfast.fit(TABLE.astype(np.float32), preset=preset, effort="fast", bounds=(None, 3))
    model.save(str(tmp_path / "model"))
    loaded = vadfast.load(tmp_path / "model")

    def results(each):
        return (
            each.impute(TABLE),
            each.draw(TABLE, n=2),
            each.sample(4),
            each.log_likelihood(TABLE),
            each.infer(TABLE).std,
        )

    for ours, theirs in zip(results(loaded), results(model), strict=True):
        assert np.asarray(ours).tolist() == np.asarray(theirs).tolist()
    assert_equal(loaded.history, model.history)
    assert loaded.posteriors is None
    assert os.listdir(tmp_path) == ["model"]


def test_format_2_opens():
    model = vadfast.load(FIXTURES / "v2-mixed.safetensors")
    new = pd.DataFrame({"size": [-2.0, None], "count": None, "colour": [None, "red"], "code": None})
    new = new.assign(flag=None, day=None)
    filled = model.impute(new)
    assert model.schema == {
        **{"size": "number", "count": "integer", "colour": "category", "code": "integer"},
        **{"flag": "boolean", "day": "date", "name": "passthrough"},
    }
    assert filled[["colour", "flag"]].to_numpy().tolist() == [["blue", False], ["red", True]]
    assert filled["code"].tolist() == [pytest.approx(70, abs=5), 10]  # a mean, and a dependency
    assert filled["size"][1] > 0.5
    assert filled["day"][0] < pd.Timestamp("2020-06-01") < filled["day"][1]
    assert model.history["held_out_error_rate"][2] < model.history["column_mode_error_rate"][2]


def test_format_4_opens_with_rules_groups_and_time():
    model = vadfast.load(FIXTURES / "v4-structure.safetensors")
    with np.load(FIXTURES / "v4-structure-results.npz") as results:
        filled = model.impute(results["X"])
        # A part that the total determines now informs the follow-up, where the model's guess at it did.
        is_moved = np.isnan(results["X"][:, 2:4]).any(1, keepdims=True) & (np.arange(6) == 5)
        assert_allclose(filled[~is_moved], results["filled"][~is_moved], atol=2e-3)
    assert np.isnan(filled).sum() == 12  # the question that is not asked in a group's first row


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("features.column", 99, "names no column"),
        ("features.level", 7, "do not match"),
        ("features.scale", 0, "out of range"),
        ("normal.covariance", -1, "not positive definite"),
        ("inputs", 99, "names no feature"),
        ("forest.starts", -5, "counts trees"),
        ("donors.splits.inputs", 16, "splits on no input"),
        ("rounding.counts", 10**6, "counts levels"),
        ("networks.weights", np.nan, "not finite"),
        ("donors.counts", -1, "counts donors"),
    ],
)
def test_regressions_that_no_fit_could_make_are_refused(name, value, message, tmp_path):
    arrays, info = storage.read(FIXTURES / "v5" / "neighbours.safetensors")
    arrays[f"block.0.{name}"].flat[0] = value
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        vadfast.load(tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays, info: info["schema"]["columns"][2]["categories"].append("grey"),
        lambda arrays, info: info["schema"]["columns"].pop(0),
        lambda arrays, info: info["found"][0].update(columns=[0, 60]),
        lambda arrays, info: info["found"][0].update(clauses=99),
        lambda arrays, info: info["found"].append({"columns": [0, 2], "signs": [1, -1], "low": 0, "high": 1}),
        lambda arrays, info: arrays["clauses"][:, 2:].fill(3),
        lambda arrays, info: arrays["clauses"][:, 0].fill(np.nan),
    ],
)
def test_a_schema_or_dependency_that_disagrees_is_refused(change, tmp_path):
    arrays, info = storage.read(FIXTURES / "v2-mixed.safetensors")
    change(arrays, info)
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match="damaged"):
        vadfast.load(tmp_path / "model")


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays, info: info["settings"].update(hidden=[9]),
        lambda arrays, info: info["settings"].update(members=3),
        lambda arrays, info: info["settings"].update(latent_dim=None),
        lambda arrays, info: arrays.update({"0.weights": arrays["0.weights"][:-1]}),
        lambda arrays, info: arrays.update({"1.bank.z": arrays["1.bank.z"] * np.nan}),
        lambda arrays, info: arrays.pop("transform.gain"),
    ],
)
def test_parts_that_disagree_never_reach_the_kernels(saved, change, tmp_path):
    arrays, info = storage.read(saved)
    change(arrays, info)
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match="damaged"):
        vadfast.load(tmp_path / "model")


def test_a_newer_or_foreign_file_is_explained(saved, tmp_path):
    path = tmp_path / "model"
    safetensors.numpy.save_file(safetensors.numpy.load_file(saved), path, {"vadfast_format_version": "99"})
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        vadfast.load(path)
    for write in (
        lambda: safetensors.numpy.save_file({"a": np.ones(2)}, path),
        lambda: torch.save([1], path),
    ):
        write()
        with pytest.raises(ValueError, match="not a vadfast model"):
            vadfast.load(path)
    with pytest.raises(FileNotFoundError):
        vadfast.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file(saved, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        vadfast.load(saved).save(tmp_path / "model")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model", b"old")]


def test_saving_over_a_private_file_keeps_it_private(saved, tmp_path):
    (tmp_path / "model").touch(mode=0o600)
    vadfast.load(saved).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600


def test_a_model_of_3000_mixed_rows_takes_little_over_a_megabyte_and_loses_nothing(tmp_path):
    frame = pd.DataFrame(hide(correlated(rows=3000, columns=14))).add_prefix("x")
    for name in frame.columns[5:]:
        frame[name] = pd.qcut(frame[name], 6, labels=list("abcdef"))
    model = vadfast.fit(frame, epochs=1)
    model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 1.5e6
    for drawn in zip(
        *(each.draw(frame[:99], n=2) for each in (model, vadfast.load(tmp_path / "model"))), strict=True
    ):
        pd.testing.assert_frame_equal(*drawn, check_exact=True)
