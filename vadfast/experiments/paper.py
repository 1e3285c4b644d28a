"""The experiments of the VAD paper that sweep the missing ratio."""

from collections.abc import Iterable

from . import datasets
from .job import Job, Record
from .sheets import digit_sheet
from .sweeps import Sweep, report
from .trials import FEW_RATIOS, RATIOS, Plan, Trials

SYNTHETIC = Plan(epochs=25, batch_size=128, choice_ratios=(0.5,))
MNIST = Plan(epochs=20, batch_size=256, latents=(50, 100, 200), units=(100, 200, 400))
_LANDMARKS = Plan(epochs=150, batch_size=64)
_MODALITIES = Plan(epochs=150, batch_size=64, judged_ratio=0.5)  # its ratio counts rows, not cells
_SGD_RATES = (1e-1, 1e-2, 1e-3)  # the paper's two, and one more, as a row's gradient here is a plain sum
_TABLES = {"synthetic-2": 1, "synthetic-4": 6, "synthetic-6": 7, "mnist": 8}
_TABLES |= {"muct68": 2, "menpo": 2, "mosi": 3, "mosi-glove": 3, "mfeat": 4, "mosei": 4}


def synthetic(job: Job) -> None:
    sweeps = [
        _compare(Trials(job, datasets.synthetic(job, modalities), SYNTHETIC), few=modalities > 2)
        for modalities in (2, 4, 6)
    ]
    report(job, "synthetic", sweeps)


def landmarks(job: Job) -> None:
    report(job, "landmarks", [_compare(Trials(job, data, _LANDMARKS)) for data in datasets.landmarks(job)])


def modalities(job: Job) -> None:
    report(job, "modalities", [_compare(Trials(job, data, _MODALITIES)) for data in datasets.modalities(job)])


def mnist(job: Job) -> None:
    trials = Trials(job, datasets.mnist(job), MNIST)
    report(job, "mnist", [_compare(trials, few=True)])
    digit_sheet(trials, _ratios(job, few=True))


def transfer(job: Job) -> None:
    """The same trained models as in `synthetic` and `landmarks`, tested at another ratio."""
    made = Trials(job, datasets.synthetic(job, 2), SYNTHETIC)
    faces = [Trials(job, data, _LANDMARKS) for data in datasets.landmarks(job)]
    sweeps = [_across(trials, 5, [(0.0, r) for r in _ratios(job)]) for trials in (made, *faces)]
    report(job, "transfer", [*sweeps, _across(made, 9, [(r, 0.0) for r in _ratios(job)])])


def optimizers(job: Job) -> None:
    trials, records = Trials(job, datasets.synthetic(job, 2), SYNTHETIC), []
    for ratio in _ratios(job):
        adam = trials.options("VAD", ratio)
        sgd = [adam | {"latent_optimizer": "sgd", "latent_learning_rate": rate} for rate in _SGD_RATES]
        records.append({"model": "VAD"} | trials.score(adam, ratio))
        records.append({"model": "VAD with SGD"} | trials.score(trials.best(sgd, ratio), ratio))
    report(job, "optimizers", [_sweep(trials, 10, "SGD against Adam", records, ("full",))])


def _compare(trials: Trials, few: bool = False) -> Sweep:
    """Ratio 0 gives the floor."""
    ratios = dict.fromkeys(("VAD", "VAE"), (0.0, *_ratios(trials.job, few)))
    records = [
        {"model": model} | trials.score(trials.options(model, ratio), ratio)
        for model, own in (ratios | {"default": _ratios(trials.job, few=True)}).items()
        for ratio in own
    ]
    return _sweep(trials, _TABLES[trials.data.name], "gaps in training and test", records)


def _across(trials: Trials, table: int, ratios: Iterable[tuple[float, float]]) -> Sweep:
    records = [
        {"model": model} | trials.score(trials.options(model, trained), trained, tested)
        for trained, tested in ratios
        for model in ("VAD", "VAE")
    ]
    title = (
        "trained with gaps, tested whole" if records[0]["train_ratio"] else "trained whole, tested with gaps"
    )
    return _sweep(trials, table, title, records, ("full",))


def _sweep(
    trials: Trials, table: int, title: str, records: list[Record], *segments: tuple[str, ...]
) -> Sweep:
    return Sweep(trials.data.name, table, title, trials.threshold(), records, *segments)


def _ratios(job: Job, few: bool = False) -> tuple[float, ...]:
    return (0.5, 0.9) if job.quick else FEW_RATIOS if few and not job.full else RATIOS
