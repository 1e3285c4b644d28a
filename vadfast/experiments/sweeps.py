"""Errors by missing ratio, as a CSV file, as tables beside the paper's, and as a plot."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import published
from .job import Job, Record
from .output import table, write_csv, write_figure, write_text
from .trials import RATIOS, SEGMENTS, describe

_COLOURS = {"VAD": "C0", "VAE": "C1", "default": "C2", "VAD with SGD": "C3"}


@dataclass(frozen=True)
class Sweep:
    data: str
    table: int  # the paper's
    title: str
    threshold: float
    records: list[Record]  # each a model's name and `Trials.score`
    segments: tuple[str, ...] = SEGMENTS

    @property
    def same_data(self) -> bool:
        return self.data not in published.STAND_INS

    @property
    def papers_data(self) -> str:
        return published.STAND_INS.get(self.data, self.data)

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(record["model"] for record in self.records))

    def ours(self, model: str, field: str) -> dict[float, float]:
        """By ratio."""
        own = [record for record in self.records if record["model"] == model]
        return {max(each["train_ratio"], each["test_ratio"]): each.get(field, math.nan) for each in own}

    def papers(self, model: str, segment: str) -> dict[float, str]:
        figures = published.TABLES[self.table, self.papers_data].get((model, segment), "")
        return dict(zip(RATIOS, figures.split(), strict=False))


def report(job: Job, name: str, sweeps: Sequence[Sweep]) -> None:
    records = [
        record | {"threshold": sweep.threshold, "options": describe(record["options"])}
        for sweep in sweeps
        for record in sweep.records
    ]
    write_csv(job, name, records)
    write_text(job, name, *(paragraph for sweep in sweeps for paragraph in _paragraphs(sweep)))
    width = len(sweeps[0].segments)
    figure = Figure(figsize=(4 * width + 1, 3.2 * len(sweeps)), layout="constrained")
    for sweep, row in zip(sweeps, figure.subplots(len(sweeps), width, squeeze=False), strict=True):
        for segment, axes in zip(sweep.segments, row, strict=True):
            _plot(sweep, segment, axes)
        row[0].legend(fontsize="small")
    write_figure(job, name, figure)


def number(value: float) -> str:
    """To three digits."""
    return "failed" if math.isnan(value) else f"{value:#.3g}"


def _paragraphs(sweep: Sweep) -> Iterator[str]:
    yield f"## {sweep.data}: {sweep.title} (the paper's Table {sweep.table})"
    whose = "paper" if sweep.same_data else "paper, other data"
    ratios = [ratio for ratio in sweep.ours("VAD", "full") if ratio]
    ours, papers = list[list[str]](), list[list[str]]()
    for segment, model in itertools.product(sweep.segments, sweep.models):
        errors = sweep.ours(model, segment)
        ours.append([segment, model, *(number(errors[r]) if r in errors else "" for r in ratios)])
        if figures := sweep.papers(model, segment):
            row = [segment, f"*{model} ({whose})*", *(f"*{figures[r]}*" for r in ratios)]
            (ours if sweep.same_data else papers).append(row)
    header = ["MSE", "model", *map(str, ratios)]
    yield table(header, ours)
    if papers:
        what = "a re-creation of" if sweep.data == sweep.papers_data else "a stand-in for"
        yield f"**Our data is {what} the paper's.** Compare only the models' order with its figures:"
        yield table(header, papers)

    levels = dict(zip(("VAD", "VAE", "threshold"), published.LEVELS[sweep.papers_data], strict=True))
    found = {model: full[0] for model in sweep.models if 0 in (full := sweep.ours(model, "full"))}
    yield "\n".join(
        f"- {'Column means' if name == 'threshold' else f'{name} with no gaps'}: {number(value)}"
        + f" ({whose}: {levels[name]})" * bool(levels[name])
        for name, value in (found | {"threshold": sweep.threshold}).items()
    )
    rows = []
    for model in sweep.models:
        fit, test = (sweep.ours(model, f"{step}_cpu_seconds") for step in ("fit", "test"))
        rows.append([model, *(f"{fit[r]:.0f} + {test[r]:.0f}" if r in fit else "" for r in ratios)])
    yield table(["CPU seconds to fit + test", *map(str, ratios)], rows)
    yield "\n".join(
        dict.fromkeys(f"- {each['model']}: `{describe(each['options'])}`" for each in sweep.records)
    )


def _plot(sweep: Sweep, segment: str, axes: Axes) -> None:
    for model in sweep.models:
        ours, colour = sweep.ours(model, segment), _COLOURS[model]
        if 0 in ours:
            axes.axhline(
                sweep.ours(model, "full")[0], color=colour, lw=0.7, ls=":", label=f"{model}, no gaps"
            )
            del ours[0]
        axes.plot(list(ours), list(ours.values()), "o-", color=colour, ms=4, label=model)
        if sweep.same_data and (papers := sweep.papers(model, segment)):
            figures = list(map(float, papers.values()))
            axes.plot(RATIOS, figures, "--", color=colour, lw=1, label=f"{model} in the paper")
    axes.axhline(sweep.threshold, color="grey", lw=0.7, label="column means")
    axes.set(yscale="log", xlabel="missing ratio", ylabel=f"{segment.capitalize()} MSE")
    axes.set_title(f"{sweep.data}: {sweep.title}", fontsize="medium")
