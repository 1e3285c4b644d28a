"""Measurements of speed and accuracy. Run each as `python -m benchmarks.NAME` from the checkout."""
