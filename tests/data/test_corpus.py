import errno
import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from lcerank.data import Corpus, spool
from lcerank.data.readers import text_files
from lcerank.errors import InputError

DOCUMENTS = [{"id": f"d{i}", "text": f"text {i}"} for i in range(7)] + [
    {"id": "late", "title": "Title", "text": "", "year": 1999, "nested": {"a": 1}},
    {"id": "full", "title": "Title", "text": "body", "year": None},
]


@pytest.fixture
def batched_corpus(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(spool, "_MAX_BATCH_RECORDS", 2)
        return Corpus.from_documents(DOCUMENTS)


def test_corpus_fills_earlier_rows_when_field_appears_in_later_batch(batched_corpus):
    assert batched_corpus.table["id"].num_chunks == 5
    assert batched_corpus.fields == ("text", "title", "year")
    assert batched_corpus.table["year"].to_pylist() == [""] * 7 + ["1999", ""]


def test_get_texts_joins_present_fields_in_requested_order(batched_corpus):
    rows = batched_corpus.get_rows(["full", "d0", "late", "d0"])

    assert batched_corpus.get_texts(rows) == ["Title body", "text 0", "Title", "text 0"]
    assert batched_corpus.get_texts(rows, ("url", "text", "year"), "|") == ["body", "text 0", "1999", "text 0"]
    assert batched_corpus.get_texts([]) == []


def test_fingerprint_depends_on_documents_and_not_on_batching(batched_corpus):
    assert batched_corpus.fingerprint == Corpus.from_documents(DOCUMENTS).fingerprint
    variants = [{"a": "xy", "b": ""}, {"a": "x", "b": "y"}, {"b": "y", "a": "x"}, {"a": "", "b": ""}]
    assert len({Corpus.from_documents(documents).fingerprint for documents in variants}) == 4


def test_saved_corpus_round_trips_and_raises_when_truncated(batched_corpus, tmp_path):
    batched_corpus.save(tmp_path / "corpus")
    assert Corpus.read(tmp_path / "corpus").table.equals(batched_corpus.table)

    table_path = tmp_path / "corpus/corpus.arrow"
    table_path.write_bytes(table_path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"corpus\.arrow is damaged"):
        Corpus.read(tmp_path / "corpus")


def test_from_documents_accepts_beir_dicts_and_raises_on_bare_strings():
    assert Corpus.from_documents({7: {"title": "a", "text": "b"}}).get_texts([0]) == ["a b"]
    with pytest.raises(InputError, match="row 1: it has no named fields"):
        Corpus.from_documents(["some text"])


def test_from_documents_suggests_tmpdir_when_disk_is_full(monkeypatch):
    class FullDiskFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool.tempfile, "TemporaryFile", FullDiskFile)
    with pytest.raises(InputError, match=r"No space left on device\. Set TMPDIR"):
        Corpus.from_documents(DOCUMENTS)


def test_read_memory_is_independent_of_text_size(file, monkeypatch):
    monkeypatch.setattr(spool, "_MAX_BATCH_CHARACTERS", 100_000)
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 100_000)
    path = file("".join(f"{i}\t{'word ' * 2000}\n" for i in range(2000)))
    Corpus.from_documents({"imports": "done"})
    initial_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    corpus = Corpus.read(path)
    corpus.get_texts(np.array([1999, 0]))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes + pa.total_allocated_bytes() - initial_bytes < path.stat().st_size / 10
