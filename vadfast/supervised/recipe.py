"""The supervised estimators' options, checked."""

from dataclasses import dataclass

import numpy as np

from ..checks import positive, whole_number
from ..model.settings import MAX_SAMPLES, checked_widths

GENERATORS = {"vad": "adam", "miwae": "encoder"}  # and the `inference` that `fit` makes each with
BASELINES = ("zero", "learnable", "channels")
TRAININGS = ("joint", "separate", "impute")


@dataclass(kw_only=True)
class Recipe:
    method: str  # one of TRAININGS where there is a generator, else one of BASELINES
    seed: int
    hidden: tuple[int, ...]
    epochs: int | None
    batch_size: int
    learning_rate: float
    importance_samples: int
    use_gaps: bool | str

    def __post_init__(self) -> None:
        if self.method not in TRAININGS + BASELINES:
            raise ValueError(f"there is no method {self.method!r}")
        self.seed = whole_number("seed", self.seed, 0)
        self.hidden = checked_widths(self.hidden)
        self.epochs = None if self.epochs is None else whole_number("epochs", self.epochs, 1)
        self.batch_size = whole_number("batch_size", self.batch_size, 1)
        self.learning_rate = positive("learning_rate", self.learning_rate)
        self.importance_samples = whole_number("importance_samples", self.importance_samples, 1, MAX_SAMPLES)
        if isinstance(self.use_gaps, bool | np.bool_):
            self.use_gaps = bool(self.use_gaps)
        elif not (isinstance(self.use_gaps, str) and self.use_gaps == "auto"):
            raise ValueError(f"use_gaps must be 'auto', True or False, not {self.use_gaps!r}")

    @property
    def samples_gaps(self) -> bool:
        return self.method in ("joint", "separate")
