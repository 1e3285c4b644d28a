"""Learn from data with holes in it: `fit` a model, then `impute`, `draw` and `pool`."""

import importlib
import os
from typing import TYPE_CHECKING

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
_FIRST_PROCESS = os.getpid()  # for `fork_safe`, whose own module may load only in a forked child

if TYPE_CHECKING:
    from . import kernels as kernels
    from . import masks
    from .estimators import VADImputer
    from .fitting import fit
    from .interface import Model, Posterior
    from .loading import load
    from .pooling import Pooled, pool
    from .predictors import VADClassifier, VADRegressor
else:
    _MODULES = {
        "Model": "interface",
        "Pooled": "pooling",
        "Posterior": "interface",
        "VADClassifier": "predictors",
        "VADImputer": "estimators",
        "VADRegressor": "predictors",
        "fit": "fitting",
        "kernels": "kernels",
        "load": "loading",
        "masks": "masks",
        "pool": "pooling",
    }

    def __getattr__(name: str) -> object:
        """Names load on first use: torch and scikit-learn are slow, and the command must see Ctrl-C first."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module(".fitting", __name__)  # threads that start at different modules can deadlock
        module = importlib.import_module(f".{_MODULES[name]}", __name__)
        globals()[name] = module if name == _MODULES[name] else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
