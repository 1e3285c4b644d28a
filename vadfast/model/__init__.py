"""Training and inference. Everything here sees only tensors."""
