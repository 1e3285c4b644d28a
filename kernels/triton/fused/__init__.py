"""Kernels for a narrow MLP, whose activations stay in registers from the first layer to the last.

Triton cannot slice a tensor in registers. So widths are padded to a power of two, and they and the depth are
compiled in. Tables with any columns share a binary, since the outputs are taken a head at a time.
"""
