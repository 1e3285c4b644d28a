"""The experiments of the VAD paper, with one function for each name that `vadfast reproduce` takes."""

import itertools
import math
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from . import datasets, published
from .job import Job, Record
from .metrics import METRICS, frechet_distance
from .output import DIGITS, number, table, write_digits, write_figure, write_tables
from .study import Search, Study
from .sweeps import Sweep, write_sweeps

SYNTHETIC = Search(epochs=25, batch_size=128, ratios=(0.5,))
MNIST = Search(epochs=20, batch_size=256, latents=(50, 100, 200), units=(100, 200, 400))
_LANDMARKS = Search(epochs=150, batch_size=64)
_MODALITIES = Search(epochs=150, batch_size=64, held_out=0.5)  # Here the share is of rows, not of cells.

_MODELS = ("VAD", "VAE")
_STDS = (math.exp(-7), 0.03, 0.3, 1.0, 3.0)
# The posterior's std can be learned only against a prior, which takes the default preset. The other options
# turn the rest of that preset back into the paper's recipe.
_LEARNED = {
    "preset": "default",
    "noise": "fixed",
    "scale": "none",
    "activation": "relu",
    "importance_samples": 1,
    "members": 1,
}
_PLOTTED = {"missing": "Missing MSE", "partial": "Partial MSE", "distance": "samples' distance"}


def synthetic(job: Job) -> None:
    """Tables 1, 6 and 7: synthetic data of two, four and six modalities."""
    sweeps = [_compare(Study(job, datasets.synthetic(job, k), SYNTHETIC), few=k > 2) for k in (2, 4, 6)]
    write_sweeps(job, "synthetic", sweeps)


def landmarks(job: Job) -> None:
    """Table 2: facial landmarks, with whole points missing."""
    write_sweeps(job, "landmarks", [_compare(Study(job, d, _LANDMARKS)) for d in datasets.landmarks(job)])


def modalities(job: Job) -> None:
    """Tables 3 and 4: multimodal data, with whole modalities missing."""
    write_sweeps(job, "modalities", [_compare(Study(job, d, _MODALITIES)) for d in datasets.modalities(job)])


def mnist(job: Job) -> None:
    """Table 8, and a picture of the first test digits: hidden, filled by each model, and true."""
    study, rows = Study(job, datasets.mnist(job), MNIST), {}
    write_sweeps(job, "mnist", [_compare(study, few=True)])
    for ratio in _ratios(job, few=True):
        truth, mask = (each[:DIGITS] for each in study.data.part("test", ratio, job.seed))
        rows[f"{ratio:.0%} hidden"] = np.where(mask, truth, np.nan)
        for name in (*_MODELS, "default"):
            if model := study.model(study.tune(name, ratio), ratio):
                rows[f"{name}, {ratio:.0%}"] = model.impute(truth, mask)
    write_digits(job, "mnist-digits", rows | {"true": truth})


def transfer(job: Job) -> None:
    """Tables 5 and 9: the models of `synthetic` and `landmarks`, tested at another missing ratio."""
    studies = [Study(job, datasets.synthetic(job, 2), SYNTHETIC)]
    studies += [Study(job, data, _LANDMARKS) for data in datasets.landmarks(job)]
    runs = [(model, 0.0, ratio) for ratio in _ratios(job) for model in _MODELS]
    sweeps = [Sweep(study, 5, "trained whole, tested with gaps", runs) for study in studies]
    runs = [(model, ratio, 0.0) for ratio in _ratios(job) for model in _MODELS]
    write_sweeps(job, "transfer", [*sweeps, Sweep(studies[0], 9, "trained with gaps, tested whole", runs)])


def optimizers(job: Job) -> None:
    """Table 10: SGD against Adam as the optimiser of the posteriors."""
    study = Study(job, datasets.synthetic(job, 2), SYNTHETIC)
    runs = [(model, ratio, ratio) for ratio in _ratios(job) for model in ("VAD", "VAD with SGD")]
    write_sweeps(job, "optimizers", [Sweep(study, 10, "SGD against Adam", runs)])


def variance(job: Job) -> None:
    """Appendix B.2: the posteriors' standard deviation trades reconstruction against generation."""
    study, ratio = Study(job, datasets.mnist(job), replace(MNIST, epochs=10)), 0.5
    stds = _STDS[::3] if job.quick else _STDS
    choices: Record = {f"{std:.1g}": {"posterior_std": std} for std in stds} | {"learned": _LEARNED}
    records, samples, test = list[Record](), {}, study.data.split.test
    for name, std in itertools.product(_MODELS, choices):
        options, distance = study.search.grid(job, name)[0] | choices[std], math.nan
        if model := study.model(options, ratio):
            drawn = model.sample(max(len(test), DIGITS), seed=job.seed)
            samples[f"{name}, std {std}"], distance = drawn[:DIGITS], frechet_distance(drawn, test)
        records.append({"model": name, "std": std, **study.test(options, ratio, ratio), "distance": distance})

    fields = (*METRICS, "distance")
    rows = ([each["model"], each["std"], *(number(each[field]) for field in fields)] for each in records)
    paragraphs = [
        f"## mnist: the posteriors' std, at missing ratio {ratio} (the paper's appendix B.2)",
        "The paper gives no figures. The distance is Fréchet's, squared, to the test digits, in pixels.",
        table(["model", "std", *fields], rows),
        f"Column means: {number(study.data.threshold)}. The CSV file has each model's options.",
    ]
    write_tables(job, "variance", records, paragraphs)
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for (field, label), axes in zip(_PLOTTED.items(), figure.subplots(1, 3), strict=True):
        for name in _MODELS:
            axes.plot(list(choices), [r[field] for r in records if r["model"] == name], "o", label=name)
        axes.set(xlabel="posterior std", ylabel=label)
        axes.legend()
    write_figure(job, "variance", figure)
    write_digits(job, "variance-samples", samples)


def _compare(study: Study, few: bool = False) -> Sweep:
    """Every model, with the same missing ratio in training and test. Ratio 0 gives the error's floor."""
    runs = [(model, ratio, ratio) for model in _MODELS for ratio in (0.0, *_ratios(study.job, few))]
    runs += [("default", ratio, ratio) for ratio in _ratios(study.job, few=True)]
    return Sweep(study, published.MAIN_TABLES[study.data.name], "gaps in training and test", runs)


def _ratios(job: Job, few: bool = False) -> tuple[float, ...]:
    """The missing ratios to run. A slow experiment asks for `few`, which a full job overrides."""
    return (0.5, 0.9) if job.quick else (0.1, 0.5, 0.9) if few and not job.full else published.RATIOS
