"""A default model file holds no training row, nor anything from which one can be read back."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import vadfast
from tests.tables import TINY
from vadfast.model.bank import hash_rows
from vadfast.training.finalisation import _has_copies


def households(rows, seed):
    """Members share most of their cells, so that stored rows would be the best guide to a gap."""
    random = np.random.default_rng(seed)
    shared = random.normal(50, 10, (rows // 3, 8)).repeat(3, axis=0)
    return np.column_stack([shared, random.normal(500, 100, (len(shared), 2))]).round(1)


def exact_scores(rows, seed, values=150):
    """Two whole numbers fix a row, so a latent that is near the row's decodes to it."""
    a, b = np.random.default_rng(seed).integers(0, values, (2, rows))
    return np.column_stack([a, b, a + b, a - b]).astype(float)


def test_no_array_of_a_file_holds_a_column_or_the_hashes_of_the_rows(tmp_path):
    table = households(600, 0)
    vadfast.fit(table).save(tmp_path / "model")
    hashes = hash_rows(torch.from_numpy(table)).numpy()
    own = table[:, -2:]
    for name, array in load_file(tmp_path / "model").items():
        assert len(table) not in array.shape, name
        assert not np.isin(hashes, array).any(), name
        for cells in (own, (own - own.mean(0)) / own.std(0)):
            assert np.isin(cells.astype(np.float32), array.astype(np.float32)).mean() < 0.2, name


def shares_in_the_bank(model, decimals, *tables):
    members = model._ensemble.members
    decoded = torch.cat([each.best_guess(each.expectation(each.decoded)) for each in members]).numpy()
    entries = set(map(tuple, decoded.round(decimals)))
    return [np.mean([tuple(row) in entries for row in rows]) for rows in tables]


@pytest.mark.parametrize(("make", "decimals"), [(households, 1), (exact_scores, 0)])
def test_the_bank_decodes_to_no_more_training_rows_than_unseen_ones(make, decimals, tmp_path):
    table, unseen = make(600, 0), make(6000, 1)
    vadfast.fit(table).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    trained, others = shares_in_the_bank(model, decimals, table, unseen)
    assert trained <= others + 0.01
    model.partial_fit(make(60, 2))
    trained, others = shares_in_the_bank(model, decimals, table, unseen)
    assert trained <= others + 0.01


def test_a_large_update_brings_no_old_row_back():
    """Left where they were, the old entries would decode to 7% of the old rows."""
    table, unseen, new = (exact_scores(rows, seed, 1000) for seed, rows in enumerate((600, 6000, 600)))
    model = vadfast.fit(table).partial_fit(new)
    trained, others = shares_in_the_bank(model, 0, table, unseen)
    assert trained <= others + 0.01
    assert _has_copies(model._ensemble, [], [])  # for the next update, whatever its own rows show


def clinic(tmp_path):
    """Row 7 has the only rare diagnosis, and row 42 the only gap. Gives the rows, and the file's arrays."""
    numbers = np.random.default_rng(0).normal(size=(300, 8))
    table = pd.DataFrame(numbers).add_prefix("x").assign(diagnosis=np.tile(["a", "b"], 150))
    table.loc[7, "diagnosis"], table.loc[42, "x7"] = "rare", np.nan
    vadfast.fit(table, effort="fast").save(tmp_path / "model")
    arrays = load_file(tmp_path / "model")
    return numbers, {name.removeprefix("block.0."): array for name, array in arrays.items()}


def test_the_only_row_with_a_gap_is_not_the_difference_of_two_means(tmp_path):
    numbers, block = clinic(tmp_path)
    sums = block["normal.counts"][:, None] * block["observed.mean"]
    guess = (sums[0] - sums[7]) * block["features.scale"] + block["features.centre"]
    assert np.abs(guess[:7] - numbers[42, :7]).mean() > 0.3


def test_nothing_is_learned_of_the_only_row_of_a_class(tmp_path):
    _, block = clinic(tmp_path)
    rare = len(block["normal.mean"]) - 1
    assert block["features.level"][rare] == 2
    assert np.flatnonzero(block["normal.covariance"][rare]).tolist() == [rare]
    assert not block["slopes"][rare].any()
    assert block["forest.starts"][rare] == block["forest.starts"][rare + 1]


def test_a_pickle_without_its_posteriors_has_no_hashes():
    table = households(300, 0)
    model = vadfast.fit(table, epochs=2)
    model.posteriors = None
    stored = pickle.dumps(model)
    assert sum(each.tobytes() in stored for each in hash_rows(torch.from_numpy(table)).numpy()) < 5


@pytest.mark.parametrize(
    ("name", "people", "kind"),
    [
        *((name, 60, "passthrough") for name in ("patient_id", "ID", "Patient name", "subject", "customer")),
        *(("patient_id", 8, "passthrough"), ("employee", 150, "passthrough")),
        *(("student", 2, "category"), ("store_id", 60, "category"), ("patient_ward", 30, "category")),
    ],
)
def test_text_that_names_people_is_not_stored_however_few_they_are(name, people, kind, tmp_path):
    person = np.arange(4 * people) % people
    table = pd.DataFrame({name: [f"MRN-{each}" for each in person], "pay": 1000.0 + 37 * person})
    with warnings.catch_warnings(action="ignore"):
        model = vadfast.fit(table, **TINY)
    model.save(tmp_path / "model")
    assert model.schema[name] == kind
    assert (b"MRN-" in (tmp_path / "model").read_bytes()) == (kind == "category")
