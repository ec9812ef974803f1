"""The CPU backend, on Numba kernels."""
