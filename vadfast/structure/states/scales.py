"""The features of the state model, on the scale on which rows resemble each other.

A skewed column's is that of the model's transform. A person's incomes differ by a factor rather than by an
amount. On a linear scale, the few high earners would set the noise, and everybody else's rows would seem to
tell nothing of each other.
"""

from dataclasses import dataclass, fields

import numpy as np

from ...data.host_transform import HostTransform
from ..layout import Layout

_LEAST_PAIRS, _LEAST_GAIN = 20, 0.02  # the second is in log-likelihood, for each row


@dataclass(frozen=True, eq=False)
class LinearFeatures:
    """The fields of the regressions' `Features` in NumPy, for some that are not bent."""

    column: np.ndarray
    level: np.ndarray
    base: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    credible: np.ndarray
    clip: np.ndarray
    limits: np.ndarray
    bend: np.ndarray
    is_two_valued: np.ndarray

    def __len__(self) -> int:
        return len(self.column)

    @property
    def is_class(self) -> np.ndarray:
        """Whether its mean is a chance."""
        return (self.level >= 0) | self.is_two_valued

    def subset(self, kept: np.ndarray) -> "LinearFeatures":
        return LinearFeatures(*(getattr(self, field.name)[..., kept] for field in fields(self)))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """float64 rows in the user's units to [rows, features], with NaN in the gaps."""
        cells, is_level = values.take(self.column, axis=1), self.level >= 0
        codes = cells[:, is_level]
        cells[:, is_level] = np.where(np.isnan(codes), np.nan, codes == self.level[is_level])
        cells[(cells < self.credible[0]) | (cells > self.credible[1])] = np.nan
        return self._standardised(cells.clip(*self.clip))

    def decode(self, x: np.ndarray) -> np.ndarray:
        """To the user's units, in which a point mass must be hit exactly."""
        (low, high), (least, most) = self._standardised(self.limits), self.limits
        return np.where(x <= low, least, np.where(x >= high, most, x * self.scale + self.centre))

    def _standardised(self, cells: np.ndarray) -> np.ndarray:
        return (cells - self.centre) / self.scale


@dataclass(frozen=True, eq=False)
class Scales:
    linear: LinearFeatures
    bends: np.ndarray  # [4, features] centre, scale, gain and offset of an asinh; the scale is 0 for none

    def __len__(self) -> int:
        return len(self.linear)

    @np.errstate(all="ignore")
    def encode(self, values: np.ndarray) -> np.ndarray:
        x, is_bent = self.linear.encode(values), self.bends[1] > 0
        centre, scale, gain, offset = self.bends[:, is_bent]
        x[:, is_bent] = np.arcsinh((x[:, is_bent] - centre) / scale) * gain + offset
        return x

    @np.errstate(all="ignore")
    def in_user_units(self, x: np.ndarray) -> np.ndarray:
        """The inverse of `encode`, though still [rows, features]."""
        x, is_bent = x.copy(), self.bends[1] > 0
        centre, scale, gain, offset = self.bends[:, is_bent]
        x[:, is_bent] = np.sinh((x[:, is_bent] - offset) / gain) * scale + centre
        return self.linear.decode(x).clip(*self.linear.clip)

    def steps(self, values: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """[rows, features] what the `shifts` of their features add to the rows' cells."""
        x = self.encode(values)
        return self.in_user_units(x + shifts) - self.in_user_units(x)

    def subset(self, kept: np.ndarray) -> "Scales":
        return Scales(self.linear.subset(kept), self.bends[:, kept])


def scales_of(linear: LinearFeatures, transform: HostTransform) -> Scales:
    bends, numbers = np.zeros((4, len(linear))), linear.level < 0
    column, centre, unit = linear.column[numbers], linear.centre[numbers], linear.scale[numbers]
    own = [(transform.centre[column] - centre) / unit, (transform.scale * transform.curved)[column] / unit]
    bends[:, numbers] = [*own, transform.gain[column], transform.offset[column]]
    return Scales(linear, bends)


@np.errstate(all="ignore")  # pairs that never vary gain NaN, and so lose their bend
def straightened(scales: Scales, values: np.ndarray, layout: Layout) -> Scales:
    """Without the bends that a regression on the row before does not bear out, as in Box and Cox (1964).

    A column whose groups drift apart is skewed as a whole, although each step in it is normal.
    """
    values, bends = values[layout.order], scales.bends.copy()
    follows = np.diff(layout.groups[layout.order]) == 0
    both = np.stack([scales.linear.encode(values), scales.encode(values)])  # [2, rows, features]
    for feature in np.flatnonzero(bends[1] > 0):
        x, (centre, scale, gain, _) = both[:, :, feature], bends[:, feature]
        is_pair = follows & ~np.isnan(np.diff(x[0]))
        if is_pair.sum() >= _LEAST_PAIRS:
            before, after = (
                each[:, is_pair] - each[:, is_pair].mean(1, keepdims=True) for each in (x[:, :-1], x[:, 1:])
            )
            left = (after**2).mean(1) - (before * after).mean(1) ** 2 / (before**2).mean(1)
            log_slope = np.log(gain / np.hypot(x[0, 1:][is_pair] - centre, scale)).mean()
            bends[1, feature] *= np.log(left[0] / left[1]) / 2 + log_slope > _LEAST_GAIN
    return Scales(scales.linear, bends)
