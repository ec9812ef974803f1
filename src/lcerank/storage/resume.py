"""Resume directories, in which a long job saves its progress beside its output."""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lcerank import distributed
from lcerank.errors import InputError
from lcerank.progress import log_message
from lcerank.storage import cache
from lcerank.storage.artifacts import StrPath
from lcerank.storage.hashing import compute_cache_key, compute_content_hash

_JOB_DIRECTORY_PATTERN = re.compile("[0-9a-f]{32}")


@contextmanager
def open_resume_directory(output: StrPath, key: object) -> Iterator[Path]:
    """Lock `output` and yield the resume directory of the job with `key`.

    The directory contains what an interrupted job with the same `key` saved, and is removed if the block succeeds. Each
    distributed process has its own `output`, and its directory starts as a copy of the main process's.
    """
    target = Path(output).resolve()
    parent_directory = target.with_name(f"{target.name}.unfinished")
    parent_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(parent_directory / "lock", timeout=0)
    resume_directory = parent_directory / compute_content_hash(key)
    try:
        lock.acquire()
    except Timeout:
        message = f"Another run is writing {output} (lock file: {lock.lock_file}). Wait, or change --output."
        raise InputError(message) from None
    try:
        if resume_directory.exists():
            log_message(f"Resuming from {parent_directory}.")
        elif _list_job_directories(parent_directory):
            log_message(
                f"The progress in {parent_directory} is for other inputs or settings, so this run does not resume."
            )
        resume_directory.mkdir(exist_ok=True)
        distributed.mirror(resume_directory)
        yield resume_directory
        for job_directory in _list_job_directories(parent_directory):
            shutil.rmtree(job_directory)
    finally:
        with suppress(OSError):  # A directory that contains saved progress is not removed.
            resume_directory.rmdir()
        with suppress(OSError):
            if not _list_job_directories(parent_directory):
                (parent_directory / "lock").unlink()
        lock.release()
        with suppress(OSError):
            parent_directory.rmdir()


def open_cache_resume_directory(kind: str, key: object) -> AbstractContextManager[Path]:
    """Open the resume directory for the computation of the cache entry that `kind` and `key` identify."""
    return open_resume_directory(distributed.own(cache.get_cache_directory() / f"{kind}-{compute_cache_key(key)}"), key)


def _list_job_directories(parent_directory: Path) -> list[Path]:
    return [path for path in parent_directory.iterdir() if _JOB_DIRECTORY_PATTERN.fullmatch(path.name)]
