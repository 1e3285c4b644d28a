"""`fit`'s options: checked, then completed from the preset, the effort and the table's shape."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..checks import positive, whole_number
from ..data.table import CONTAINERS
from ..kernels.latents import MAX_LATENTS, LatentRule

MAX_LAYERS, MAX_WIDTH, MAX_MEMBERS, MAX_SAMPLES = 64, 16384, 256, 16384


class Effort(NamedTuple):
    members: int
    visits: float  # row visits of one member on a table of 5,000 rows; they grow with the root of the rows
    width: int
    entries: int  # in one member's bank
    chains: int  # refined starts per row and member


EFFORTS = {
    "fast": Effort(members=2, visits=2.5e5, width=48, entries=8000, chains=1),
    "balanced": Effort(members=2, visits=1e6, width=64, entries=24000, chains=2),
    "best": Effort(members=4, visits=1.5e6, width=96, entries=32000, chains=2),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A value of None is yet to be chosen; `epochs`, `importance_samples` and `posterior_std` can stay so."""

    preset: str
    effort: str
    seed: int
    latent_optimizer: str
    inference: str = "adam"
    container: str = "numpy.float64"  # of the training table, for `sample`
    latent_dim: Any = None
    hidden: Any = None
    activation: Any = None
    members: Any = None
    noise: Any = None
    posterior_std: float | None = None
    scale: Any = None
    epochs: int | None = None
    batch_size: Any = None
    importance_samples: int | None = None
    learning_rate: Any = None
    latent_learning_rate: Any = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not (isinstance(value, str) and value in choices) and (value is not None or name in _NEEDED):
                raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        checked: dict[str, Any] = {"seed": whole_number("seed", self.seed, 0)}
        for name, most in _COUNTS.items():
            if (value := getattr(self, name)) is not None:
                checked[name] = whole_number(name, value, 1, most)
        for name in ("posterior_std", "learning_rate", "latent_learning_rate"):
            if (value := getattr(self, name)) is not None:
                checked[name] = positive(name, value)
        if self.hidden is not None:
            checked["hidden"] = checked_widths(self.hidden)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def prior(self) -> bool:
        return self.preset == "default"

    @property
    def samples(self) -> int:
        """K, as training starts."""
        return self.importance_samples or 2

    @property
    def member_count(self) -> int:
        return self.members or self.level.members

    @property
    def level(self) -> Effort:
        return EFFORTS[self.effort]

    def with_defaults(self, **defaults: object) -> "Settings":
        unset: dict[str, Any] = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return replace(self, **unset)

    def for_table(self, rows: int, columns: int, own_decoder: bool) -> "Settings":
        """All but the default preset's sizes, which wait for the factor analysis."""
        adam = self.latent_optimizer == "adam"
        # Some eight steps an epoch on a small table, and larger batches once there are hundreds.
        batch_size = min(max(rows // 128 * 16, 16), 128) if rows < 50_000 else min(rows // 25_000 * 128, 1024)
        if not self.prior:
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
        width = self.level.width * min(max(latent_dim // 12, 1), 3)
        sized = self.with_defaults(latent_dim=latent_dim, hidden=(width,) * 3)
        # Adam moves every weight alike, so a wider layer's output moves further at one rate.
        return sized.with_defaults(learning_rate=7e-3 * min(1, 64 / max(sized.hidden, default=64)) ** 0.5)

    def for_shorter_run(self, spare: float) -> "Settings":
        """Spend a budget that is `spare` times what the run needs on more members and samples.

        Members show more of the model's own uncertainty. Few samples make the bound favour diagonal
        posteriors, which weakens the correlations that the model learns.
        """
        more = 1 if self.members or spare < 4 else 2 if spare < 24 else 4
        samples = min(max(int(self.samples * spare / more), self.samples), 16)
        return self.with_defaults(members=min(self.member_count * more, 8), importance_samples=samples)

    def most_epochs(self, rows: int, weights: int) -> int:
        """The budget that stopping works within. A large decoder gets fewer visits."""
        visits = (
            self.level.visits * math.sqrt(rows / 5000) * min(1, 4 * self.level.width**2 * 2 / weights) ** 0.5
        )
        return min(max(round(visits / rows), 10), round(self.level.visits / 1000))

    def latent_rule(self) -> LatentRule:
        return LatentRule(
            self.latent_learning_rate,
            prior=self.prior,
            learn_std=self.posterior_std is None,
            adam=self.latent_optimizer == "adam",
            betas=(0.9, 0.99),
            # Learned noise can make the curvature any size, and no one SGD rate is stable for all.
            clip=math.inf if self.noise == "fixed" else 10.0,
        )


_NEEDED = ("container", "preset", "effort", "latent_optimizer", "inference")
_CHOICES = {
    "preset": ("default", "paper"),
    "effort": tuple(EFFORTS),
    "latent_optimizer": ("adam", "sgd"),
    "inference": ("adam", "metropolis", "encoder"),
    "container": CONTAINERS,
    "activation": ("relu", "silu"),
    "noise": ("fixed", "column", "cell"),
    "scale": ("column", "shared", "none"),
}
_COUNTS = {
    "latent_dim": MAX_LATENTS,
    "members": MAX_MEMBERS,
    "epochs": 2**31 - 1,
    "batch_size": 2**31 - 1,
    "importance_samples": MAX_SAMPLES,
}


def checked_widths(hidden: object) -> tuple[int, ...]:
    if not isinstance(hidden, tuple | list) or len(hidden) > MAX_LAYERS:
        raise TypeError(f"hidden must be a tuple of up to {MAX_LAYERS} widths, such as (64, 64)")
    return tuple(whole_number("a width in hidden", width, 1, MAX_WIDTH) for width in hidden)
