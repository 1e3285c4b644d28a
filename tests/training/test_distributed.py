"""Real processes, which talk by Gloo over loopback."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vadfast
from tests.jobs.ranks import OPTIONS, curved, frame
from tests.tables import correlated, hide, rmse
from vadfast.data.schema import Column, Schema
from vadfast.sources.schema_merge import merge_schemas

ROOT = Path(__file__).parents[2]


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    own = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return os.environ | own | {"CUDA_VISIBLE_DEVICES": "", "WORLD_SIZE": "2"}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("ranks"), loopback()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*torchrun, f"--master-port={env['MASTER_PORT']}", "-m", "tests.jobs.ranks", "fits", folder]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def test_two_uneven_sorted_partitions_reach_the_error_of_one_process(ranks):
    truth = curved(3000, seed=5)
    partial = hide(truth, seed=6)
    models = [vadfast.fit(hide(curved(4000, 0)), **OPTIONS, seed=seed) for seed in range(3)]
    alone = np.mean([rmse(each.impute(partial), truth, partial) for each in models])
    assert alone < 0.5 * truth.std()
    assert rmse(ranks[0]["curved"].impute(partial), truth, partial) == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("curved", (1000, 3000)),
        ("frame", (60, 340)),
        ("one row", (399, 1)),
        ("paged", (80, 320)),
        ("module", (150, 250)),
        ("paper", (150, 250)),
        ("spelled", (150, 250)),
        ("towns", (600, 600)),
    ],
)
def test_each_rank_has_the_same_model_and_its_own_posteriors(ranks, name, rows, tmp_path):
    for rank, results in enumerate(ranks):
        results[name].save(tmp_path / str(rank))
        assert results[name].posteriors.mean.shape[1] == rows[rank]
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


def test_kinds_categories_and_dependencies_are_those_of_all_the_partitions(ranks):
    model, table = ranks[0]["frame"], frame()
    assert model.schema == {"x": "number", "size": "number"} | dict.fromkeys(table.columns[2:], "category")
    filled = model.impute(table.assign(code=None, late=None))
    assert filled["code"].tolist() == table["code"].tolist()
    assert (filled["late"] == table["late"])[60:].mean() > 0.95
    # "a" goes with "k" on the larger partition alone, but "c" with "m" wherever it occurs.
    [rule] = (each for each in model._ensemble.found if each.columns == [2, 5])
    assert rule.clauses[0].tolist() == [2]


def test_ranks_that_disagree_all_say_so(ranks):
    for results in ranks:
        assert "they differ in seed, checkpoint" in results["options"]
        assert results["kinds"].endswith("they differ in kinds")
        assert results["bounds"].endswith("they differ in bounds")
        assert "same columns" in results["columns"]


def test_every_shard_of_every_rank_is_visited(ranks):
    assert [results["visits"] for results in ranks] == [2 * 80, 2 * 320]


def test_a_killed_rank_fails_the_other_and_the_job_resumes(tmp_path):
    def run(job):
        env, command = loopback(), [sys.executable, "-m", "tests.jobs.ranks", job, tmp_path]
        options = {"cwd": ROOT, "stderr": subprocess.PIPE, "text": True}
        both = [subprocess.Popen(command, env=env | {"RANK": rank}, **options) for rank in "01"]
        try:
            return [each.communicate(timeout=200)[1] for each in both], [each.returncode for each in both]
        finally:
            for each in both:
                each.kill()

    errors, codes = run("dies")
    assert codes == [1, -signal.SIGKILL]
    assert "rank 0 has lost touch with another rank" in errors[0]
    errors, codes = run("resumes")
    assert codes == [0, 0], errors
    models = {(tmp_path / f"{name}{rank}").read_bytes() for name in ("resumed", "unbroken") for rank in "01"}
    assert len(models) == 1
    assert not list(tmp_path.glob(".*"))


def test_without_a_group_the_cure_is_named(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        vadfast.fit(correlated(), distributed=True)
    with pytest.raises(TypeError, match="distributed must be True or False"):
        vadfast.fit(np.eye(3), distributed="gloo")


def merged(*columns):
    return merge_schemas([Schema((column,), True) for column in columns]).columns[0]


def test_schemas_merge():
    assert merged(Column("a", "date", step=7200), Column("a", "date", step=5400)).step == 1800
    assert merged(Column("a", "category", (1, 2)), Column("a", "category", (2.0, 2.5))).categories == (
        1,
        2,
        2.5,
    )
    with pytest.raises(ValueError, match=r"column 'a' for different kinds.*kinds="):
        merged(Column("a", "number"), Column("a", "category", ("x",)))
