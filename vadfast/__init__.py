"""Learn from data with holes in it: `fit` a model, then `impute`, `draw` and `pool`."""

from typing import TYPE_CHECKING

from . import masks
from .fitting import fit
from .interface import Model, Posterior
from .loading import load
from .pooling import Pooled, pool

__all__ = [
    "Model",
    "Pooled",
    "Posterior",
    "VADClassifier",
    "VADImputer",
    "VADRegressor",
    "fit",
    "load",
    "masks",
    "pool",
]

if TYPE_CHECKING:
    from .estimators import VADImputer
    from .predictors import VADClassifier, VADRegressor
else:

    def __getattr__(name: str) -> object:
        """The estimators load on first use, since scikit-learn is slow to import."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import estimators, predictors

        return getattr(estimators if name == "VADImputer" else predictors, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
