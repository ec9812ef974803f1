"""Numba kernels for the encoder. They take raw addresses, which `nn.backends.cpu.ops` validates."""
