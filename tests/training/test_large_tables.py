"""What a huge table gets, with the sizes that set it off made small."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide, rmse
from vadfast.data import memory
from vadfast.data.schema import Column, Schema
from vadfast.inference import amortised
from vadfast.io import parquet
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.persistence import storage
from vadfast.sources import training_data
from vadfast.training import amortised as amortisation
from vadfast.training import shards, trainer

TRUTH = correlated(rows=2003)
TRUTH = TRUTH[TRUTH[:, 0].argsort()]
X = hide(TRUTH)
SHARDED = {"epochs": 3, "hidden": (8,), "latent_dim": 2, "batch_size": 32}


@pytest.fixture
def small_sizes(monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 300)
    monkeypatch.setattr(shards, "_SHARD_BYTES", 40_000)
    monkeypatch.setattr(shards, "_LEAST_BATCHES", 1)
    monkeypatch.setattr(shards, "_BLOCK", 170)


@pytest.fixture
def trainers(monkeypatch):
    made, init = [], trainer.Trainer.__init__
    monkeypatch.setattr(
        trainer.Trainer, "__init__", lambda self, *args: made.append(self) or init(self, *args)
    )
    return made


def explained(latents, truth):
    """The share of the truth's variance that a linear function of the rows' latents explains."""
    design = np.column_stack([latents, np.ones(len(latents))])
    return 1 - (truth - design @ np.linalg.lstsq(design, truth, rcond=None)[0]).var() / truth.var()


def test_by_default_a_sample_is_trained_on_and_every_row_still_has_a_posterior(small_sizes, trainers):
    model = vadfast.fit(X, hidden=(8,), latent_dim=2, effort="fast", members=1)
    assert {each.rows < 700 for each in trainers} == {True}
    assert pickle.loads(pickle.dumps(model)).posteriors is None
    assert explained(model.posteriors.mean[0], TRUTH) > 0.95
    assert rmse(model.impute(X), TRUTH, X) < 0.25


def test_posteriors_are_not_inferred_from_a_table_that_has_changed(small_sizes):
    table = X.copy()
    model = vadfast.fit(table, preset="paper", hidden=(4,), effort="fast", batch_size=500)
    table[:] = model.impute(table)
    with pytest.raises(ValueError, match="X has changed"):
        assert model.posteriors


@pytest.mark.parametrize(
    "options", [{}, {"inference": "encoder"}, {"preset": "paper", "epochs": 30}], ids=str
)
def test_given_epochs_visit_every_row_that_often(small_sizes, trainers, options):
    options = SHARDED | options
    model = vadfast.fit(X, **options)
    last = trainers[-1]
    assert len(last.shards) > 2
    assert last.rows_done == options["epochs"] * len(X)
    assert {int(count) for shard in last.shards for count in shard.latents.steps} == {options["epochs"]}
    assert len(model.history["loss"]) == options["epochs"]
    assert explained(model.posteriors.mean[-1], TRUTH) > 0.9


def test_a_subsample_that_its_forced_rows_make_whole_needs_no_shards(monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 2)
    table = np.eye(3)  # each row holds a column's greatest value
    assert vadfast.fit(table, **TINY).posteriors.mean.shape[1] == 3


def test_shards_mix_a_table_with_a_period(small_sizes, trainers):
    table = correlated(rows=6000)
    table[:, 0] += 100 * (np.arange(6000) % 12 < 6)
    vadfast.fit(table, **SHARDED | {"epochs": 1})
    for shard in trainers[0].shards:
        assert abs((shard.x[:100, 0] > shard.x[:, 0].mean()).float().mean() - 0.5) < 0.2


def test_where_shards_lie_changes_nothing(small_sizes, monkeypatch, tmp_path):
    def result():
        model = vadfast.fit(X, **SHARDED)
        return model.posteriors.mean.tobytes(), model.impute(X[:50]).tobytes()

    in_memory, mapped, memmap = result(), [], np.memmap
    monkeypatch.setattr(memory, "_ROOMY", 100_000 / memory.memory_of())
    monkeypatch.setattr(np, "memmap", lambda *args, **options: mapped.append(1) or memmap(*args, **options))
    assert result() == in_memory
    assert len(mapped) > 10

    # As a GPU would, work on copies.
    move = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda self, *args, **options: move(self, *args, **options).clone()
    )
    assert result() == in_memory


def test_a_job_that_cannot_fit_is_refused_with_the_figure(small_sizes, monkeypatch):
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB of memory.*the decoders. Lower hidden"):
        vadfast.fit(X, hidden=(16384,) * 64, members=256)
    with pytest.raises(ValueError, match="1,000,001 columns, and the limit is 1,000,000"):
        vadfast.fit(np.broadcast_to(0.0, (9, 1_000_001)))
    with pytest.raises(ValueError, match="leave epochs out"):
        vadfast.fit(X, inference="metropolis", epochs=1)
    monkeypatch.setattr(memory, "_ROOMY", 100_000 / memory.memory_of())
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda folder: type("Usage", (), {"free": 1000}))
    with pytest.raises(MemoryError, match=r"needs 0.\d MB beyond memory.*TMPDIR"):
        vadfast.fit(X, **SHARDED)


@pytest.fixture(scope="module")
def quick():
    """A model with amortised inference."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(amortisation, "_LEAST_ROWS", 2000)
        patch.setattr(amortisation, "_EPOCHS", 8)
        patch.setattr(amortisation, "_AS_GOOD", 1.1)
        model = vadfast.fit(X, hidden=(8,), latent_dim=2, effort="fast", members=2)
        assert model._ensemble.amortised is not None
        yield model


def unamortised(model):
    return vadfast.Model(replace(model._ensemble, amortised=None))


def test_amortised_inference_is_as_accurate_and_depends_on_the_row_alone(quick):
    truth = correlated(rows=1000, seed=3)
    partial = hide(truth, seed=4)
    filled, usual = quick.reconstruct(partial), unamortised(quick).reconstruct(partial)
    assert (filled != usual).any(1).mean() > 0.7
    assert rmse(filled, truth, partial) < 1.1 * rmse(usual, truth, partial)
    np.testing.assert_allclose(
        np.vstack([quick.reconstruct(row[None]) for row in partial[:20]]), filled[:20], atol=1e-5
    )


def test_rows_unlike_the_checked_ones_go_the_usual_way(quick):
    odd = np.array([[np.nan] * 6, [3, -3, 3, -3, 3, np.nan]])
    np.testing.assert_array_equal(quick.reconstruct(odd), unamortised(quick).reconstruct(odd))


def test_amortised_inference_that_is_worse_is_not_kept(quick, monkeypatch):
    monkeypatch.setattr(amortisation, "_ROUTES", [amortised.Route(1, 0)])
    monkeypatch.setattr(amortised, "NEWTON_STEPS", 0)
    monkeypatch.setattr(amortised, "_guess", lambda member, encoder, x: x.new_zeros(len(x), 2))
    assert vadfast.fit(X, hidden=(8,), latent_dim=2, effort="fast", members=1)._ensemble.amortised is None
    assert vadfast.fit(X, **TINY)._ensemble.amortised is None


def test_amortised_inference_is_not_tried_where_its_network_would_be_wide(quick):
    schema = Schema((Column("town", "category", tuple(range(5000))),), True)
    assert amortisation.is_worth_trying(quick._ensemble)
    assert not amortisation.is_worth_trying(replace(quick._ensemble, schema=schema))


def test_amortised_inference_is_saved_and_checked(quick, tmp_path):
    quick.save(tmp_path / "model")
    loaded = vadfast.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.reconstruct(X[:200]), quick.reconstruct(X[:200]))
    arrays, info = storage.read(tmp_path / "model")
    for change in ({"members": 9}, {"least_fit": float("nan")}, {"entries": -1}, {"other": 1}):
        storage.write(tmp_path / "altered", arrays, info | {"amortised": info["amortised"] | change})
        with pytest.raises(ValueError, match="damaged"):
            vadfast.load(tmp_path / "altered")


def test_a_few_new_rows_keep_amortised_inference(quick):
    model = pickle.loads(pickle.dumps(quick)).partial_fit(X[::50])
    assert model._ensemble.amortised.members == model._ensemble.members
    assert rmse(model.impute(X), TRUTH, X) < 1.05 * rmse(quick.impute(X), TRUTH, X)


def test_a_parquet_file_that_is_read_ahead_gets_the_arrays_fills(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "batch_rows", lambda columns: 300)
    pd.DataFrame(X).add_prefix("x").to_parquet(tmp_path / "in.parquet")
    with limit_native_threads(2):
        quick.impute(tmp_path / "in.parquet", out=tmp_path / "out.parquet")
    assert quick._ensemble.amortised
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "out.parquet"), quick.impute(X))
