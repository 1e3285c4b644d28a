"""Warns of a batch that is, as a whole, unlike the training rows."""

from torch import Tensor

from ..data.notices import DriftWarning, terms, warn
from ..data.schema import Name, listed
from .ensemble import Ensemble

_FAR = 1 / 3  # of a column's range, after the transform; a normal column of 1,000 rows gets over five stds
_SHARE = 0.1  # of a batch's rows must lie so far out, or more of them less far


class DriftCheck:
    """For the chunks of one call. It names each column once."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._transform, self._schema = ensemble.transform, ensemble.schema
        self._wanted = ensemble.members[0].settings.uses.drift_warning
        self._named: set[Name] = set()
        self._rows = 0  # in the largest chunk, so that a short last one is not taken for a whole batch

    def __call__(self, values: Tensor) -> Tensor:
        """Gives the rows back, on the model's device."""
        values = values.to(self._transform.centre.device)
        numbers, self._rows = values[:, : self._transform.columns], max(self._rows, len(values))
        if self._wanted and self._transform.any_outside(numbers) and values.isnan().any():
            self._check(numbers)
        return values

    def _check(self, numbers: Tensor) -> None:
        transform, (low, high) = self._transform, self._transform.reach
        # A gap counts as the centre. Wild cells of training lay beyond the clip, and tell of no range.
        y = transform.forward(numbers.where(~numbers.isnan(), transform.centre))
        y = y.clamp(-transform.clip, transform.clip)
        excess = (y - y.clamp(low, high)).abs_() / (_FAR * (high - low))
        drifted = excess.clamp_(max=1).nansum(0) >= max(_SHARE * self._rows, 1)
        drifted[self._schema.keys] = False
        if names := [name for name in self._schema.numeric_names(drifted) if name not in self._named]:
            self._named.update(names)
            warn(
                f"{terms().table} has values far outside the training range in {listed(names)}, so its gaps "
                "may be filled less well. Check the units, or fit on such rows too",
                DriftWarning,
            )
