"""The figures of docs/gpu.md, and what `make gpu` runs."""
