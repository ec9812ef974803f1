"""Atomic writes of output directories and files, which never delete user-created files."""

import gzip
import io
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from lcerank.errors import InputError
from lcerank.progress import log_message
from lcerank.storage.manifest import MANIFEST as MANIFEST
from lcerank.storage.manifest import (
    compute_file_record,
    find_edited_files,
    format_manifest,
    list_files,
    read_unverified_manifest,
    verify_checksums,
    write_manifest,
)
from lcerank.storage.staging import (
    commit_staged_output,
    open_staging_path,
    remove_stale_directories,
    translate_disk_full_error,
)

StrPath = str | os.PathLike[str]


def check_output(path: StrPath, kind: str, overwrite: bool = False) -> None:
    """Raise an `InputError` if `write_artifact` would reject `path`. Call it before a long computation."""
    target = _resolve_output_path(path)
    if not target.exists():
        return
    if not target.is_dir():
        raise InputError(f"{path} is a file, and the output is a directory. Choose another name.")
    if target == Path.cwd() or os.path.ismount(target):
        raise InputError(
            f"{path} is the current directory or a mount point, so it cannot be replaced atomically. "
            f"Choose a new directory inside it, such as {Path(path) / kind}."
        )
    existing_names = list_files(target)
    if not existing_names:
        return
    manifest = read_unverified_manifest(target)
    if manifest is None:
        raise InputError(
            f"{path} contains files that lcerank did not write, for example {existing_names[0]!r}. "
            "Choose a new or empty directory."
        )
    if manifest["kind"] != kind:
        raise InputError(f"{path} contains a saved {manifest['kind']}, not a saved {kind}. Choose another path.")
    foreign_names = sorted(set(existing_names) - set(manifest.get("files") or []))
    if foreign_names:
        raise InputError(
            f"{path} already exists and contains {foreign_names[0]!r}, which lcerank did not write. "
            "Choose another directory, or move that file out and pass --overwrite."
        )
    if not overwrite:
        raise InputError(f"{path} already contains a saved {kind}. Pass --overwrite, or choose another path.")


@contextmanager
def write_artifact(
    path: StrPath, kind: str, version: int, metadata: dict[str, Any], overwrite: bool = False
) -> Iterator[Path]:
    """Yield a staging directory, which is renamed to `path` only if the block succeeds.

    The manifest is written last, so the block may still add to `metadata`. It lists every file with a checksum, which
    lets a later `overwrite` detect added and edited files.
    """
    check_output(path, kind, overwrite)
    target = _resolve_output_path(path)
    with translate_disk_full_error(path), open_staging_path(target) as staging_path:
        staging_path.mkdir()
        yield staging_path
        write_manifest(staging_path, {"kind": kind, "version": version, **metadata})
        with _preserve_output_on_conflict(staging_path, target):
            check_output(path, kind, overwrite)
        _back_up_edited_files(target, list_files(target))
        commit_staged_output(staging_path, target)


def replace_files(directory: Path, text_by_name: dict[str, str]) -> None:
    """Write `text_by_name` into the finished artifact `directory`. Edited versions are backed up first."""
    _back_up_edited_files(directory, text_by_name)
    for name, text in text_by_name.items():
        with write_file(directory / name, overwrite=True) as stream:
            stream.write(text)
    if manifest := read_unverified_manifest(directory):
        editable_records = manifest.get("editable", {}) | {
            name: compute_file_record(directory / name) for name in text_by_name
        }
        with write_file(directory / MANIFEST, overwrite=True) as stream:
            stream.write(format_manifest(manifest | {"editable": editable_records}))


def _back_up_edited_files(directory: Path, file_names: Iterable[str]) -> None:
    """Copy the edited files among `file_names` to a new sibling of `directory`, before they are replaced."""
    if not (edited_names := find_edited_files(directory, file_names)):
        return
    backup_directory = _make_sibling_path(directory.resolve(), "edited")
    with open_staging_path(backup_directory) as staging_path:
        for name in edited_names:
            (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(directory / name, staging_path / name, follow_symlinks=False)
        commit_staged_output(staging_path, backup_directory)
    log_message(
        f"Files of {directory} that may have been edited are kept in {backup_directory}: {', '.join(edited_names)}."
    )


def _make_sibling_path(path: Path, label: str) -> Path:
    return path.with_name(f"{label}-{secrets.token_hex(4)}-{path.name[:50]}")


def update_manifest(directory: Path, metadata: dict[str, Any], files: dict[str, str] | None = None) -> None:
    """Add `metadata` and text `files` to the artifact `directory`, which is nested in a staging directory."""
    manifest = json.loads((directory / MANIFEST).read_text(encoding="utf-8"))
    for name, text in (files or {}).items():
        (directory / name).write_text(text, encoding="utf-8")
    write_manifest(directory, manifest | metadata)


def is_artifact(path: StrPath) -> bool:
    return (Path(path) / MANIFEST).exists()


def read_manifest(path: StrPath, kind: str, version: int) -> dict[str, Any]:
    """Verify that `path` is an intact artifact of `kind` in format `version` or older, and return its manifest."""
    if not Path(path).exists():
        raise InputError(f"{path} does not exist. Check the path.")
    manifest = read_unverified_manifest(Path(path))
    if manifest is None:
        raise InputError(f"{path} is not a saved {kind}: it has no readable {MANIFEST}. Check the path.")
    if manifest["kind"] != kind:
        remedy = f"Use {Path(path, kind)}." if is_artifact(Path(path, kind)) else "Check the path."
        raise InputError(f"{path} contains a saved {manifest['kind']}, not a saved {kind}. {remedy}")
    if manifest["version"] > version:
        raise InputError(
            f"{path} is in {kind} format {manifest['version']}; the latest supported format is {version}. "
            "Upgrade lcerank."
        )
    verify_checksums(Path(path), manifest)
    return manifest


def check_output_file(path: StrPath, overwrite: bool = False) -> None:
    """Raise an `InputError` if `write_file` would reject `path`. Call it before a long computation."""
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"{path} is a directory or a device, and the output is a file. Choose another name.")
    if _resolve_output_path(path).exists() and not overwrite:
        raise InputError(f"{path} already exists. Pass --overwrite to replace it, or choose another name.")


@contextmanager
def write_file(path: StrPath, overwrite: bool = False) -> Iterator[TextIO]:
    """Yield a UTF-8 stream whose file is renamed to `path` only if the block succeeds. A .gz path is gzipped."""
    check_output_file(path, overwrite)
    target = _resolve_output_path(path)
    with translate_disk_full_error(path), open_staging_path(target) as staging_path:
        with staging_path.open("wb") as file:
            is_gzip = Path(path).suffix.lower() == ".gz"
            binary_stream = gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzip else file
            with io.TextIOWrapper(binary_stream, encoding="utf-8", newline="\n") as stream:
                yield stream
        with _preserve_output_on_conflict(staging_path, target):
            check_output_file(path, overwrite)
        commit_staged_output(staging_path, target)


def _resolve_output_path(path: StrPath) -> Path:
    """Resolve symlinks in `path`, check that its parent is writable, and remove stale staging directories."""
    try:
        target = Path(path).resolve()
        tempfile.TemporaryFile(dir=next((parent for parent in target.parents if parent.exists()), target)).close()
        target.exists()
        remove_stale_directories(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return target


@contextmanager
def _preserve_output_on_conflict(staging_path: Path, target: Path) -> Iterator[None]:
    """If `target` was created during the write, move the finished output to a visible sibling path."""
    try:
        yield
    except InputError as error:
        fallback_path = staging_path.rename(_make_sibling_path(target, "new"))
        raise InputError(f"{error} The finished output is in {fallback_path}.") from None
