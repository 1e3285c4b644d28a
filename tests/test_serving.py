"""One model in several threads, and in Dask's worker processes."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from dask.base import tokenize
from numpy.testing import assert_equal

import vadfast
from tests.tables import TINY, correlated, hide

ARRAY = hide(correlated(rows=101, columns=5))
FRAME = pd.DataFrame(ARRAY[:, :3], columns=["a", "b", "c"]).assign(
    side=pd.Series(np.where(ARRAY[:, 3] > 0, "left", "right"), dtype=object).mask(np.isnan(ARRAY[:, 3])),
    band=pd.cut(ARRAY[:, 4], 3, labels=["low", "middle", "high"]),
)
USES = [
    lambda model, rows: model.log_likelihood(rows),
    lambda model, rows: model.impute(rows),
    lambda model, rows: model.draw(rows, n=2),
    lambda model, rows: model.sample(len(rows)),
    lambda model, rows: model.infer(rows).mean,
]


@pytest.fixture
def _eager_switching():
    """Threads take turns far more often, and torch has several of its own to be changed by mistake."""
    interval, threads = sys.getswitchinterval(), torch.get_num_threads()
    sys.setswitchinterval(1e-5)
    torch.set_num_threads(2)
    yield
    sys.setswitchinterval(interval)
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_eager_switching")
@pytest.mark.parametrize(
    ("table", "options"),
    [
        (FRAME, TINY),
        (ARRAY, TINY | {"preset": "paper"}),
        (ARRAY, TINY | {"inference": "encoder"}),
        (ARRAY, {"epochs": 1, "decoder": torch.nn.Linear(2, 5)}),
    ],
    ids=["default", "paper", "encoder", "module"],
)
def test_threads_get_what_one_thread_gets_from_a_model_just_loaded(table, options, tmp_path):
    fitted = vadfast.fit(table, **options)
    fitted.save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model", decoder=options.get("decoder"))
    jobs = [(use, table[start : start + 9]) for use in USES for start in (0, 9)]
    together = threading.Barrier(len(jobs), timeout=60)

    def serve(job):
        together.wait()
        return job[0](model, job[1]), torch.get_num_threads(), torch.is_grad_enabled()

    with ThreadPoolExecutor(len(jobs)) as pool:
        served = list(pool.map(serve, jobs))
    for (use, rows), (result, *modes) in zip(jobs, served, strict=True):
        assert_equal(np.asarray(result), np.asarray(use(fitted, rows)))
        assert modes == [2, True]


@pytest.mark.usefixtures("_eager_switching")
def test_which_method_is_called_first_has_no_say():
    # Odd sizes, which torch's threads do not share in whole vectors.
    model = vadfast.fit(hide(correlated(rows=120)), epochs=5, hidden=(37, 37), members=7)
    other = pickle.loads(pickle.dumps(model))
    model.log_likelihood(np.zeros((1, 6)))
    other.impute(np.full((1, 6), np.nan))
    for ours, theirs in zip(model._ensemble.members, other._ensemble.members, strict=True):
        assert torch.equal(ours.keys, theirs.keys)


def test_a_model_fills_dask_partitions_in_other_processes():
    model = vadfast.fit(FRAME, **TINY)
    # Dask makes the text Arrow's. The first partition has no text at all, and the last has no rows.
    parts = [FRAME[:30].assign(side=None), FRAME[30:70], FRAME[70:], FRAME[:0]]
    table = dd.from_map(lambda place: parts[place], range(len(parts)), meta=FRAME[:0])

    def fill(part, model):
        return model.impute(part).assign(process=os.getpid())

    job = table.map_partitions(fill, dask.delayed(model), meta=table.assign(process=0))
    filled = job.compute(scheduler="processes", num_workers=2, chunksize=1)
    assert os.getpid() not in set(filled.pop("process"))
    assert filled.notna().all(axis=None)
    assert filled.dtypes.equals(table.dtypes)
    expected = model.impute(pd.concat(parts).astype(table.dtypes))
    pd.testing.assert_frame_equal(filled, expected, rtol=1e-4)


def test_use_changes_neither_a_models_token_nor_its_pickle():
    model = vadfast.fit(FRAME, **TINY)
    token, size = tokenize(model.impute, ensure_deterministic=True), len(pickle.dumps(model))
    model.impute(FRAME)
    assert (tokenize(model.impute), len(pickle.dumps(model))) == (token, size)
    assert tokenize(vadfast.fit(FRAME, **TINY, seed=1).impute) != token
    posteriors, model.posteriors = model.posteriors, None
    assert len(pickle.dumps(model)) <= size - posteriors.mean.nbytes - posteriors.std.nbytes


def test_a_dask_array_is_read_as_an_array():
    lazy = dask.array.from_array(ARRAY, chunks=50)
    assert_equal(vadfast.fit(lazy, **TINY).impute(lazy), vadfast.fit(ARRAY, **TINY).impute(ARRAY))


def test_a_dask_frame_passed_whole_is_told_the_cure():
    for use in (vadfast.fit, vadfast.fit(FRAME, **TINY).impute):
        with pytest.raises(TypeError, match=r"Dask frame.*compute\(\).*map_partitions"):
            use(dd.from_pandas(FRAME, npartitions=2))


def test_neither_a_fit_nor_a_fill_waits_for_scipy():
    code = (
        "import sys, numpy, vadfast; x = numpy.random.default_rng(0).normal(size=(60, 3)).round(); "
        "x[::4, 1] = numpy.nan; vadfast.fit(x, epochs=2).impute(x); sys.exit('scipy.special' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
