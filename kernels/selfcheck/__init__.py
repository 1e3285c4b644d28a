"""Runs a tiny problem through a backend's kernels, and compares the answers with the reference's.

What a GPU kernel does depends on the card, the driver and the compiler, so each process checks once.
"""
