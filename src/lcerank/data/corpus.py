"""Documents in a memory-mapped Arrow table. The library identifies a document by its row index."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from lcerank.config.data import Columns, ReadOptions
from lcerank.data.arrow_files import map_table, write_table
from lcerank.data.ragged import compute_offsets
from lcerank.data.readers.columns import DOCUMENTS
from lcerank.data.readers.records import Record, Records, Source, is_path
from lcerank.data.readers.token_ids import TokenIds
from lcerank.data.spool import spool_batches, spool_records
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath, is_artifact, read_manifest, write_artifact

VERSION = 1

_TABLE_FILE_NAME = "corpus.arrow"
_ROW_BATCH_SIZE = 2048


class Corpus:
    """`table` has non-null large_string columns: "id", "text", and optionally "title" and other `fields`."""

    def __init__(self, table: pa.Table, is_tokenized: bool = False) -> None:
        self.is_tokenized = is_tokenized  # If true, `get_texts` returns `TokenIds`.
        self.table = table
        self.ids: pa.Array = table["id"].combine_chunks()
        self.fields: tuple[str, ...] = tuple(name for name in table.column_names if name != "id")
        self._batches = table.to_batches()
        self._batch_offsets = compute_offsets([len(batch) for batch in self._batches])

    @classmethod
    def read(cls, source: Source | Corpus, columns: Columns | None = None, **read_options: Any) -> Corpus:
        """Read a file, a directory, an ir_datasets name, a saved corpus or index, or any input of `from_documents`."""
        if isinstance(source, Corpus):
            return source
        if is_path(source) and is_artifact(str(source)):
            nested_directory = Path(str(source), "corpus")  # A saved index contains its corpus.
            return cls._load(nested_directory if is_artifact(nested_directory) else nested_directory.parent)
        records = Records(source, DOCUMENTS, ReadOptions.convert(columns, **read_options), "The corpus")
        corpus = cls.from_records(_add_missing_ids(records), records.name)
        text_columns = (corpus.table[name] for name in ("text", "title", "url") if name in corpus.fields)
        if is_path(source) and not any(pc.max(pc.binary_length(column)).as_py() for column in text_columns):
            raise InputError(f"{records.name}: every document is empty. Select the text column with --text-column.")
        return corpus

    @classmethod
    def from_documents(cls, documents: Source, columns: Columns | None = None) -> Corpus:
        """Create a corpus from `{id: text}`, `{id: fields}`, dicts with an id and a text, a DataFrame or a dataset."""
        return cls.read(documents, columns)

    @classmethod
    def _load(cls, directory: Path) -> Corpus:
        manifest = read_manifest(directory, "corpus", VERSION)
        corpus = cls(map_table(directory / _TABLE_FILE_NAME), manifest["tokenised"])
        corpus.fingerprint = manifest["fingerprint"]
        return corpus

    @classmethod
    def from_records(cls, records: Iterable[Record], source_name: str) -> Corpus:
        """Create a corpus from `records` with canonical field names. `source_name` is used in error messages."""
        table = spool_records(records)
        if table is None:
            raise InputError(f"{source_name} contains no documents. At least one is required.")
        corpus = cls(table)
        if len(corpus.ids.unique()) < len(corpus):
            counts = corpus.ids.value_counts()
            duplicate_ids = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
            first, second = np.flatnonzero(pc.equal(corpus.ids, duplicate_ids[0]))[:2] + 1
            raise InputError(
                f"{source_name}: {len(duplicate_ids):,} {'id is' if len(duplicate_ids) == 1 else 'ids are'} used more "
                f"than once, for example {duplicate_ids[0].as_py()!r} (documents {first} and {second}). "
                "Document ids must be unique."
            )
        return corpus

    def save(self, directory: StrPath, overwrite: bool = False) -> None:
        """Save the corpus in a format that `read` memory-maps without parsing."""
        metadata = {"documents": len(self), "fields": self.fields, "fingerprint": self.fingerprint}
        metadata["tokenised"] = self.is_tokenized
        with write_artifact(directory, "corpus", VERSION, metadata, overwrite) as staging_directory:
            write_table(staging_directory / _TABLE_FILE_NAME, self.table)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} documents with {', '.join(self.fields)})"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the documents and their order, independent of the source file's format."""
        hasher = hashlib.sha256(b"token ids" * self.is_tokenized)
        for name in sorted(self.table.column_names):
            length_hasher, text_hasher = hashlib.sha256(), hashlib.sha256()
            for chunk in self.table[name].chunks:
                _, offsets, data = chunk.buffers()
                chunk_offsets = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
                length_hasher.update(np.diff(chunk_offsets).tobytes())
                text_hasher.update(data[chunk_offsets[0] : chunk_offsets[-1]])
            hasher.update(name.encode() + length_hasher.digest() + text_hasher.digest())
        return hasher.hexdigest()

    @property
    def is_chunked(self) -> bool:
        """Whether the rows are chunks of longer documents, whose ids are in the "parent" field."""
        return "parent" in self.fields

    @cached_property
    def parent_ids(self) -> pa.Array:
        """The distinct parent document ids, which qrels refer to. A row without a parent is its own parent."""
        return self._parents.dictionary if self.is_chunked else self.ids

    @cached_property
    def parent_indices(self) -> np.ndarray:
        """Each row's index into `parent_ids`."""
        return self._parents.indices.to_numpy() if self.is_chunked else np.arange(len(self), dtype=np.int32)

    @cached_property
    def _parents(self) -> pa.DictionaryArray:
        parent_column = self.table["parent"].combine_chunks()
        return pc.if_else(pc.equal(parent_column, ""), self.ids, parent_column).dictionary_encode()

    def match_qrels_granularity(self, *qrels: Mapping[str, Iterable[str]]) -> Corpus:
        """Return the corpus, without its "parent" field if `qrels` match more row ids than parent ids."""
        if not self.is_chunked:
            return self
        labelled_ids = pa.array({doc for split in qrels for docs in split.values() for doc in docs}, pa.large_string())
        row_matches, parent_matches = (pc.is_in(ids, labelled_ids).true_count for ids in (self.ids, self.parent_ids))
        if row_matches <= parent_matches:
            return self
        unchunked = Corpus(self.table.drop_columns("parent"))
        unchunked.ids = self.ids  # `Run.bind` compares identity, so bound runs remain valid for both.
        return unchunked

    def take(self, rows: np.ndarray) -> Corpus:
        """Return a corpus of `rows`, which must be distinct and non-empty."""
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        return Corpus(spool_batches(self._iter_batches(rows)), self.is_tokenized)

    def find_rows(self, ids: Iterable[str] | pa.Array) -> np.ndarray:
        """Return the row of each of `ids`, or -1 if absent. Each call scans all corpus ids, so batch the lookups."""
        if not isinstance(ids, pa.Array):
            ids = pa.array(list(ids), pa.large_string())
        ids = ids.cast(pa.large_string())
        if 2 * len(ids) > len(self):
            return np.array(pc.index_in(ids, self.ids).fill_null(-1))
        # `index_in` hashes its second argument. For one query's results, hashing `ids` is ten times as fast.
        requested_ids = ids.dictionary_encode()
        request_indices = pc.index_in(self.ids, requested_ids.dictionary)
        rows = np.full(len(requested_ids.dictionary), -1, np.int32)
        rows[request_indices.drop_null().to_numpy()] = np.flatnonzero(request_indices.is_valid())
        return rows[requested_ids.indices.to_numpy()]

    def get_rows(self, ids: Iterable[str] | pa.Array) -> np.ndarray:
        """Return the row of each of `ids`, and raise InputError if any is not in the corpus."""
        ids = ids if isinstance(ids, pa.Array) else list(ids)
        rows = self.find_rows(ids)
        missing = np.flatnonzero(rows < 0)
        if len(missing):
            raise InputError(
                f"{len(missing):,} of {len(rows):,} documents {'is' if len(missing) == 1 else 'are'} not in the "
                f"corpus, for example {str(ids[missing[0]])!r}; the corpus has ids such as {self.ids[0].as_py()!r}. "
                "Use the corpus that the run was retrieved from."
            )
        return rows

    def find_missing_parent_ids(self, ids: Iterable[str]) -> list[str]:
        """Return those of `ids` that are not in `parent_ids`, in order."""
        id_array = pa.array(list(ids), pa.large_string())
        return id_array.filter(pc.invert(pc.is_in(id_array, self.parent_ids))).to_pylist()

    def get_texts(self, rows: ArrayLike, fields: Sequence[str] = ("title", "text"), separator: str = " ") -> list[str]:
        """Return the non-empty `fields` of each of `rows`, joined by `separator`. Absent fields are skipped."""
        rows = np.asarray(rows, np.int64)
        if self.is_tokenized:
            return list(map(TokenIds, self._take_column("text", rows).to_pylist()))
        columns = [self._take_column(field, rows).to_pylist() for field in fields if field in self.table.column_names]
        if len(columns) <= 1:
            return columns[0] if columns else [""] * len(rows)
        return [separator.join(filter(None, values)) for values in zip(*columns, strict=True)]

    def iter_records(self, rows: np.ndarray) -> Iterator[Record]:
        """Yield the id and fields of each of `rows`, reading one batch at a time."""
        for batch in self._iter_batches(rows):
            yield from batch.to_pylist()

    def _iter_batches(self, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(rows), _ROW_BATCH_SIZE):
            batch_rows = rows[start : start + _ROW_BATCH_SIZE]
            yield pa.record_batch({name: self._take_column(name, batch_rows) for name in self.table.column_names})

    def _take_column(self, field: str, rows: np.ndarray) -> pa.Array:
        # Arrow's own `take` on a chunked column would first copy all of its text into memory.
        if len(self._batches) == 1 or not len(rows):
            return self._batches[0][field].take(rows)
        batch_indices = np.searchsorted(self._batch_offsets, rows, side="right") - 1
        order = np.argsort(batch_indices, kind="stable")
        used_batches, starts = np.unique(batch_indices[order], return_index=True)
        local_rows = np.split((rows - self._batch_offsets[batch_indices])[order], starts[1:])
        arrays = [self._batches[i][field].take(indices) for i, indices in zip(used_batches, local_rows, strict=True)]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays).take(np.argsort(order))


def _add_missing_ids(records: Records) -> Iterator[Record]:
    # The prefix prevents zero-based qrels ids from silently matching the wrong rows.
    return (record if "id" in record else {"id": f"row-{row}", **record} for row, record in enumerate(records, 1))
