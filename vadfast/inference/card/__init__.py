"""Fills and draws on a GPU that wait for it only once. The code in torch, from `Ensemble`, defines them."""
