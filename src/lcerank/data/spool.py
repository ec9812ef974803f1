"""Streaming of records into a memory-mapped Arrow table, so that memory use is independent of their text size."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import pyarrow as pa

from lcerank.data.readers.records import Record
from lcerank.storage.staging import translate_disk_full_error

_MAX_BATCH_CHARACTERS = 1 << 23
_MAX_BATCH_RECORDS = 1 << 15


def spool_records(records: Iterable[Record]) -> pa.Table | None:
    """Return a table with every field of `records`, using "" for missing values, or None if there are no records."""
    return spool_batches(_batch_records(records))


def spool_batches(batches: Iterable[pa.RecordBatch]) -> pa.Table | None:
    """Write `batches` to an anonymous temporary file, which is freed with the returned table that maps it."""
    byte_offsets = [0]
    remedy = "Set TMPDIR to a directory with more free space."
    with translate_disk_full_error(f"the corpus in {tempfile.gettempdir()}", remedy), tempfile.TemporaryFile() as file:
        for batch in batches:
            # One stream per batch, because a later record may add a field to the schema.
            with pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write_batch(batch)
            byte_offsets.append(file.tell())
        if len(byte_offsets) == 1:
            return None
        file.flush()
        buffer = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    mapped_batches = [pa.ipc.open_stream(buffer[start:end]).read_next_batch() for start, end in pairwise(byte_offsets)]
    names = list(dict.fromkeys(chain.from_iterable(batch.schema.names for batch in mapped_batches)))
    empty_column = pa.repeat(pa.scalar("", pa.large_string()), max(map(len, mapped_batches)))
    return pa.Table.from_batches(
        pa.record_batch(
            {name: batch[name] if name in batch.schema.names else empty_column[: len(batch)] for name in names}
        )
        for batch in mapped_batches
    )


def _batch_records(records: Iterable[Record]) -> Iterator[pa.RecordBatch]:
    pending_records: list[Record] = []
    character_count = 0
    for record in records:
        pending_records.append(record)
        character_count += sum(map(len, record.values()))
        if character_count >= _MAX_BATCH_CHARACTERS or len(pending_records) == _MAX_BATCH_RECORDS:
            yield _create_batch(pending_records)
            pending_records, character_count = [], 0
    if pending_records:
        yield _create_batch(pending_records)


def _create_batch(records: list[Record]) -> pa.RecordBatch:
    names = dict.fromkeys(chain.from_iterable(records))
    columns = {name: pa.array([record.get(name, "") for record in records], pa.large_string()) for name in names}
    return pa.record_batch(columns)
