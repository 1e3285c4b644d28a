import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.sources import training_data
from vadfast.training import checkpoint, trainer

ROOT = Path(__file__).parents[2]
X = hide(correlated())


def saved(model, folder):
    model.save(folder / "model")
    return (folder / "model").read_bytes(), model.posteriors.mean.tobytes()


@pytest.fixture
def epochs_run(monkeypatch):
    """A list that grows with each member's epoch. Setting its `limit` interrupts the fit there."""

    class Calls(list):
        limit = None

    calls, run_epoch = Calls(), trainer.Trainer.run_epoch

    def counted(self, *args):
        run_epoch(self, *args)
        calls.append(None)
        if len(calls) == calls.limit:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "run_epoch", counted)
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", 0)
    return calls


def test_twenty_kills_leave_the_model_of_an_unbroken_run(tmp_path):
    command = [sys.executable, "-m", "tests.jobs.killed", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()
    places = {tuple(json.loads(line)) for line in done.stdout.splitlines()}
    assert len(places) >= 10
    assert {again for again, _ in places} == {False, True}  # both the search and the shorter run after it
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "resumed", "unbroken"]


def own_decoder():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 6))


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "paper", "hidden": (8,), "effort": "fast", "batch_size": 400},
        {"decoder": own_decoder(), "epochs": 8},
        {"epochs": 8, "hidden": (8,), "members": 1, "paged": True},
    ],
    ids=["paper", "own decoder", "paged"],
)
def test_an_interrupted_fit_resumes(options, tmp_path, epochs_run, monkeypatch):
    options = dict(options)
    if options.pop("paged", False):
        monkeypatch.setattr(training_data, "most_rows", lambda columns: 100)
    unbroken, whole = saved(vadfast.fit(X, **options), tmp_path), len(epochs_run)
    epochs_run.clear()
    epochs_run.limit = 5
    with pytest.raises(KeyboardInterrupt):
        vadfast.fit(X, checkpoint=tmp_path / "state", **options)
    for _ in range(2):  # the second finds the work done
        assert saved(vadfast.fit(X, checkpoint=tmp_path / "state", **options), tmp_path) == unbroken
        assert len(epochs_run) == whole + 1


def test_a_script_that_makes_its_decoder_anew_resumes(tmp_path):
    def run(decoder, table=X):
        return vadfast.fit(table, decoder=decoder, epochs=2, effort="fast", checkpoint=tmp_path / "state")

    first, second = run(torch.nn.Linear(2, 6)), run(torch.nn.Linear(2, 6), torch.tensor(X))
    np.testing.assert_array_equal(first.impute(X[:20]), second.impute(X[:20]))
    assert isinstance(second.sample(1), torch.Tensor)
    with pytest.raises(ValueError, match="differs in its decoder"):
        run(torch.nn.Linear(2, 6, bias=False))


def test_equal_options_in_other_words_resume(tmp_path, epochs_run):
    class Printed(torch.nn.Linear):
        def extra_repr(self):
            return repr(self.own)  # which holds an address

    first, second = Printed(2, 6), Printed(2, 6)
    first.own, second.own = object(), object()
    common = {"epochs": 2, "effort": "fast", "checkpoint": tmp_path / "state"}
    kinds, bounds = {0: "number", 5: "integer"}, {1: (0, None), 2: (-9, 9)}
    vadfast.fit(X, decoder=first, kinds=kinds, bounds=bounds, **common)
    kinds, bounds = {-1: "integer", np.int64(0): "number"}, {2: np.array([-9.0, 9]), 1: [-0.0, np.nan]}
    vadfast.fit(X, decoder=second, kinds=kinds, bounds=bounds, **common)
    assert len(epochs_run) == 2


def test_a_second_fit_is_refused_before_it_reads_a_row(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("state")
    save, refusals = checkpoint.Checkpoint.save, []

    def intrude(self, *args):
        with ThreadPoolExecutor(1) as pool:
            for name in ("state", "link"):
                refusals.append(pool.submit(vadfast.fit, None, checkpoint=tmp_path / name).exception())
        save(self, *args)

    monkeypatch.setattr(checkpoint.Checkpoint, "save", intrude)
    vadfast.fit(X, checkpoint=tmp_path / "state", **TINY)
    assert len(refusals) == 4
    assert all(f"another fit is using the checkpoint {tmp_path}" in str(error) for error in refusals)
    assert sorted(os.listdir(tmp_path)) == ["link", "state"]


@pytest.fixture
def state(tmp_path):
    vadfast.fit(X, checkpoint=tmp_path / "state", **TINY)
    return tmp_path / "state"


def one_cell_changed():
    other = X.copy()
    other[-1, np.isfinite(other[-1]).argmax()] += 1e-9
    return other


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (one_cell_changed(), {}, "data"),
        (X[::-1], {}, "data"),
        (X, {"seed": 1}, "seed"),
        (X, {"epochs": 3}, "epochs"),
        (X, {"bounds": (-9, 9)}, "bounds"),
        (X, {"kinds": {0: "integer"}}, "columns"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(state, table, options, cause):
    before = state.read_bytes()
    with pytest.raises(ValueError, match=f"differs in its {cause}.*delete it"):
        vadfast.fit(table, checkpoint=state, **TINY | options)
    assert state.read_bytes() == before


def test_a_damaged_checkpoint_or_another_file_is_refused_and_kept(state):
    whole = state.read_bytes()
    with zipfile.ZipFile(state) as archive:
        inside = archive.getinfo("0.0.posteriors").header_offset + 200
    flipped = whole[:inside] + bytes([whole[inside] ^ 1]) + whole[inside + 1 :]
    for content in (whole[: len(whole) // 2], flipped, b"a,b\n1,2\n", b""):
        state.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            vadfast.fit(X, checkpoint=state, **TINY)
        assert state.read_bytes() == content


def test_bad_arguments_are_refused(tmp_path):
    for place in (tmp_path, tmp_path / "no" / "folder"):
        with pytest.raises(OSError, match="cannot write"):
            vadfast.fit(X, checkpoint=place)
    with pytest.raises(ValueError, match="would become a part of"):
        vadfast.fit(tmp_path, checkpoint=tmp_path / "state")
    with pytest.raises(TypeError, match="checkpoint must be the path"):
        vadfast.fit(X, checkpoint=True)
    with pytest.raises(ValueError, match="need inference='adam'"):
        vadfast.fit(X, checkpoint=tmp_path / "state", inference="encoder")
