"""Files and pickles of every format open whole, and fill about as well as they did.

The commit that made each fixture in the folders v1 to v5 measured its error. For the others, the
folder `samples` has rows that each generated, and its error on those at 029ccb2, which kept their fills.
"""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

import vadfast
from tests.persistence.fixtures import (
    FIXTURES,
    NAMES,
    error,
    fill_error,
    households,
    visits,
    voyages,
    with_gaps,
)
from vadfast.persistence import storage

pytestmark = pytest.mark.filterwarnings("ignore:X has values far outside")
EARLY_ERRORS = json.loads((FIXTURES / "samples" / "errors.json").read_text())
STORED = [
    (f"v{version}", name)
    for version in (1, 2, *range(4, storage.FORMAT_VERSION + 1))  # those of format 3 are among the others
    for name in json.loads((FIXTURES / f"v{version}" / "errors.json").read_text())
]


def opened(path, **modules):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else vadfast.load(path, **modules)


@pytest.mark.parametrize("name", EARLY_ERRORS)
def test_an_early_model_fills_as_well_as_it_did_and_can_be_saved_again(name, tmp_path):
    path = name.replace("-", "/") + ".pickle" if name.startswith("pickles") else f"{name}.safetensors"
    modules = {"decoder": torch.nn.Linear(2, 4)} if name == "v1-module" else {}
    stored = opened(FIXTURES / path, **modules)
    model = getattr(stored, "generator_", None) or getattr(stored, "model_", stored)
    truth = pd.read_parquet(FIXTURES / "samples" / f"{name}.parquet")
    found = fill_error(model, truth)
    assert found == pytest.approx(EARLY_ERRORS[name], rel=0.05)
    model.save(tmp_path / "model")
    assert fill_error(vadfast.load(tmp_path / "model", **modules), truth) == found


def test_format_3_keeps_its_encoders():
    assert opened(FIXTURES / "v3-encoder.safetensors")._ensemble.members[0].encoder is not None
    assert opened(FIXTURES / "v3-shortcut.safetensors")._ensemble.amortised is not None


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize(("folder", "name"), STORED)
def test_a_stored_model_has_the_error_that_it_had(folder, name, suffix):
    errors = json.loads((FIXTURES / folder / "errors.json").read_text())
    assert error(name, opened(FIXTURES / folder / f"{name}.{suffix}")) == pytest.approx(
        errors[name], rel=0.05
    )


@pytest.mark.parametrize("name", [name for folder, name in STORED if folder == "v4"])
def test_format_4_loses_only_its_biased_networks_and_what_it_held_of_rows(name, tmp_path):
    old = FIXTURES / "v4" / f"{name}.safetensors"
    vadfast.load(old).save(tmp_path / "new")
    before, after = map(safetensors.numpy.load_file, (old, tmp_path / "new"))
    kept = {array.tobytes() for array in after.values()}
    before |= {key: each.mean(0, np.float32) for key, each in before.items() if key.endswith("bank.log_std")}
    np.testing.assert_array_equal(after["clauses"][:, :3], before.pop("lookups")[:, 2:])  # the dependencies
    gone = r"info|sha256|.*bank\.tags|block\.\d+\.(networks|neighbours|residuals|choices)\..*"
    assert not [key for key in before if not re.fullmatch(gone, key) and before[key].tobytes() not in kept]
    of_rows = [key for key in before if re.search(r"tags|neighbours\.x|residuals\.values", key)]
    assert of_rows
    assert not [key for key in of_rows if before[key].size and before[key].tobytes() in kept]


@pytest.mark.parametrize("name", NAMES)
def test_todays_fixture_has_the_layout_that_is_written_today(name, tmp_path):
    """If it has not, make the fixtures again, or raise the format's version if that one is released."""
    path = FIXTURES / f"v{storage.FORMAT_VERSION}" / f"{name}.safetensors"
    vadfast.load(path).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_format_4_keeps_its_rules_dependencies_and_posteriors(suffix):
    shown = with_gaps(visits(2), 2)
    filled = opened(FIXTURES / "v4" / f"structure.{suffix}").impute(shown)
    np.testing.assert_allclose(filled["total"], filled["a"] + filled["b"], atol=1e-9, equal_nan=False)
    assert filled["follow_up"].isna().tolist() == (shown["visit"] == 0).tolist()

    model, truth = opened(FIXTURES / "v4" / f"neighbours.{suffix}"), households(2)
    assert model.impute(truth.assign(code=np.nan))["code"].tolist() == truth["code"].tolist()
    assert (model.posteriors is None) == (suffix == "safetensors")


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_format_5_keeps_its_found_rules_seasons_chains_and_analysis(suffix):
    model, shown = opened(FIXTURES / "v5" / f"voyages.{suffix}"), with_gaps(voyages(2), 2)
    assert model.rules == ["sea <= waves", "log never falls over time"]
    assert model.schema["heading"] == "angle"
    structure = model._structure
    assert [len(structure.states.calendar.seasons) > 0, len(structure.chains)] == [True, 1]
    drawn = pd.concat(model.draw(shown, n=3)).query("fuel > -999")
    assert np.polyfit(drawn["sea"], drawn["fuel"], 2)[0] == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("name", ["neighbours", "classifier"])
def test_a_pickle_from_a_later_release_is_refused(name, monkeypatch):
    model = opened(FIXTURES / "v4" / f"{name}.pickle")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        data = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"pickle has format version 99.*upgrade"):
        pickle.loads(data)
