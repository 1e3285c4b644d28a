"""Learn from data with holes in it: `fit` a model, then `impute`, `draw` and `pool`."""

from .fitting import fit
from .interface import Model, Posterior, load
from .pooling import Pooled, pool

__all__ = ["Model", "Pooled", "Posterior", "fit", "load", "pool"]
