"""The ops in pure torch, which define what every backend computes."""
