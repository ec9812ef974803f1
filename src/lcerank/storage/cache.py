"""A disk cache of computed results, keyed by their inputs and the package version."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lcerank import distributed
from lcerank.errors import InputError
from lcerank.storage.hashing import compute_cache_key
from lcerank.storage.staging import open_staging_path, remove_stale_directories

_MAX_CACHE_BYTES = 20 << 30
_ENTRY_NAME_PATTERN = re.compile(r"[a-z0-9-]+-[0-9a-f]{32}(\.unfinished)?")

_bytes_since_eviction = _MAX_CACHE_BYTES  # Bytes that this process wrote. It starts full, so the first write evicts.


def get_or_create_entry[T](
    kind: str, key: object, create: Callable[[Path], object], read: Callable[[Path], T], collective: bool = False
) -> T:
    """Return `read(directory)` for the entry with `kind` and `key`, calling `create(directory)` if it is absent.

    An entry for which `read` raises `InputError` is created again. One process per machine runs `create` while the
    others wait. With `collective`, all processes run `create` concurrently, so that it can shard its work.
    """
    entry_path = get_cache_directory() / f"{kind}-{compute_cache_key(key)}"
    is_sharded = collective and distributed.get_world_size() > 1
    if is_sharded and not all(distributed.all_gather_object(entry_path.exists(), kind)):
        _create_on_all_processes(entry_path, create)
    with _create_lock(entry_path), distributed.disable_collectives():
        if entry_path.exists():
            with suppress(InputError):
                value = read(entry_path)
                os.utime(entry_path)
                return value
            shutil.rmtree(entry_path)
        with _stage_entry(entry_path, create) as staging_path:
            staging_path.rename(entry_path)
        _evict_entries(entry_path.parent, entry_path)
        return read(entry_path)


def _create_on_all_processes(entry_path: Path, create: Callable[[Path], object]) -> None:
    with _create_lock(entry_path):
        shutil.rmtree(entry_path, ignore_errors=True)  # An older entry on one machine may differ by rounding.
    distributed.wait_at_barrier("cleared")
    # No lock is held during `create`, which waits for the other processes.
    with _stage_entry(entry_path, create) as staging_path, _create_lock(entry_path):
        if not entry_path.exists():
            staging_path.rename(entry_path)
            _evict_entries(entry_path.parent, entry_path)


@contextmanager
def _stage_entry(entry_path: Path, create: Callable[[Path], object]) -> Iterator[Path]:
    remove_stale_directories(entry_path)
    with open_staging_path(entry_path) as staging_path:
        staging_path.mkdir()
        create(staging_path)
        yield staging_path


def get_cache_directory() -> Path:
    """Return the cache directory, creating it if necessary."""
    directory = Path(os.environ.get("LCERANK_CACHE") or user_cache_path("lcerank")) / "kept"
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)  # Entries derive from private documents.
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {directory}: {error.strerror}. Set LCERANK_CACHE to another directory."
        ) from None
    return directory


def _create_lock(entry_path: Path) -> FileLock:
    return FileLock(entry_path.with_suffix(".lock"))


def _evict_entries(cache_directory: Path, newest_entry: Path) -> None:
    """Remove the least recently used entries that exceed `_MAX_CACHE_BYTES`, excluding `newest_entry`."""
    # Eviction scans every entry and a job may add thousands, so it runs only after 1% of the limit was added.
    global _bytes_since_eviction
    _bytes_since_eviction += _measure_directory_bytes(newest_entry)
    if _bytes_since_eviction < _MAX_CACHE_BYTES / 100:
        return
    _bytes_since_eviction, entries = 0, []
    for entry_path in cache_directory.iterdir():
        if _ENTRY_NAME_PATTERN.fullmatch(entry_path.name) and entry_path != newest_entry:
            with suppress(OSError):  # Another process may be evicting entries too.
                entries.append((entry_path.stat().st_mtime, _measure_directory_bytes(entry_path), entry_path))
    total_bytes = 0
    for _, size_bytes, entry_path in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > _MAX_CACHE_BYTES:
            # A resume directory contains its lock file.
            lock_path = entry_path / "lock" if entry_path.suffix else entry_path.with_suffix(".lock")
            with suppress(Timeout), FileLock(lock_path, timeout=0):
                shutil.rmtree(entry_path, ignore_errors=True)


def _measure_directory_bytes(entry_path: Path) -> int:
    return sum(file.stat().st_size for file in entry_path.rglob("*"))
