"""The trained model as users see it: their tables in, their tables out. Pickles look its names up here."""

from .model import Model, _unpickle, unpacked
from .posterior import Posterior

__all__ = ["Model", "Posterior", "_unpickle", "unpacked"]
_unpickle.__module__ = Posterior.__module__ = __name__  # so that new pickles do not depend on the files here
