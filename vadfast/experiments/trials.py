"""Train one model on one data set, choose its settings, and score it as the paper does."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..fitting import fit
from ..interface import Model
from ..kernels.randomness import generator
from ..loading import load
from .datasets import Dataset
from .job import Job, Record

RATIOS = tuple(tenths / 10 for tenths in range(1, 10))
FEW_RATIOS = (0.1, 0.5, 0.9)
SEGMENTS = ("full", "missing", "partial")
MODELS: dict[str, Record] = {
    "VAD": {"preset": "paper"},
    "VAE": {"preset": "paper", "inference": "encoder"},
    "default": {"members": 1},
}

_JUDGED_ROWS = 2000
# The authors step every row after every batch, which moves a row some 30 times as far at one rate.
_LATENT_GAIN = 30


@dataclass(frozen=True)
class Plan:
    """Table 11's grid, and the budget that the VAD and the VAE both get."""

    epochs: int
    batch_size: int
    latents: tuple[int, ...] = (25, 50, 100)
    units: tuple[int, ...] = (50, 100, 200)
    choice_ratios: tuple[float, ...] = (0.5, 0.9)  # settings are chosen at these, and serve the nearer ratios
    judged_ratio: float = 0.2  # of the validation rows' observed cells, hidden as the experiment hides them

    def grid(self, job: Job, model: str) -> list[Record]:
        """All 54 points, or one point and a step from it along each axis."""
        axes = (self.latents, self.units, (2, 4, 6), (1e-3, 1e-2))
        base = (self.latents[0], self.units[1], 2, 1e-3)
        steps = (self.latents[1], self.units[2], 4, 1e-2)
        points: list[Any] = [base, *((*base[:i], step, *base[i + 1 :]) for i, step in enumerate(steps))]
        if job.full:
            points = list(itertools.product(*axes))
        if job.quick:
            points = [(4, 16, 2, 1e-2), (4, 16, 2, 1e-3)]
        return [
            MODELS[model]
            | {
                "latent_dim": latents,
                "hidden": [units] * layers,
                "learning_rate": rate,
                "batch_size": 32 if job.quick else self.batch_size,
                "epochs": job.epochs or (4 if job.quick else self.epochs),
            }
            | ({"latent_learning_rate": _LATENT_GAIN * rate} if model == "VAD" else {})
            for latents, units, layers, rate in points
        ]


class Trials:
    """Every step is kept in the job's store, and experiments share their trained models."""

    def __init__(self, job: Job, data: Dataset, plan: Plan) -> None:
        self.job, self.data, self.plan = job, data, plan

    def options(self, model: str, ratio: float) -> Record:
        """For `fit`. The default preset is not tuned."""
        if model == "default":
            return MODELS[model] | ({"epochs": 2, "latent_dim": 4, "hidden": [16]} if self.job.quick else {})
        return self.best(self.plan.grid(self.job, model), ratio)

    def best(self, candidates: list[Record], ratio: float) -> Record:
        at = (
            ratio
            if self.job.full and ratio
            else min(self.plan.choice_ratios, key=lambda r: round(abs(r - ratio), 3))
        )
        return min(candidates, key=lambda options: self._judge(options, at))

    def score(self, options: Record, ratio: float, test_ratio: float | None = None) -> Record:
        """The three errors on the test rows, which are NaN if training diverged, and what it all took."""
        tested = ratio if test_ratio is None else test_ratio

        def run() -> Record:
            truth, mask = self.data.part("test", tested, self.job.seed)
            model, watch = self.model(options, ratio), Stopwatch()
            guess = _reconstruct(model, truth, mask)
            return errors(guess, truth, mask) | watch.read("test")

        about = {"data": self.data.name, "train_ratio": ratio, "test_ratio": tested}
        return (
            about | self._once("test", options, ratio, run, test_ratio=tested) | self._train(options, ratio)
        )

    def threshold(self) -> float:
        """The error of the training rows' column means."""
        train, _, test = self.data.split
        return float(np.nanmean((test - np.nanmean(train, 0, dtype=float)) ** 2))

    def model(self, options: Record, ratio: float) -> Model | None:
        """None if training diverged."""
        if self._train(options, ratio)["diverged"]:
            return None
        return load(
            self.job.place(self._key("train", options, ratio), ".safetensors"), device=self.job.device
        )

    def _train(self, options: Record, ratio: float) -> Record:
        def run() -> Record:
            truth, mask = self.data.part("train", ratio, self.job.seed)
            watch = Stopwatch()
            model = _unless_diverged(
                lambda: fit(truth, mask, seed=self.job.seed, device=self.job.device, **options)
            )
            if model is None:
                return {"diverged": True}
            spent = watch.read("fit")
            model.save(self.job.place(self._key("train", options, ratio), ".safetensors"))
            return {"diverged": False, "threads": torch.get_num_threads()} | spent

        return self._once("train", options, ratio, run) | {"options": options}

    def _judge(self, options: Record, ratio: float) -> float:
        """The error on some observed cells of the validation rows, which inference does not see."""

        def run() -> Record:
            truth, mask = (each[:_JUDGED_ROWS] for each in self.data.part("validation", ratio, self.job.seed))
            observed = np.where(mask, truth, np.nan)
            shown = self.data.hide(observed, self.plan.judged_ratio, seed=generator(self.job.seed, "judging"))
            return errors(_reconstruct(self.model(options, ratio), observed, shown), observed, shown)

        error = self._once("validate", options, ratio, run, judged=self.plan.judged_ratio)["missing"]
        return math.inf if math.isnan(error) else error

    def _key(self, step: str, options: Record, ratio: float, **more: float) -> Record:
        return {"step": step, "data": self.data.digest, "options": options, "ratio": ratio, **more}

    def _once(
        self, step: str, options: Record, ratio: float, run: Callable[[], Record], **more: float
    ) -> Record:
        label = f"{self.data.name}, ratio {ratio}: {step} {describe(options)}"
        return self.job.once(label, self._key(step, options, ratio, **more), run)


def errors(guess: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> Record:
    """Mean squared errors over all the cells whose truth is known, the hidden ones, and the observed."""
    squares, known = (guess.astype(float) - truth) ** 2, ~np.isnan(truth)
    chosen = zip(SEGMENTS, (known, known & ~mask, mask), strict=True)
    return {name: float(squares[cells].mean()) if cells.any() else math.nan for name, cells in chosen}


def describe(options: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())


def _reconstruct(model: Model | None, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
    guess = _unless_diverged(lambda: model and model.reconstruct(x, mask))
    return np.full_like(x, np.nan) if guess is None else guess


def _unless_diverged(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except ValueError as error:
        if "diverged" not in str(error):
            raise
        return None


class Stopwatch:
    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def cpu_seconds(self) -> float:
        return time.process_time() - self._cpu

    def read(self, step: str) -> Record:
        wall = time.perf_counter() - self._wall
        return {f"{step}_seconds": wall, f"{step}_cpu_seconds": self.cpu_seconds()}
