"""Warns when gaps are filled from values unlike any in training."""

from torch import Tensor

from ..data.notices import terms, warn
from ..data.schema import Name, listed
from .ensemble import Ensemble

_MARGIN = 1 / 3  # of a column's range, after the transform; a normal column of 1,000 rows gets over five stds


class RangeCheck:
    """For the chunks of one call. It names each column once."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._transform, self._schema = ensemble.transform, ensemble.schema
        self._wanted = ensemble.members[0].settings.uses.range_warning
        self._named: set[Name] = set()

    def __call__(self, values: Tensor) -> Tensor:
        """Gives the rows back, on the model's device."""
        values = values.to(self._transform.centre.device)
        numbers = values[:, : self._transform.columns]
        outside = self._wanted and self._transform.any_outside(numbers)
        if outside and len(numbers := numbers[values.isnan().any(1)]):
            self._check(numbers)
        return values

    def _check(self, numbers: Tensor) -> None:
        transform, (low, high) = self._transform, self._transform.reach
        # A gap counts as the centre. Wild cells of training lay beyond the clip, and tell of no range.
        numbers = numbers.where(~numbers.isnan(), transform.centre)
        least, most = (
            transform.forward(end).clamp(-transform.clip, transform.clip) for end in numbers.aminmax(dim=0)
        )
        far = (low - least).maximum(most - high) > _MARGIN * (high - low)
        far[self._schema.keys] = False
        if names := [name for name in self._schema.numeric_names(far) if name not in self._named]:
            self._named.update(names)
            warn(
                f"{terms().table} has values far outside the training range in {listed(names)}, so the gaps "
                "in those rows may be filled badly. Check the units, or fit on such rows too"
            )
