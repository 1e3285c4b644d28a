"""Tunes, trains and scores models on one data set, as the paper does."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..fitting import fit
from ..interface import Model
from ..kernels.randomness import generator
from ..loading import load
from .datasets import Dataset
from .job import Job, Record
from .metrics import errors

_VALIDATION_ROWS = 2000
# The authors step every row after every batch, which moves a row some 30 times as far at the same rate.
_LATENT_GAIN = 30
# These are the paper's two rates and a smaller one, because a row's gradient here is a plain sum.
_SGD_RATES = (1e-1, 1e-2, 1e-3)


@dataclass(frozen=True)
class Search:
    """The grid search of the paper's Table 11, with the training budget that the VAD and the VAE both get.

    The search runs at each of `ratios`, and any other missing ratio takes the winner at the nearest of them.
    It scores a candidate by hiding the share `held_out` of what the validation rows have observed.
    """

    epochs: int
    batch_size: int
    latents: tuple[int, ...] = (25, 50, 100)
    units: tuple[int, ...] = (50, 100, 200)
    ratios: tuple[float, ...] = (0.5, 0.9)
    held_out: float = 0.2

    def grid(self, job: Job, model: str) -> list[Record]:
        """The candidate options for `fit`: all 54 points, or one point and a step from it along each axis."""
        base = (self.latents[0], self.units[1], 2, 1e-3)
        steps = (self.latents[1], self.units[2], 4, 1e-2)
        points: list[Any] = [base, *((*base[:i], step, *base[i + 1 :]) for i, step in enumerate(steps))]
        if job.full:
            points = list(itertools.product(self.latents, self.units, (2, 4, 6), (1e-3, 1e-2)))
        if job.quick:
            points = [(4, 16, 2, 1e-2), (4, 16, 2, 1e-3)]
        batch_size, epochs = (32, 4) if job.quick else (self.batch_size, self.epochs)
        return [
            ({"preset": "paper"} if model == "VAD" else {"preset": "paper", "inference": "encoder"})
            | {"latent_dim": latents, "hidden": [units] * layers, "learning_rate": rate}
            | {"batch_size": batch_size, "epochs": job.epochs or epochs}
            | ({"latent_learning_rate": _LATENT_GAIN * rate} if model == "VAD" else {})
            for latents, units, layers, rate in points
        ]


class Study:
    """The runs on one data set. Each is kept in the job's cache, so experiments share their trained models.

    A model is identified by its `options` for `fit` and the missing `ratio` of its training rows.
    """

    def __init__(self, job: Job, data: Dataset, search: Search) -> None:
        self.job, self.data, self.search = job, data, search

    def tune(self, model: str, ratio: float) -> Record:
        """The best options for "VAD", "VAE" or "VAD with SGD". The model "default" is not tuned."""
        if model == "default":
            return {"members": 1} | ({"epochs": 2, "latent_dim": 4, "hidden": [16]} if self.job.quick else {})
        if model == "VAD with SGD":
            options = self.tune("VAD", ratio) | {"latent_optimizer": "sgd"}
            candidates = [options | {"latent_learning_rate": rate} for rate in _SGD_RATES]
        else:
            candidates = self.search.grid(self.job, model)
        if not (self.job.full and ratio):
            ratio = min(self.search.ratios, key=lambda each: round(abs(each - ratio), 3))
        return min(candidates, key=lambda options: self.validate(options, ratio))

    def validate(self, options: Record, ratio: float) -> float:
        """The error on observed cells of the validation rows that are held out from inference."""

        def run() -> Record:
            truth, mask = self.data.part("validation", ratio, self.job.seed)
            observed = np.where(mask, truth, np.nan)[:_VALIDATION_ROWS]
            shown = self.data.hide(observed, self.search.held_out, seed=generator(self.job.seed, "judging"))
            return self._evaluate(options, ratio, observed, shown)

        key = self._key("validate", options, ratio, judged=self.search.held_out)
        error = self._cached(key, run)["missing"]
        return math.inf if math.isnan(error) else error

    def test(self, options: Record, ratio: float, test_ratio: float) -> Record:
        """A line of the CSV file: the three errors on the test rows, and what training and testing took."""
        scores = self._cached(
            self._key("test", options, ratio, test_ratio=test_ratio),
            lambda: self._evaluate(options, ratio, *self.data.part("test", test_ratio, self.job.seed)),
        )
        about = {"data": self.data.name, "train_ratio": ratio, "test_ratio": test_ratio}
        return about | scores | self._train(options, ratio) | {"options": _describe(options)}

    def model(self, options: Record, ratio: float) -> Model | None:
        """The trained model, or None if its training diverged."""
        path = self.job.cache_path(self._key("train", options, ratio), ".safetensors")
        return None if self._train(options, ratio)["diverged"] else load(path, device=self.job.device)

    def _train(self, options: Record, ratio: float) -> Record:
        job, key = self.job, self._key("train", options, ratio)

        def run() -> Record:
            truth, mask = self.data.part("train", ratio, job.seed)
            training = partial(fit, truth, mask, seed=job.seed, device=job.device, **options)
            model, seconds = _timed("fit", training)
            if model is None:
                return {"diverged": True}
            model.save(job.cache_path(key, ".safetensors"))
            return {"diverged": False, "threads": torch.get_num_threads()} | seconds

        return self._cached(key, run)

    def _evaluate(self, options: Record, ratio: float, truth: np.ndarray, mask: np.ndarray) -> Record:
        """The errors are NaN if training or inference diverged."""
        model = self.model(options, ratio)
        guess, seconds = _timed("test", lambda: model and model.reconstruct(truth, mask))
        return errors(np.full_like(truth, np.nan) if guess is None else guess, truth, mask) | seconds

    def _key(self, step: str, options: Record, ratio: float, **more: float) -> Record:
        return {"step": step, "data": self.data.digest, "options": options, "ratio": ratio, **more}

    def _cached(self, key: Record, run: Callable[[], Record]) -> Record:
        label = f"{self.data.name}, ratio {key['ratio']}: {key['step']} {_describe(key['options'])}"
        return self.job.cached(label, key, run)


def _describe(options: Record) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items())


def _timed(step: str, work: Callable[[], Any]) -> tuple[Any, Record]:
    """The result of `work`, which is None if it diverged, and the wall and CPU seconds that it took."""
    wall, cpu, result = time.perf_counter(), time.process_time(), None
    try:
        result = work()
    except ValueError as error:
        if "diverged" not in str(error):
            raise
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return result, {f"{step}_seconds": wall, f"{step}_cpu_seconds": cpu}
