"""The files that an experiment leaves: NAME.csv, NAME.md, NAME.png and, for MNIST, pictures of digits."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from ..io.outputs import replacing
from .job import Job, Record

DIGITS = 14  # A picture has this many digits in each row.
_SIDE = 28


def write_tables(job: Job, name: str, records: Sequence[Record], paragraphs: Iterable[str]) -> None:
    """Write the records as CSV and the paragraphs as Markdown, which is also printed."""
    with (
        replacing(job.out / f"{name}.csv") as temporary,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list({key: None for record in records for key in record}))
        writer.writeheader()
        writer.writerows(records)
    text = "\n\n".join(paragraphs) + "\n"
    with replacing(job.out / f"{name}.md") as temporary:
        temporary.write_text(text, "utf-8")
    print(text)


def write_figure(job: Job, name: str, figure: Figure) -> None:
    with replacing(job.out / f"{name}.png") as temporary:
        figure.savefig(temporary, format="png", dpi=110, bbox_inches="tight")


def write_digits(job: Job, name: str, rows: Mapping[str, np.ndarray]) -> None:
    """Draw a labelled row of images for each [DIGITS, 784] array. Missing pixels are blue."""
    digits = np.stack(list(rows.values())).reshape(len(rows), -1, _SIDE, _SIDE)
    pixels = digits.transpose(0, 2, 1, 3).reshape(len(rows) * _SIDE, -1)
    figure = Figure(figsize=(0.4 * DIGITS + 1.8, 0.4 * len(rows) + 0.1), layout="constrained")
    axes = figure.subplots()
    colours = colormaps["gray_r"].with_extremes(bad="#a9c8e8")
    axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=(np.arange(len(rows)) + 0.5) * _SIDE, yticklabels=list(rows))
    write_figure(job, name, figure)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def number(value: float) -> str:
    """A score to three significant digits. NaN means that the model diverged."""
    return "failed" if math.isnan(value) else f"{value:#.3g}"
