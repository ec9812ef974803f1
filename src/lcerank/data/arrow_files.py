"""Arrow IPC files of stored corpora, groups and indexes."""

from pathlib import Path

import pyarrow as pa

from lcerank.errors import InputError


def write_table(path: Path, table: pa.Table) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def map_table(path: Path) -> pa.Table:
    try:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        table.validate()
    except OSError, pa.ArrowException:
        raise InputError(f"{path} is missing or damaged. Copy it again, or rebuild it.") from None
    return table
