"""Kernels that decode and find modes with an MLP of any shape, where the fused ones do not cover it.

As in the tile kernels, whose passes they use, activations lie in a workspace and no size is compiled in.
"""
