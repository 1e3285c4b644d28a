"""What only the files of formats 1 to 3 need. docs/format.md lists what each of them lacks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..data.schema import Schema
from ..inference.ensemble import Ensemble
from ..inference.means import expectations
from ..model.likelihoods import encode
from ..training.history import CATEGORICAL_ERRORS
from .arrays import Reader
from .storage import Arrays


def upgraded(arrays: Arrays, info: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """With the entries that the file's version did not have. Pickles carry no version, so none is asked."""
    if "schema" not in info:  # version 1 had only plain numbers
        columns = len(arrays["floor"])
        rates = {f"history.{name}": np.full(columns, np.nan) for name in CATEGORICAL_ERRORS}
        arrays = arrays | rates | {"lookups": np.empty((0, 5))}
        info = info | {"schema": Schema.of_numbers(columns).to_json()}
    # Versions 1 and 2 did not count the rows. Up to the bank's size, its hashes do.
    return arrays, {"rows": len(np.unique(arrays["0.bank.tags"])), "shortcut": None, "blocks": []} | info


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibratedEnsemble(Ensemble):
    """A model with no regressions, whose draws get variance calibration in their place.

    Training leaves every std above a floor, so a column that the others all but determine would get intervals
    several times too wide. Small departures of a draw from the posterior mean are shrunk; large ones stay.
    """

    # [2, numeric columns] the factor, and the departure (in the model's units) that gets half the shrinking
    calibration: Tensor

    def _latent_draws(self, known: Tensor, hashes: Tensor, draws: range, seed: int, first_row: int) -> Tensor:
        cells = super()._latent_draws(known, hashes, draws, seed, first_row)
        (factor, reach), transform, numeric = self.calibration, self.transform, slice(self.transform.columns)
        mean = self.members[0].best_guess(expectations(self.members, encode(transform, known), hashes))[
            :, numeric
        ]
        departure = cells[..., numeric] - mean
        shrinking = (1 - factor) / (1 + (departure * transform.slope(mean) / reach) ** 6)
        cells[..., numeric] -= (departure * shrinking).where(factor < 1, 0)
        return cells


def calibrated(ensemble: Ensemble, take: Reader) -> Ensemble:
    if "sharpness" not in take.arrays:
        return ensemble
    calibration = take("sharpness", np.float64, 2, ensemble.transform.columns)
    return (
        CalibratedEnsemble(**vars(ensemble), calibration=calibration)
        if (calibration[0] < 1).any()
        else ensemble
    )
