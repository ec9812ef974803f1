import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank.data import Corpus
from lcerank.errors import InputError
from lcerank.retrieval import Index, analyse
from lcerank.retrieval.lexical import inversion

DOCUMENTS = [
    {"_id": "007", "title": "Cats", "text": "purr and purr"},
    {"_id": "7", "title": "", "text": "A dog chased the cat."},
    {"_id": "NA", "title": "北京", "text": ""},
]
QUERIES = {"a": "cat", "b": "北京 purrs"}
ARRAYS = ["offsets", "docs", "counts", "lengths", "column_of", "columns", "id_order"]
FILES = ["terms.arrow", "corpus/corpus.arrow", *(f"{name}.npy" for name in ARRAYS)]


def convert_to_dict(postings):
    spans = zip(postings.terms.to_pylist(), postings.offsets, postings.offsets[1:], strict=False)
    return {term: list(zip(postings.docs[a:b], postings.counts[a:b], strict=True)) for term, a, b in spans}


@pytest.fixture
def saved_index(tmp_path):
    Index.build(Corpus.from_documents(DOCUMENTS)).save(tmp_path / "index")
    return tmp_path / "index"


@given(st.lists(st.tuples(*[st.text("abs é中'")] * 2), max_size=30), st.integers(1, 200), st.integers(1, 3))
def test_postings_have_raw_counts_for_any_block_size_and_thread_count(fields, block_bytes, threads):
    fields = [*fields, ("last", "one")]
    corpus = Corpus.from_documents({"_id": str(row), "title": a, "text": b} for row, (a, b) in enumerate(fields))
    term_counts = [Counter(analyse(title) + analyse(text)) for title, text in fields]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inversion, "_BLOCK_BYTES", block_bytes)
        patch.setattr(inversion, "_MERGE_CHUNK_POSTINGS", block_bytes // 8 + 1)
        patch.setattr(inversion, "_MAX_CACHED_WORDS", 5)
        postings = Index.build(corpus, threads).postings

    terms = sorted(set().union(*term_counts))
    assert postings.terms.to_pylist() == terms
    assert convert_to_dict(postings) == {
        t: [(row, counts[t]) for row, counts in enumerate(term_counts) if t in counts] for t in terms
    }
    assert postings.lengths.tolist() == [counts.total() for counts in term_counts]


def test_build_resumes_and_reinverts_truncated_block(tmp_path, monkeypatch):
    corpus = Corpus.from_documents({f"d{n}": f"word{n} word{n % 3} common" for n in range(9)})
    expected, inverted_rows, invert_block = convert_to_dict(Index.build(corpus).postings), [], inversion._invert_block

    def record_block(texts, start, analyser):
        if start >= interrupt_row:
            raise KeyboardInterrupt
        inverted_rows.append(start)
        return invert_block(texts, start, analyser)

    monkeypatch.setattr(inversion, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(inversion, "_invert_block", record_block)
    interrupt_row = 6
    with pytest.raises(KeyboardInterrupt):
        Index.build(corpus, 1, output=tmp_path / "index")
    (block,) = tmp_path.glob("index.unfinished/*/2-3.arrow")
    block.write_bytes(block.read_bytes()[:-9])
    interrupt_row = 9
    Index.build(corpus, 1, output=tmp_path / "index")

    assert inverted_rows == [0, 1, 2, 3, 4, 5, 2, 6, 7, 8]
    assert convert_to_dict(Index.load(tmp_path / "index").postings) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_build_does_not_keep_block_files_open(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(inversion, "_BLOCK_BYTES", 1)
    corpus, limits = (
        Corpus.from_documents(dict.fromkeys(map(str, range(300)), "x")),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))  # macOS's default.
    try:
        assert len(Index.build(corpus).postings.docs) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_build_does_not_clip_large_counts():
    index = Index.build(Corpus.from_documents({"few": "x " * 255, "many": "x " * 70_000}))
    assert convert_to_dict(index.postings) == {"x": [(0, 255), (1, 70_000)]}
    assert list(index.search({"q": "x"}, b=0).to_dict()["q"]) == ["many", "few"]


def test_search_returns_nothing_when_corpus_has_no_terms(tmp_path):
    Index.build(Corpus.from_documents({"a": "the", "b": "?!"})).save(tmp_path / "index")
    assert len(Index.load(tmp_path / "index").search({"q": "the cat"}).docs) == 0


def test_load_memory_maps_index_and_returns_same_run(saved_index):
    corpus, index = Corpus.from_documents(DOCUMENTS), Index.load(saved_index)
    run = index.search(QUERIES)

    assert run.to_dict() == Index.build(corpus).search(QUERIES).to_dict()
    assert {query: set(hits) for query, hits in run.to_dict().items()} == {"a": {"007", "7"}, "b": {"007", "NA"}}
    assert run.docs.tolist() == run.bind(corpus).docs.tolist()
    assert index.corpus.fingerprint == corpus.fingerprint
    assert isinstance(index.postings.docs.base, np.memmap)


def test_save_replaces_index_only_with_overwrite(saved_index):
    other = Index.build(Corpus.from_documents({"new": "cat"}))
    with pytest.raises(InputError, match="overwrite"):
        other.save(saved_index)
    assert len(Index.load(saved_index)) == 3
    other.save(saved_index, overwrite=True)
    assert len(Index.load(saved_index)) == 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("corruption", ["missing", "empty", "truncated", "foreign"])
def test_load_raises_on_corrupt_file(saved_index, tmp_path, name, corruption):
    path = saved_index / name
    if corruption == "missing":
        path.unlink()
    elif corruption == "foreign":
        Index.build(Corpus.from_documents({"new": "cat"})).save(tmp_path / "other")
        shutil.copy(tmp_path / "other" / name, path)
    else:
        path.write_bytes(path.read_bytes()[:-3] if corruption == "truncated" else b"")
    with pytest.raises(InputError, match=rf"{name} is (damaged|missing)"):
        Index.load(saved_index)


def test_load_raises_when_corpus_was_replaced(saved_index):
    Corpus.from_documents(DOCUMENTS[::-1]).save(saved_index / "corpus", overwrite=True)
    with pytest.raises(InputError, match="another corpus"):
        Index.load(saved_index)


def test_search_does_not_import_torch(saved_index):
    code = (
        "import sys; from lcerank.retrieval import Index;"
        "print(len(Index.load(sys.argv[1]).search({'q': 'cat'}).docs), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, saved_index], text=True).split() == ["2", "False"]
