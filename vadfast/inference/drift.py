"""Warns of a batch that is, as a whole, unlike the training rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from ..data.arrays import Array, library_of, to_numpy
from ..data.host_transform import HostTransform
from ..data.notices import DriftWarning, terms, warn
from ..data.schema import Name, Schema, listed
from ..data.transfers import is_on_card, read_later, sent_to

_Result = TypeVar("_Result")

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
        if self._wanted:
            is_outside = self._outside(values)
            self._judge(values, is_outside, library_of(values).count_nonzero(is_outside))
        return values

    def around(self, values: Array, work: Callable[[Array], Iterable[_Result]]) -> Iterable[_Result]:
        """The results of some work on the rows. On a card, the check shares the work's own wait."""
        return self._afterwards(values, work) if self._wanted and is_on_card(values) else work(self(values))

    def _afterwards(self, values: Array, work: Callable[[Array], Iterable[_Result]]) -> Iterator[_Result]:
        is_outside = self._outside(values)
        count = read_later(is_outside.count_nonzero())
        try:
            yield from work(values)
        finally:  # drift may be why the work failed
            self._judge(values, is_outside, count())

    def _outside(self, values: Array) -> Array:
        """bool [rows, numeric]"""
        numbers = values[:, : len(self._schema.numeric)]
        low, high = sent_to(self._transform.wider_range, values)
        return (numbers < low) | (numbers > high)

    def _judge(self, values: Array, is_outside: Array, count: float) -> None:
        self._rows = max(self._rows, len(values))
        # A row adds at most 1 to a column's count, so most batches need no closer look.
        if count >= max(_SHARE * self._rows, 1):
            numbers = values[:, : len(self._schema.numeric)][is_outside.any(1)]
            self._check(to_numpy(numbers), bool(library_of(values).isnan(values).any()))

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
