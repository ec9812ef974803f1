"""An artifact's manifest: its kind, its format version, and a checksum of each file."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from lcerank.errors import InputError

MANIFEST = "lcerank.json"

_IGNORED_FILE_NAMES = {".DS_Store", "Thumbs.db"}
_MAX_ALWAYS_HASHED_BYTES = 1 << 27
_REMEDY = "Copy the directory again, or create it again."


def list_files(directory: Path) -> list[str]:
    files = (path for path in directory.rglob("*") if (path.is_symlink() or not path.is_dir()))
    return sorted(path.relative_to(directory).as_posix() for path in files if path.name not in _IGNORED_FILE_NAMES)


def read_unverified_manifest(directory: Path) -> dict[str, Any] | None:
    """Return the manifest of `directory` without verifying it, or None if it is missing or unreadable."""
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
    except OSError, ValueError, RecursionError:
        return None
    is_valid = isinstance(manifest, dict) and "kind" in manifest and isinstance(manifest.get("version"), int)
    return manifest if is_valid else None


def write_manifest(directory: Path, metadata: dict[str, Any]) -> None:
    """Write `metadata` and the list of files in `directory` to its manifest.

    Markdown files may be edited and nested artifacts verify themselves, so their `files` records are null. The
    `editable` records are used only to detect edits before an overwrite.
    """
    names = list_files(directory)
    nested_prefixes = tuple(name.removesuffix(MANIFEST) for name in names if name.endswith(f"/{MANIFEST}"))
    unverified_names = {name for name in names if name.endswith(".md") or name.startswith(nested_prefixes)} | {MANIFEST}
    files = {
        name: None if name in unverified_names else compute_file_record(directory / name)
        for name in sorted({*names, MANIFEST})
    }
    editable = {name: compute_file_record(directory / name) for name in names if name.endswith((".md", f"/{MANIFEST}"))}
    (directory / MANIFEST).write_text(
        format_manifest(metadata | {"files": files, "editable": editable}), encoding="utf-8"
    )


def format_manifest(content: dict[str, Any]) -> str:
    """Return `content` as JSON text, with its checksum."""
    manifest = json.loads(json.dumps(content))  # Integer keys become strings, which sort differently.
    return json.dumps(manifest | {"checksum": _compute_manifest_checksum(manifest)}, indent=2) + "\n"


def find_edited_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return the `names` of existing files in `directory` whose checksums are missing or do not match.

    Release 0.1.0 recorded no checksum for Markdown files and study reports, so they always count as edited.
    """
    return [name for name in names if os.path.lexists(directory / name) and not _is_unedited(directory, name)]


def _is_unedited(directory: Path, name: str) -> bool:
    manifest = read_unverified_manifest(directory)
    if manifest is None:
        return False
    if name == MANIFEST:
        return manifest.get("checksum") == _compute_manifest_checksum(manifest)
    try:
        if record := manifest["files"].get(name) or manifest.get("editable", {}).get(name):
            return _matches_record(directory / name, record)
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            if (nested_manifest := f"{parent}/{MANIFEST}") in manifest["files"]:
                is_original = name == nested_manifest or _is_unedited(directory, nested_manifest)
                return is_original and _is_unedited(directory / parent, name.removeprefix(f"{parent}/"))
    except OSError, LookupError, TypeError, AttributeError:  # An unreadable file, or a manifest edited by hand.
        pass
    return False


def _matches_record(path: Path, record: dict[str, Any]) -> bool:
    file_stat = path.stat()
    is_unmodified = file_stat.st_mtime_ns == record.get("modified")
    return file_stat.st_size == record["bytes"] and (is_unmodified or _compute_file_checksum(path) == record["xxh3"])


def verify_checksums(directory: Path, manifest: dict[str, Any]) -> None:
    """Raise an `InputError` unless every file in `directory` matches its record in `manifest`.

    A large file is hashed only if its modification time changed, so that a memory-mapped index opens quickly.
    """
    if manifest.get("checksum") != _compute_manifest_checksum(manifest):
        raise InputError(f"{directory / MANIFEST} was altered after it was written. {_REMEDY}")
    for name, record in manifest["files"].items():
        path = directory / name
        if record is None:
            continue
        if not path.is_file():
            raise InputError(f"{path} is missing. {_REMEDY}")
        file_stat = path.stat()
        if file_stat.st_size != record["bytes"]:
            sizes = f"{file_stat.st_size:,} bytes instead of {record['bytes']:,}"
            raise InputError(f"{path} is damaged: it has {sizes}, so it was truncated or altered. {_REMEDY}")
        if not _matches_record(path, record):
            raise InputError(f"{path} is damaged: it was altered after it was written. {_REMEDY}")


def compute_file_record(path: Path) -> dict[str, Any]:
    file_stat = path.stat()
    record = {"bytes": file_stat.st_size, "xxh3": _compute_file_checksum(path)}
    return record | ({"modified": file_stat.st_mtime_ns} if file_stat.st_size > _MAX_ALWAYS_HASHED_BYTES else {})


def _compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def _compute_manifest_checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
