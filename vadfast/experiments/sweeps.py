"""Errors by missing ratio, written as a CSV file, as tables beside the paper's, and as a plot."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import published
from .job import Job, Record
from .metrics import METRICS
from .output import number, table, write_figure, write_tables
from .study import Study

_COLOURS = {"VAD": "C0", "VAE": "C1", "default": "C2", "VAD with SGD": "C3"}
_BASELINES = ("VAD with no gaps", "VAE with no gaps", "Column means")


class Sweep:
    """Our version of one of the paper's tables. Making it tunes, trains and tests the models.

    Each of `runs` is a model's name, its missing ratio in training, and its missing ratio in the test.
    """

    def __init__(
        self, study: Study, table: int, title: str, runs: Iterable[tuple[str, float, float]]
    ) -> None:
        self.data, self.table, self.title = study.data, table, f"{study.data.name}: {title}"
        self.same_data = self.data.name not in published.STAND_INS
        self.papers_data = published.STAND_INS.get(self.data.name, self.data.name)
        self.papers = published.TABLES[table, self.papers_data]
        self.metrics = [metric for metric in METRICS if ("VAD", metric) in self.papers]
        self.records: list[Record] = [
            {"model": model} | study.test(study.tune(model, trained), trained, tested)
            for model, trained, tested in runs
        ]
        self.models = list(dict.fromkeys(record["model"] for record in self.records))

    def ours(self, model: str, field: str) -> dict[float, float]:
        """One field of a model's records, by the missing ratio that the sweep varies."""
        own = [record for record in self.records if record["model"] == model]
        return {max(each["train_ratio"], each["test_ratio"]): each.get(field, math.nan) for each in own}


def write_sweeps(job: Job, name: str, sweeps: Sequence[Sweep]) -> None:
    records = [record | {"threshold": sweep.data.threshold} for sweep in sweeps for record in sweep.records]
    write_tables(job, name, records, (paragraph for sweep in sweeps for paragraph in _paragraphs(sweep)))
    width = len(sweeps[0].metrics)
    figure = Figure(figsize=(4 * width + 1, 3.2 * len(sweeps)), layout="constrained")
    for sweep, row in zip(sweeps, figure.subplots(len(sweeps), width, squeeze=False), strict=True):
        for metric, axes in zip(sweep.metrics, row, strict=True):
            _plot(sweep, metric, axes)
        row[0].legend(fontsize="small")
    write_figure(job, name, figure)


def _paragraphs(sweep: Sweep) -> Iterator[str]:
    yield f"## {sweep.title} (the paper's Table {sweep.table})"
    whose = "paper" if sweep.same_data else "paper, other data"
    ratios = [ratio for ratio in sweep.ours("VAD", "full") if ratio]

    # The paper's figures share our table only if they are for the same data.
    ours, papers = list[list[str]](), list[list[str]]()
    for metric, model in itertools.product(sweep.metrics, sweep.models):
        errors = sweep.ours(model, metric)
        ours.append([metric, model, *(number(errors[r]) if r in errors else "" for r in ratios)])
        if (model, metric) in sweep.papers:
            figures = dict(zip(published.RATIOS, sweep.papers[model, metric].split(), strict=True))
            row = [metric, f"*{model} ({whose})*", *(f"*{figures[r]}*" for r in ratios)]
            (ours if sweep.same_data else papers).append(row)
    header = ["MSE", "model", *map(str, ratios)]
    yield table(header, ours)
    if papers:
        what = "a re-creation of" if sweep.data.name == sweep.papers_data else "a stand-in for"
        yield f"**Our data is {what} the paper's.** Compare only the models' order with its figures:"
        yield table(header, papers)

    quoted = dict(zip(_BASELINES, published.BASELINES[sweep.papers_data], strict=True))
    found = {f"{m} with no gaps": full[0] for m in sweep.models if 0 in (full := sweep.ours(m, "full"))}
    yield "\n".join(
        f"- {name}: {number(value)}" + (f" ({whose}: {quoted[name]})" if quoted[name] else "")
        for name, value in (found | {"Column means": sweep.data.threshold}).items()
    )
    rows = []
    for model in sweep.models:
        fit, test = (sweep.ours(model, f"{step}_cpu_seconds") for step in ("fit", "test"))
        rows.append([model, *(f"{fit[r]:.0f} + {test[r]:.0f}" if r in fit else "" for r in ratios)])
    yield table(["CPU seconds to fit + test", *map(str, ratios)], rows)
    yield "\n".join(dict.fromkeys(f"- {each['model']}: `{each['options']}`" for each in sweep.records))


def _plot(sweep: Sweep, metric: str, axes: Axes) -> None:
    for model in sweep.models:
        ours, colour, full = sweep.ours(model, metric), _COLOURS[model], sweep.ours(model, "full")
        if ours.pop(0, None) is not None:
            axes.axhline(full[0], color=colour, lw=0.7, ls=":", label=f"{model}, no gaps")
        axes.plot(list(ours), list(ours.values()), "o-", color=colour, ms=4, label=model)
        if sweep.same_data and (model, metric) in sweep.papers:
            figures = list(map(float, sweep.papers[model, metric].split()))
            axes.plot(published.RATIOS, figures, "--", color=colour, lw=1, label=f"{model} in the paper")
    axes.axhline(sweep.data.threshold, color="grey", lw=0.7, label="column means")
    axes.set(yscale="log", xlabel="missing ratio", ylabel=f"{metric.capitalize()} MSE")
    axes.set_title(sweep.title, fontsize="medium")
