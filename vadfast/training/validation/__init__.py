"""The held-out cells, which judge training."""
