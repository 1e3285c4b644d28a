"""Fused ops for training loops of your own. docs/reference/kernels.md has the maths and an example."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Latents", "latent_adam", "masked_gaussian", "masked_gaussian_grad", "reparameterize"]

if TYPE_CHECKING:
    from .api import latent_adam, masked_gaussian, masked_gaussian_grad, reparameterize
    from .latents import Latents
else:

    def __getattr__(name: str) -> object:
        """They need torch, which the engine's modules in this package do not."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".api", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
