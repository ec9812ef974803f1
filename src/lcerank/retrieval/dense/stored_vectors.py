"""The corpus vectors in a saved index, and the test of whether a model still produces them."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

_SAMPLE_ROW_COUNT = 8
# The largest relative L2 error that rounding causes in a vector. "auto" never selects int8.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.05, "auto": 0.05, "int8": 0.25}


@dataclass(frozen=True)
class CorpusVectors:
    """One vector per corpus row, with the settings that encoded it. `key` is a content hash of those inputs."""

    array: np.ndarray
    key: str
    precision: str
    document_prefix: str

    def save(self, directory: Path) -> dict[str, Any]:
        """Write the vector file into `directory`, and return the manifest entries that describe it."""
        file_name = f"vectors-{self.key}.npy"
        np.save(directory / file_name, self.array)
        return {"vectors": {"file": file_name, "precision": self.precision}}

    @classmethod
    def load(cls, directory: Path, manifest: Mapping[str, Any]) -> Self | None:
        """Memory-map the vectors of the index in `directory`, if its verified `manifest` lists any."""
        # Release 0.1.0 wrote no "vectors" entry, so only the file list identifies the file.
        entry = manifest.get("vectors", {})
        file_name = entry.get("file") or next(iter(fnmatch.filter(manifest["files"], "vectors-*.npy")), None)
        if file_name is None:
            return None
        path, settings = directory / file_name, manifest["retriever"]["settings"]
        array = np.asarray(np.load(path, "c"))  # Copy-on-write, because torch requires a writable array.
        key = path.stem.removeprefix("vectors-")
        return cls(array, key, entry.get("precision", settings["dense_precision"]), settings["document_prefix"])

    def matches_encoder(
        self, encode_rows: Callable[[np.ndarray], np.ndarray], precision: str, document_lengths: np.ndarray
    ) -> bool:
        """Return whether `encode_rows`, which computes in `precision`, reproduces a sample of the vectors.

        The sample includes the longest document, which reveals a change of the model's maximum length.
        """
        spaced_rows = np.linspace(0, len(self.array) - 1, _SAMPLE_ROW_COUNT - 1).astype(int)
        rows = np.unique([*spaced_rows, document_lengths.argmax()])
        expected, actual = self.array[rows], encode_rows(rows)
        if expected.shape != actual.shape:
            return False
        tolerance = max(_TOLERANCES[self.precision], _TOLERANCES[precision])
        return bool((np.linalg.norm(actual - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all())
