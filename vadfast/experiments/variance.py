"""The paper's appendix B.2: the posteriors' spread trades reconstruction against generation."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from . import datasets
from .job import Job, Record
from .output import table, write_csv, write_figure, write_text
from .paper import MNIST
from .sheets import DIGITS, sheet
from .sweeps import number
from .trials import SEGMENTS, Trials, describe

_RATIO, _PLAN = 0.5, replace(MNIST, epochs=10)
_STDS = (math.exp(-7), 0.03, 0.3, 1.0, 3.0)
# A std can be learned only against a prior. All else stays as the paper has it.
_LEARNED = {
    "preset": "default",
    "noise": "fixed",
    "scale": "none",
    "activation": "relu",
    "importance_samples": 1,
    "members": 1,
}
_MEASURES = {"missing": "Missing MSE", "partial": "Partial MSE", "distance": "samples' distance"}


def run(job: Job) -> None:
    trials = Trials(job, datasets.mnist(job), _PLAN)
    stds, samples = _STDS[::3] if job.quick else _STDS, {}
    records: list[Record] = []
    choices: dict[str, Record] = {f"{std:.1g}": {"posterior_std": std} for std in stds} | {
        "learned": _LEARNED
    }
    for name in ("VAD", "VAE"):
        for std, choice in choices.items():
            options = _PLAN.grid(job, name)[0] | choice
            distance, test = math.nan, trials.data.split.test
            if model := trials.model(options, _RATIO):
                drawn = model.sample(max(len(test), DIGITS), seed=job.seed)
                samples[f"{name}, std {std}"], distance = drawn[:DIGITS], frechet_distance(drawn, test)
            scored = trials.score(options, _RATIO) | {"options": describe(options)}
            records.append({"model": name, "std": std, **scored, "distance": distance})

    write_csv(job, "variance", records)
    fields = (*SEGMENTS, "distance")
    write_text(
        job,
        "variance",
        f"## mnist: the posteriors' std, at missing ratio {_RATIO} (the paper's appendix B.2)",
        "The paper gives no figures. The distance is Fréchet's, squared, to the test digits, in pixels.",
        table(
            ["model", "std", *fields],
            ([each["model"], each["std"], *(number(each[field]) for field in fields)] for each in records),
        ),
        f"Column means: {number(trials.threshold())}. The CSV file has each model's options.",
    )
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for (field, label), axes in zip(_MEASURES.items(), figure.subplots(1, 3), strict=True):
        for name in ("VAD", "VAE"):
            axes.plot(
                list(choices), [each[field] for each in records if each["model"] == name], "o", label=name
            )
        axes.set(xlabel="posterior std", ylabel=label)
        axes.legend()
    write_figure(job, "variance", figure)
    write_figure(job, "variance-samples", sheet(samples))


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Squared, between the Gaussians that fit two sets of rows."""
    a, b = (each[~np.isnan(each).any(1)].astype(float) for each in (a, b))
    # With covariances R'R and S'S, the trace of the root of their product is the nuclear norm of RS'.
    r, s = (np.asarray(np.linalg.qr(x - x.mean(0), mode="r")) / math.sqrt(len(x)) for x in (a, b))
    shared = np.linalg.norm(r @ s.T, "nuc")
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(r**2) + np.sum(s**2) - 2 * shared)
