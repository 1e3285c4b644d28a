"""Learn from data with holes in it: `fit` a model, then `impute`, `draw` and `pool`.

`fit` trains a `Model` on an array, a data frame or a file, and `load` reads a saved one. `Model.impute` fills
each gap with one best guess. `Model.draw` gives several plausible tables, and `pool` combines an analysis of
each into one estimate and interval. `stack` joins the tables into one, for R's mice. `VADImputer`,
`VADClassifier` and `VADRegressor` are scikit-learn estimators, and `masks` hides cells so that you can test
an imputer.

Examples:
    >>> import numpy as np
    >>> import vadfast
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> X[::4, 0] = np.nan
    >>> model = vadfast.fit(X, epochs=5)
    >>> bool(np.isnan(model.impute(X)).any())
    False

    Estimate the first column's mean, with an interval that allows for its gaps:

    >>> columns = [table[:, 0] for table in model.draw(X, n=5)]
    >>> pooled = vadfast.pool([c.mean() for c in columns], [c.var(ddof=1) / len(c) for c in columns])
    >>> pooled.low < pooled.estimate < pooled.high
    True
"""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.2.0"  # pyproject.toml reads it from here

# `fork_safe` needs this, and its own module may be loaded only after the fork.
_FIRST_PROCESS = os.getpid()

if TYPE_CHECKING:
    from . import kernels as kernels
    from . import masks as masks
    from .data.notices import DriftWarning as DriftWarning
    from .estimators import VADImputer as VADImputer
    from .fitting import fit as fit
    from .interface import Model as Model
    from .interface import Posterior as Posterior
    from .loading import load as load
    from .pooling import Pooled as Pooled
    from .pooling import pool as pool
    from .pooling.long_table import stack as stack
    from .predictors import VADClassifier as VADClassifier
    from .predictors import VADRegressor as VADRegressor
else:
    from .imports import importing_for

    _MODULES = {
        "DriftWarning": "data.notices",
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
        "stack": "pooling.long_table",
    }
    __all__ = [name for name in _MODULES if name != "kernels"]

    def __getattr__(name: str) -> object:
        """Import a public name on its first use.

        Torch and scikit-learn are slow to import, and the command must be able to catch Ctrl-C before then.
        """
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with importing_for(f"vadfast.{name}"):
            module = importlib.import_module(f".{_MODULES[name]}", __name__)
        globals()[name] = module if name == _MODULES[name] else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
