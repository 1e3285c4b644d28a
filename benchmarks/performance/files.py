"""The command line on a large Parquet file: the time and the peak memory of a fit, and of a fill."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vadfast.experiments.synthetic import multimodal

from ..data.tables import score
from ..harness.results import Record

_COLUMNS, _SCORED_ROWS = 32, 500_000
# The command, which prints its own peak in kB. `getrusage` would count that of the process which started it.
_WITH_PEAK = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
runpy.run_module("vadfast", run_name="__main__")
"""


def files(rows: str, _: Path) -> Record:
    with TemporaryDirectory() as folder:
        source, truth, out = (Path(folder, f"{name}.parquet") for name in ("source", "truth", "filled"))
        _write(int(rows), source, truth)
        model = Path(folder, "model")
        found = {
            "fit": _run("fit", source, "-o", model),
            "fill": _run("impute", source, "-o", out, "--model", model),
        }
        if pq.read_metadata(out).num_rows != int(rows):
            raise RuntimeError("the filled file lacks rows")
        return found | {"error": score(_head(out), _head(truth), _head(source))}


def _run(*words: str | Path) -> Record:
    command, start = [sys.executable, "-c", _WITH_PEAK, *words, "--quiet"], time.perf_counter()
    peak = subprocess.check_output(command)
    return {"seconds": time.perf_counter() - start, "bytes": 1024 * int(peak)}


def _write(rows: int, source: Path, truth: Path) -> None:
    """The paper's synthetic data as float64, with 30% null, and its first rows whole."""
    whole, random = multimodal(rows, _COLUMNS, 2, seed=0), np.random.default_rng(0)
    names = [f"x{column}" for column in range(_COLUMNS)]
    pq.write_table(pa.table(list(whole[:_SCORED_ROWS].T.astype(float)), names), truth)
    columns = [pa.array(column.astype(float), mask=random.random(rows) < 0.3) for column in whole.T]
    pq.write_table(pa.table(columns, names), source, use_dictionary=False)


def _head(path: Path) -> np.ndarray:
    batch = next(pq.ParquetFile(path, pre_buffer=False).iter_batches(_SCORED_ROWS))
    return np.column_stack([column.to_numpy(zero_copy_only=False) for column in batch.columns])
