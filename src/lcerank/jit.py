"""Numba compilation with an on-disk cache."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _hash_source_directory(directory: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.glob("*.py")))).hexdigest()[:12]


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, to run without the GIL, and cache it on disk if possible."""
    import numba

    # Numba invalidates its cache when the function's file changes, but not when an inlined sibling module does.
    function.__qualname__ += f"_{_hash_source_directory(Path(inspect.getfile(function)).parent)}"
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # Neither the package directory nor the user's cache directory is writable.
        return numba.njit(function, nogil=True, error_model="numpy")
