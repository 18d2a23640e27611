"""CPU kernels for matmul and cached attention, generated in Python and compiled by llvmlite.

XLA's CPU backend repacks a weight matrix at every call, and copies whatever part of a KV cache it
reads. These kernels read both in place. Each has an equivalent in plain JAX, which serves wherever
a custom call cannot. Numba would express them more briefly, but it has no explicit vectors, and it
does not support the NumPy version that this package requires.
"""
