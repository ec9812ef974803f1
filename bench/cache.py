"""A cache of expensive results under out/bench. Delete the directory to reset it."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lcerank.progress import log_message

CACHE_DIRECTORY = Path("out/bench").absolute()


def get_or_create_directory(name: str, key: Any, populate: Callable[[Path], Any]) -> Path:
    """Return the directory that `populate` writes, created atomically. `key` must cover all its inputs."""
    directory = CACHE_DIRECTORY / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:10]}"
    if not directory.exists():
        log_message(f"Creating {directory.name}")
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY, prefix=".") as temporary_directory:
            staging_directory = Path(temporary_directory, "staged")
            staging_directory.mkdir()
            populate(staging_directory)
            staging_directory.rename(directory)
    return directory


def get_or_compute_value(name: str, key: Any, compute: Callable[[], Any]) -> Any:
    directory = get_or_create_directory(
        name, key, lambda directory: (directory / "value.json").write_text(json.dumps(compute()))
    )
    return json.loads((directory / "value.json").read_text())
