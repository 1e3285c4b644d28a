"""Large tables: the command line on Parquet, passes over all rows, wide CSV, and the chained forest."""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import vadfast
from vadfast.experiments.synthetic import multimodal
from vadfast.io.csv.delimited import DelimitedFile
from vadfast.io.options import ReadOptions
from vadfast.training.trainer import Trainer

from .imputers import forgetful_forest
from .shapes import SHAPES, benchmark_call, make_table
from .tables import hide, score
from .timing import sgemm_rate

_COLUMNS, _SCORED_ROWS, _FOREST_ROWS = 32, 500_000, 100_000
_WIDE_COLUMNS = 7000


def files(rows: int, folder: Path) -> None:
    """Each job is a process. So is the writing, since a child inherits its parent's peak memory."""
    sizes = (rows // 10, rows)
    writer = multiprocessing.get_context("spawn").Process(target=_write, args=(sizes, folder))
    writer.start()
    writer.join()
    for size in sizes:
        source, out = folder / f"{size}.parquet", folder / "filled.parquet"
        command = [sys.executable, "-m", "vadfast", "impute", "-q", str(source), "-o", str(out)]
        start = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.perf_counter() - start
        if status or pq.read_metadata(out).num_rows != size:
            raise RuntimeError(f"the job on {size:,} rows failed")
        error = score(_head(out), _head(folder / "truth.parquet")[:size], _head(source))
        print(f"{size:,} rows: {seconds:.0f} s, {usage.ru_maxrss / 1e6 * 1.024:.2f} GB, error {error:.4f}")


def filling(rows: int, folder: Path) -> None:
    """From file to file, with a model that is already fitted."""
    _write((rows // 10,), folder)
    source = folder / f"{rows // 10}.parquet"
    model = vadfast.fit(pq.read_table(source)[:_FOREST_ROWS], progress=False)
    before, start = sgemm_rate("cpu"), time.perf_counter()
    model.impute(source, out=folder / "filled.parquet")
    rate = rows // 10 / (time.perf_counter() - start)
    print(f"filling: {rate:,.0f} rows/s")
    if amortised := model._ensemble.amortised:
        # One round: the means' Jacobian, and forward and back at each step. The start is one more network.
        route, decoder = amortised.route, amortised.members[0].decoder
        jacobian = sum(matrix.numel() for matrix, _ in decoder.layers(decoder.weights)[1:-1])
        jacobian += decoder.hidden[-1] * decoder.columns
        each = decoder.latent_dim * jacobian + 6 * len(decoder.weights) + len(amortised.encoders[0].weights)
        each += 4 * _COLUMNS * route.entries
        share = 2 * each * route.members * rate / max(before, sgemm_rate("cpu"))
        print(f"{route}: {share:.0%} of sgemm")


def passes(rows: int, folder: Path) -> None:
    """The benchmark call with two epochs. The small table is timed before and after the large one."""
    shape, run_epoch, spent = SHAPES["narrow"], Trainer.run_epoch, [0.0]

    def timed_epoch(*arguments) -> None:
        spent[0] -= time.perf_counter()
        run_epoch(*arguments)
        spent[0] += time.perf_counter()

    def rates(x: torch.Tensor) -> tuple[float, float]:
        spent[0], start = 0.0, time.perf_counter()
        with patch.object(Trainer, "run_epoch", timed_epoch):
            model = benchmark_call(x, shape, epochs=2)
        assert model.posteriors.mean.shape[1] == len(x)
        return 2 * len(x) / (time.perf_counter() - start), 2 * len(x) / spent[0]

    table = make_table(shape, "cpu", rows)
    found = [rates(table if turn == 3 else table[: shape.rows]) for turn in range(7)]
    large = found.pop(3)
    for index, what in enumerate(("whole call", "epochs alone")):
        small = median(each[index] for each in found)
        print(
            f"{what}: {large[index]:,.0f} rows/s, {large[index] / small:.2f} of that on {shape.rows:,} rows"
        )


def wide(rows: int, folder: Path) -> None:
    """CPU time to read a CSV file of thousands of columns, and to write it back with its gaps filled."""
    random, path = np.random.default_rng(0), folder / "wide.csv"
    kinds = [
        lambda size: random.normal(size=size).round(4),
        lambda size: random.integers(100, size=size),
        lambda size: random.choice(["red", "green", "blue"], size),
        lambda size: random.choice(["true", "false"], size),
        lambda size: np.datetime64("2020-01-01") + random.integers(1000, size=size),
    ]
    for (name, used), size in itertools.product({"floats": 1, "mixed": len(kinds)}.items(), (20, 100, 300)):
        cells = np.array([kinds[column % used](size).astype(str) for column in range(_WIDE_COLUMNS)]).T
        cells[1:][random.random(cells[1:].shape) < 0.15] = ""
        header = [f"x{column}" for column in range(_WIDE_COLUMNS)]
        path.write_text("".join(",".join(row) + "\n" for row in [header, *cells]))
        start = time.process_time()
        file = DelimitedFile(path, ReadOptions(), lambda share: None)
        read, (block,) = time.process_time() - start, file.blocks()
        filled = pa.table(list(map(_stand_in_fills, block.table.columns)), header)
        start = time.process_time()
        file.text(block, filled)
        read, written = (1000 * each / _WIDE_COLUMNS for each in (read, time.process_time() - start))
        print(f"{name}, {size} rows: {read:.2f} ms a column to read, {written:.2f} ms to write")


def forest(rows: int, folder: Path) -> None:
    """An hour or more of CPU."""
    truth = multimodal(_FOREST_ROWS, _COLUMNS, 2, seed=0).astype(float)
    partial = hide(truth)
    for name, fill in {
        "vadfast": lambda: vadfast.fit(partial, progress=False).impute(partial),
        "chained forest": lambda: forgetful_forest(partial, torch.get_num_threads()),
    }.items():
        wall, cpu = time.perf_counter(), time.process_time()
        error = score(fill(), truth, partial)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{name}: {wall:.0f} s ({cpu:.0f} s of CPU), error {error:.4f}")


def _write(sizes: tuple[int, ...], folder: Path) -> None:
    """The paper's synthetic data as float64, with 30% null. Each file is its first rows."""
    truth, random = multimodal(max(sizes), _COLUMNS, 2, seed=0), np.random.default_rng(0)
    names = [f"x{column}" for column in range(_COLUMNS)]
    pq.write_table(pa.table(list(truth[:_SCORED_ROWS].T.astype(float)), names), folder / "truth.parquet")
    columns = [pa.array(column.astype(float), mask=random.random(len(column)) < 0.3) for column in truth.T]
    for size in sizes:
        pq.write_table(pa.table(columns, names)[:size], folder / f"{size}.parquet", use_dictionary=False)


def _stand_in_fills(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """As with a model, floats get values that are new to their column."""
    above = pc.fill_null_forward(column)
    return pc.coalesce(column, pc.add(above, 1 / 3)) if pa.types.is_floating(column.type) else above


def _head(path: Path) -> np.ndarray:
    batch = next(pq.ParquetFile(path, pre_buffer=False).iter_batches(_SCORED_ROWS))
    return np.column_stack([column.to_numpy(zero_copy_only=False) for column in batch.columns])


def main() -> None:
    parts = {part.__name__: part for part in (files, filling, passes, wide, forest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.parts:
        with TemporaryDirectory() as folder:
            parts[name](options.rows, Path(folder))


if __name__ == "__main__":
    main()
