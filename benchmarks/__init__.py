"""Everything that the manual measures. `python -m benchmarks` runs it, and each folder serves one page."""
