"""A transform's fields in NumPy, and what follows from them. `transform.py` describes them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

SLIVER = 0.1  # the y between the two limits of a two-valued column
PAIRS = ("reach", "censored", "bounds", "is_natural")  # the fields that are [2, columns]
_MOST_RATIO = 1e37


@dataclass(frozen=True, eq=False)
class HostTransform:
    centre: np.ndarray
    scale: np.ndarray
    spread: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    curved: np.ndarray
    reach: np.ndarray
    censored: np.ndarray
    bounds: np.ndarray
    is_natural: np.ndarray
    clip: np.ndarray

    @np.errstate(all="ignore")
    def forward(self, x: np.ndarray) -> np.ndarray:
        ratio = (x - self.centre) / np.where(self.scale > 0, self.scale, np.nan)
        return np.where(self.curved > 0, np.arcsinh(ratio), ratio) * self.gain + self.offset

    @cached_property
    def limits(self) -> np.ndarray:
        """The point masses in the model's units: float32 [2, columns]."""
        limits = np.where(np.isfinite(self.censored), self.forward(self.censored), self.censored)
        with np.errstate(over="ignore"):
            return limits.astype(np.float32)

    @cached_property
    def is_two_valued(self) -> np.ndarray:
        """bool [columns]. Those values are `censored`."""
        return self.limits[1] - self.limits[0] < 1.01 * SLIVER

    @cached_property
    def furthest(self) -> np.ndarray:
        """[2, columns] of y. It may go well past the observed range, but one stray latent not to any size."""
        margin = self.clip * (0.5 - 0.3 * self.curved)
        return self.reach + np.stack([-margin, margin])

    @cached_property
    def curved_reach(self) -> np.ndarray:
        """[2, columns] the reach of (y - offset) / gain. A straight column's is the point 0."""
        return np.where(self.curved > 0, (self.reach - self.offset) / self.gain, 0)

    @cached_property
    def training_range(self) -> np.ndarray:
        """[2, columns] the least and greatest x of training, or the clip where a wild cell lay beyond it."""
        with np.errstate(all="ignore"):
            ratio = (self.reach - self.offset) / self.gain
            ends = np.where(self.curved > 0, np.sinh(ratio), ratio) * self.scale + self.centre
        return np.where(np.isfinite(self.censored), self.censored, ends)  # a point mass, without the rounding

    @cached_property
    def wider_range(self) -> np.ndarray:
        """The training range, and as much again as its rounding could be. A constant column has none."""
        with np.errstate(all="ignore"):
            ends = self.training_range + 1e-3 * (self.training_range - self.training_range[::-1])
        return np.where(self.scale > 0, ends, np.nan)

    @cached_property
    def least_positive(self) -> np.ndarray:
        """The least x of training where a column is bounded at 0 and never was 0, and otherwise NaN."""
        least = self.training_range[0]
        never_zero = (self.reach[0] > self.forward(np.zeros_like(least))) & (least > 0)
        return np.where((self.bounds[0] == 0) & never_zero, least.clip(*self.bounds), np.nan)

    @cached_property
    def curve_ends(self) -> np.ndarray:
        """[2, columns] the least and greatest x."""
        return self.censored.clip(*self.bounds)

    @cached_property
    def curves(self) -> np.ndarray:
        """The inverse as (x - centre) / scale, which float32 holds. The op `curve_means` takes it."""
        unit, endless = np.where(self.scale > 0, self.scale, 1), np.array([[-np.inf], [np.inf]])
        with np.errstate(all="ignore"):
            ends = ((self.curve_ends - np.nan_to_num(self.centre)) / unit).clip(-_MOST_RATIO, _MOST_RATIO)
            slopes = np.hypot((self.censored - self.centre) / unit * self.curved, 1) / self.gain
            fields = [
                [self.offset, self.gain],
                # On a curve, the normal's far tail would rule the mean.
                np.where(self.curved > 0, self.reach, endless),
                self.furthest,
                self.curved_reach,
                ends,
                self.limits,
                np.where(np.isfinite(self.censored), slopes, 0),
            ]
            return np.array(fields, np.float32)
