"""Arrays on disk: temporary memory maps and cached results."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lcerank.errors import InputError
from lcerank.storage.cache import get_or_create_entry
from lcerank.storage.staging import translate_disk_full_error


def concatenate_on_disk(chunks: Iterable[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """Concatenate `chunks` into a flat array that maps an anonymous temporary file, which is freed with it."""
    with (
        translate_disk_full_error(tempfile.gettempdir(), "Set TMPDIR to a directory with more free space."),
        tempfile.TemporaryFile() as file,
    ):
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, dtype).ravel().data)
        file.flush()
        return np.asarray(np.memmap(file, dtype)) if file.tell() else np.empty(0, dtype)


def get_or_compute_arrays(
    kind: str, key: object, compute: Callable[[], Iterable[ArrayLike]], collective: bool = False
) -> list[np.ndarray]:
    """Return the cached result of `compute` for `kind` and `key`. With `together`, all processes compute it."""

    def read_arrays(directory: Path) -> list[np.ndarray]:
        try:
            with np.load(directory / "arrays.npz") as arrays:
                return list(arrays.values())
        except (OSError, EOFError, ValueError, BadZipFile) as error:
            raise InputError(f"{directory} is damaged ({error}). Remove it.") from error

    return get_or_create_entry(
        kind, key, lambda directory: np.savez(directory / "arrays.npz", *compute()), read_arrays, collective
    )
