"""Warns of a batch that is, as a whole, unlike the training rows."""

import numpy as np

from ..data.arrays import Array, library_of, placed_as, to_numpy
from ..data.host_transform import HostTransform
from ..data.notices import DriftWarning, terms, warn
from ..data.schema import Name, Schema, listed

_FAR = 1 / 3  # of a column's range, after the transform; a normal column of 1,000 rows gets over five stds
_SHARE = 0.1  # of a batch's rows must lie so far out, or more of them less far


class DriftCheck:
    """For the chunks of one call. It names each column once."""

    def __init__(self, transform: HostTransform, schema: Schema, wanted: bool) -> None:
        self._transform, self._schema, self._wanted = transform, schema, wanted
        self._named: set[Name] = set()
        self._rows = 0  # in the largest chunk, so that a short last one is not taken for a whole batch

    def __call__(self, values: Array) -> Array:
        """Gives the rows back."""
        numbers, self._rows = values[:, : len(self._schema.numeric)], max(self._rows, len(values))
        if self._wanted:
            low, high = placed_as(self._transform.wider_range, values)
            is_outside = (numbers < low) | (numbers > high)
            # A row adds at most 1 to a column's count, so most batches need no closer look.
            if library_of(values).count_nonzero(is_outside) >= max(_SHARE * self._rows, 1):
                self._check(
                    to_numpy(numbers[is_outside.any(1)]), bool(library_of(values).isnan(values).any())
                )
        return values

    @np.errstate(all="ignore")
    def _check(self, numbers: np.ndarray, has_gaps: bool) -> None:
        transform, (low, high) = self._transform, self._transform.reach
        # Wild cells of training lay beyond the clip, and tell of no range.
        y = transform.forward(numbers).clip(-transform.clip, transform.clip)
        excess = np.abs(y - y.clip(low, high)) / (_FAR * (high - low))
        drifted = has_gaps & (np.nansum(excess.clip(max=1), 0) >= max(_SHARE * self._rows, 1))
        if names := [name for name in self._schema.numeric_names(drifted) if name not in self._named]:
            self._named.update(names)
            warn(
                f"{terms().table} has values far outside the training range in {listed(names)}, so its gaps "
                "may be filled less well. Check the units, or fit on such rows too",
                DriftWarning,
            )
