"""Posteriors by Metropolis-Hastings."""
