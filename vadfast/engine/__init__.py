"""Fills and draws on a CPU, in one native call and without torch. csrc/engine has the C++."""
