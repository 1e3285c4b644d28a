"""Runs the benchmarks, stores their results, and writes those into the manual."""
