"""Output paths. Only the main process writes to the requested path, so no shared file system is required."""

import os
from pathlib import Path

from lcerank.distributed.collectives import agreed, get_world_size, is_main_process, process_context
from lcerank.errors import InputError

_CHUNK_BYTES = 32 << 20


def own(output: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return `output` in the main process, and in the others a temporary path that is removed when `together` exits."""
    scratch_directory, path = process_context.get().scratch_directory, Path(output).resolve()
    if scratch_directory is None or path.is_relative_to(scratch_directory):
        return output
    return str(scratch_directory / path.relative_to(path.anchor))


def mirror(folder: Path) -> None:
    """Copy the contents of the main process's `folder` into each other process's `folder`, a path from `own`."""
    if get_world_size() == 1:
        return
    if own(folder) != folder:  # It may be the main process's directory, which copying would truncate.
        raise InputError(f"Several processes would write {folder}. Pass distributed.own(output) as the output.")
    entries = [(path.relative_to(folder), path.is_dir(), path.stat().st_size) for path in sorted(folder.rglob("*"))]
    for relative_path, is_directory, byte_count in agreed(entries):
        if is_directory:
            (folder / relative_path).mkdir(exist_ok=True)
            continue
        with (folder / relative_path).open("rb" if is_main_process() else "wb") as file:
            for _ in range(0, byte_count, _CHUNK_BYTES):
                if is_main_process():
                    agreed(file.read(_CHUNK_BYTES))
                else:
                    file.write(agreed(b""))
