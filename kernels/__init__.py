"""Fused ops for training loops of your own. docs/reference/kernels.md has the maths and an example."""

from .api import latent_adam, masked_gaussian, masked_gaussian_grad, reparameterize
from .latents import Latents

__all__ = ["Latents", "latent_adam", "masked_gaussian", "masked_gaussian_grad", "reparameterize"]
