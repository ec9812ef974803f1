"""Settings, each declared once. This package imports neither torch nor Numba."""
