"""`fit`'s options: checked, then completed from the preset, the effort and the table's shape."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..checks import positive, whole_number
from ..data.table import CONTAINERS
from ..kernels.latent_rule import MAX_LATENTS, LatentRule

MAX_LAYERS, MAX_WIDTH, MAX_MEMBERS, MAX_SAMPLES = 64, 16384, 256, 16384
_USUAL_ROWS = 5000
_LEAST_EPOCHS = 5
_ROUGH_SHARE, _FINE_SAMPLES = 0.85, 4  # the share of a run that takes one sample, and the samples in the rest
_NARROW, _WIDE_SHARE = 16, 0.5  # the columns that get the whole budget of training, and the least share of it
_SHORT, _SHORT_SHARE = 4, 0.1  # with fewer rows than this for each column, the least share is less


class Preset(NamedTuple):
    """What a preset switches on. The default has all of it, and the paper's recipe has none."""

    prior: bool = True  # the latents have the prior N(0, I), and so inference can use the bank
    linear_start: bool = True  # the networks have a linear skip connection, set by factor analysis
    robust_transform: bool = True  # columns get curves, point masses, clipping and natural bounds
    encoder_mask: bool = True  # an encoder is told which numbers are missing
    validation: bool = True  # held-out cells stop training, and the training loss does not
    rules: bool = True  # rules are found, and so are sentinels, angles and running numbers
    regressions: bool = True  # each column gets a regression on the others
    amortisation: bool = True  # a large table gets amortised inference
    drift_warning: bool = True  # a batch that lies outside the training range gets a warning


PRESETS = {"default": Preset(), "paper": Preset._make(False for _ in Preset._fields)}


class Effort(NamedTuple):
    members: int
    visits: float  # row visits of one member on a table of 5,000 rows; they grow with the root of the rows
    width: int
    entries: int  # in one member's bank


EFFORTS = {
    "fast": Effort(members=2, visits=2.5e5, width=48, entries=6000),
    "balanced": Effort(members=2, visits=7.5e5, width=48, entries=12000),
    "best": Effort(members=4, visits=1.5e6, width=96, entries=32000),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. An option that is None is left to vadfast."""

    preset: str
    effort: str
    seed: int
    latent_optimizer: str
    inference: str = "adam"
    container: str = "numpy.float64"  # of the training table, for `sample`
    find_rules: bool = True
    latent_dim: int | None = None
    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    members: int | None = None
    noise: str | None = None
    posterior_std: float | None = None
    scale: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    importance_samples: int | None = None
    learning_rate: float | None = None
    latent_learning_rate: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name in _REQUIRED:
                object.__setattr__(self, name, _checked(name, value))

    @property
    def uses(self) -> Preset:
        return PRESETS[self.preset]

    @property
    def finds_rules(self) -> bool:
        return self.find_rules and self.uses.rules

    @property
    def samples(self) -> int:
        """K, the samples of a row's posterior in a step, where `samples_at` does not vary it."""
        return self.importance_samples or 2

    @property
    def member_count(self) -> int:
        return self.members or self.level.members

    @property
    def level(self) -> Effort:
        return EFFORTS[self.effort]

    def with_defaults(self, **defaults: Any) -> Self:
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def for_table(self, rows: int, columns: int, own_decoder: bool) -> Self:
        """Chooses all but the default preset's sizes, which wait for the factor analysis."""
        adam = self.latent_optimizer == "adam"
        # A small table gets some eight steps an epoch. Batches grow once there are hundreds.
        batch_size = min(max(rows // 128 * 16, 16), 128) if rows < 50_000 else min(rows // 25_000 * 128, 1024)
        if self.preset == "paper":
            return self.with_defaults(
                latent_dim=min(max(columns // 3, 2), 50),
                hidden=(100, 100),
                activation="relu",
                members=1,
                noise="fixed",
                posterior_std=math.exp(-7),
                scale="none",
                batch_size=batch_size,
                importance_samples=1,
                learning_rate=3e-3,
                latent_learning_rate=0.03 if adam else 0.01,
            )
        return self.with_defaults(
            activation="silu",
            members=1 if own_decoder else None,
            noise="column" if own_decoder else "cell",
            scale="column",
            batch_size=batch_size,
            latent_learning_rate=0.07 if adam else 0.01,
        )

    def for_latents(self, latent_dim: int) -> "Settings":
        """Chooses the rest, after `for_table`."""
        width = self.level.width * min(max(latent_dim // 12, 1), 3)
        hidden = (width,) * 3 if self.hidden is None else self.hidden
        # Adam moves every weight alike, so a wider layer's output moves further at one rate.
        rate = 7e-3 * min(1, 64 / max(hidden, default=64)) ** 0.5
        chosen = self.with_defaults(latent_dim=latent_dim, hidden=hidden, learning_rate=rate)
        return Settings(**vars(chosen))


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The options with which a model is trained. Those that are not listed here may still be None."""

    latent_dim: int
    hidden: tuple[int, ...]
    activation: str
    noise: str
    scale: str
    batch_size: int
    learning_rate: float
    latent_learning_rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if unset := [name for name in Settings.__annotations__ if getattr(self, name) is None]:
            raise ValueError(f"the settings lack {', '.join(unset)}")

    def for_shorter_run(self, spare: float, rows: int, columns: int) -> Self:
        """Spends a budget that is `spare` times what the run needs on more samples in a step.

        With few, the bound favours diagonal posteriors, and the model learns a curve such as a circle badly.
        A wide table gains nothing by them, and a long one spends no more on them than one of the usual size.
        """
        if columns > _NARROW:
            return self
        spare /= math.sqrt(max(rows / _USUAL_ROWS, 1))
        return self.with_defaults(importance_samples=min(max(int(self.samples * spare), self.samples), 16))

    def samples_at(self, progress: float) -> int:
        """K, once this share of the run is done.

        Most of a run only moves the posteriors into place, which one sample does nearly as well as two.
        At equal cost, that leaves the latent model 1.5% less error than two samples throughout do.
        """
        is_free = self.importance_samples is None and self.epochs is None and self.inference == "adam"
        if not is_free:
            return self.samples
        return 1 if progress <= _ROUGH_SHARE else _FINE_SAMPLES

    def most_epochs(self, rows: int, columns: int, weights: int) -> int:
        """The budget that early stopping works within. A large decoder gets fewer visits.

        So does a wide table, where the regressions do most of the work.
        """
        size_factor = min(1, 8 * self.level.width**2 / weights) ** 0.5
        size_factor *= max(
            min(1, _NARROW / columns), _SHORT_SHARE if rows < _SHORT * columns else _WIDE_SHARE
        )
        visits = self.level.visits * math.sqrt(rows / _USUAL_ROWS) * size_factor
        return min(max(round(visits / rows), _LEAST_EPOCHS), round(self.level.visits / 1000))

    def latent_rule(self) -> LatentRule:
        """How a training step moves a row's posterior."""
        return LatentRule(
            self.latent_learning_rate,
            prior=self.uses.prior,
            learn_std=self.posterior_std is None,
            adam=self.latent_optimizer == "adam",
            # A row is visited only once an epoch, and less momentum saves the latent model 0.4% of error.
            betas=(0.6 if self.uses.prior else 0.9, 0.99),
            # Learned noise can make the curvature any size, and no one SGD rate is stable for all.
            clip=math.inf if self.noise == "fixed" else 10.0,
        )


_REQUIRED = ("container", "preset", "effort", "latent_optimizer", "inference", "seed", "find_rules")
_CHOICES = {
    "preset": tuple(PRESETS),
    "effort": tuple(EFFORTS),
    "latent_optimizer": ("adam", "sgd"),
    "inference": ("adam", "metropolis", "encoder"),
    "container": CONTAINERS,
    "activation": ("relu", "silu"),
    "noise": ("fixed", "column", "cell"),
    "scale": ("column", "shared", "none"),
}
_RANGES = {
    "seed": (0, math.inf),
    "latent_dim": (1, MAX_LATENTS),
    "members": (1, MAX_MEMBERS),
    "epochs": (1, 2**31 - 1),
    "batch_size": (1, 2**31 - 1),
    "importance_samples": (1, MAX_SAMPLES),
}


def _checked(name: str, value: object) -> object:
    if name in _CHOICES:
        if not (isinstance(value, str) and value in _CHOICES[name]):
            raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")
        return value
    if name == "find_rules":
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"find_rules must be True or False, not {value!r}")
        return bool(value)
    if name in _RANGES:
        return whole_number(name, value, *_RANGES[name])
    return checked_widths(value) if name == "hidden" else positive(name, value)


def checked_widths(hidden: object) -> tuple[int, ...]:
    if not isinstance(hidden, tuple | list) or len(hidden) > MAX_LAYERS:
        raise TypeError(f"hidden must be a tuple of up to {MAX_LAYERS} widths, such as (64, 64)")
    return tuple(whole_number("a width in hidden", width, 1, MAX_WIDTH) for width in hidden)
