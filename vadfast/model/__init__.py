"""The parts of a fitted latent model. Everything here sees only tensors."""
