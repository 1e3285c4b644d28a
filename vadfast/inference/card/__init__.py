"""A fill on a GPU that waits for it only once. The code in torch, from `Ensemble`, is its definition."""
