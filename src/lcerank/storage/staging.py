"""Hidden staging directories, in which an output is written before an atomic rename."""

import errno
import glob
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from lcerank.errors import InputError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# NumPy's write errors have no errno, so their messages are matched.
_DISK_FULL_PATTERN = re.compile(r"No space left|Not enough free space|requested and \d+ written")
_STAGING_PATH_PATTERN = re.compile(r"\.([^/\\]+)\.partial-\w{8}.new")
_LOCK_TIMEOUT_SECONDS = 60  # A newer staging directory without content may not have been locked yet.


class DiskFullError(InputError, OSError):
    """A write failed because the disk is full or a quota is exceeded."""


@contextmanager
def translate_disk_full_error(
    path: object, remedy: str = "Free some disk space, and run the same command again."
) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS and not _DISK_FULL_PATTERN.search(str(error)):
            raise
        display_path = _STAGING_PATH_PATTERN.sub(r"\1", str(path))  # One output may be staged inside another.
        raise DiskFullError(
            f"Cannot write {display_path}: {os.strerror(error.errno or errno.ENOSPC)}. {remedy}"
        ) from None


@contextmanager
def open_staging_path(target: Path) -> Iterator[Path]:
    """Yield an unused path on `target`'s file system. Anything that is still there on exit is removed."""
    from filelock import FileLock

    directory = target.with_name(_get_staging_prefix(target) + secrets.token_hex(4))
    directory.mkdir(parents=True)
    try:
        with FileLock(directory / "lock"):  # Released when the process dies, which marks the directory as stale.
            yield directory / "new"
    finally:
        _remove_staging_directory(directory, target)


def commit_staged_output(staging_path: Path, target: Path) -> None:
    """Rename `staging_path` to `target`, with fsync so that a power failure cannot leave a partial output."""
    for path in *staging_path.rglob("*"), staging_path:
        _fsync_path(path)
    if target.is_dir():
        target.rename(staging_path.with_name("old"))
    staging_path.replace(target)
    _fsync_path(target.parent)


def remove_stale_directories(target: Path) -> None:
    """Remove the staging directories that killed processes left beside `target`."""
    for directory in target.parent.glob(glob.escape(_get_staging_prefix(target)) + "[0-9a-f]" * 8):
        from filelock import FileLock

        with suppress(OSError):  # This includes Timeout, for a lock that is held.
            has_content = any((directory / name).exists() for name in ("new", "old"))
            if not directory.is_symlink() and (
                has_content or time.time() - directory.stat().st_mtime > _LOCK_TIMEOUT_SECONDS
            ):
                with FileLock(directory / "lock", timeout=0):
                    pass
                _remove_staging_directory(directory, target)


def _get_staging_prefix(target: Path) -> str:
    # A long name is hashed, so that the prefix fits the file system's 255-byte limit.
    name = os.fsencode(target.name)
    return f".{target.name if len(name) < 200 else sha256(name).hexdigest()}.partial-"


def _remove_staging_directory(directory: Path, target: Path) -> None:
    """Remove `directory`, first restoring the old `target` if its replacement was interrupted."""
    if (directory / "old").exists() and (directory / "new").exists() and not target.exists():
        (directory / "old").rename(target)
    shutil.rmtree(directory, ignore_errors=True)


def _fsync_path(path: Path) -> None:
    if path.is_symlink():
        return
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Windows and some network file systems cannot fsync a directory.
            raise
