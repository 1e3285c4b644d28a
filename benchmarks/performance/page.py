"""The parts behind the page, and its tables and figures."""

import numpy as np

from vadfast.experiments.output import table

from ..data.shapes import SHAPES
from ..harness.results import Record
from ..harness.running import Part
from ..harness.text import duration, times
from .files import files
from .jobs import ROWS, job
from .speed import kernels

PARTS = {
    "jobs": Part(job, [*(f"{rows}-rows" for rows in ROWS), "serving"], alone=True),
    "files": Part(files, ("1000000", "10000000"), alone=True),
    "kernels": Part(kernels, [*SHAPES, "bank"], alone=True),
}
_METHODS = ("vadfast", "eager torch", "torch.compile", "the paper's scheme")


def figures(cases: Record) -> dict[str, str]:
    return _jobs(cases["jobs"]) | _files(cases["files"]) | _kernels(cases["kernels"])


def _jobs(jobs: Record) -> dict[str, str]:
    rows = (
        [f"{rows:,}", *(_seconds(jobs[f"{rows}-rows"][key]) for key in ("fit", "fill", "draws"))]
        for rows in ROWS
    )
    serving = jobs["serving"]
    return {
        "jobs_table": table(["Rows", "`fit`", "`impute`", "20 draws"], rows),
        "million_draws": times(jobs[f"{ROWS[-1]}-rows"]["draws"]),
        "row_ms": f"{1000 * serving['row']:.2f}",
        "frame_ms": times(1000 * serving["frame"]),
        "all_flights_seconds": times(serving["whole"]),
        "start_seconds": f"{serving['start']:.2f}",
        "start_mb": f"{serving['memory'] / 1e6:.0f}",
    }


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 1 else duration(seconds)


def _files(sizes: Record) -> dict[str, str]:
    def row(rows: str, each: Record) -> list[str]:
        costs = (
            f"{duration(each[key]['seconds'])}, {each[key]['bytes'] / 1e9:.2f} GB" for key in ("fit", "fill")
        )
        return [f"{int(rows):,}", *costs, f"{each['error']:.3f}"]

    rows, largest = list(sizes.items())[-1]
    both = largest["fit"], largest["fill"]
    seconds = sum(each["seconds"] for each in both)
    return {
        "files_table": table(
            ["Rows", "`vadfast fit`", "`vadfast impute`", "Error"], map(row, sizes, sizes.values())
        ),
        "file_seconds": times(seconds),
        "file_gb": f"{max(each['bytes'] for each in both) / 1e9:.1f}",
        "billion_hours": times(seconds * 1e9 / int(rows) / 3600),
    }


def _spread(rounds: np.ndarray, form: str) -> str:
    low, median, high = map(form.format, np.quantile(rounds, [0, 0.5, 1]))
    return f"{median} ({low} to {high})"


def _kernels(found: Record) -> dict[str, str]:
    shapes = [{key: np.array(rounds) for key, rounds in found[name].items()} for name in SHAPES]
    speeds = [
        min(each["eager torch"], each["torch.compile"], key=np.median) / each["vadfast"] for each in shapes
    ]
    rows = [
        [f"An epoch of {name}", *(f"{1000 * np.median(each[name]):,.0f} ms" for each in shapes)]
        for name in _METHODS
    ]
    rows += [
        [
            "Speed over the faster of eager torch and torch.compile",
            *(_spread(each, "{:.1f}") for each in speeds),
        ],
        [
            "The machine's best matrix-product rate",
            *(f"{np.median(each['sgemm']) / 1e9:.0f} GFLOP/s" for each in shapes),
        ],
        [
            "vadfast's useful arithmetic, as a share of that",
            *(_spread(each["useful"] / each["sgemm"], "{:.0%}") for each in shapes),
        ],
    ]
    return {
        "training_table": table(["", *SHAPES], rows),
        "bank_share": f"{np.median(found['bank']['share']):.0%}",
    }
