"""Imports that wait until they are needed, since a server fills gaps without torch."""

import contextlib
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()  # threads that begin their imports at different modules can deadlock


@contextlib.contextmanager
def importing_for(purpose: str) -> Iterator[None]:
    """Around import statements. A package that is not installed is reported with what wanted it."""
    try:
        with _LOCK:
            yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "sklearn", "scipy"):
            raise
        package = "scikit-learn" if error.name == "sklearn" else error.name
        message = f"{purpose} needs {package}, which is not installed; run `pip install {package}`"
        raise ModuleNotFoundError(message, name=error.name) from error
