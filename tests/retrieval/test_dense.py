from dataclasses import replace

import numpy as np
import pytest
from embedders import save_embedder
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from models import load_passages

from lcerank import Corpus, Index, fuse
from lcerank.errors import InputError
from lcerank.nn.embedder import Embedder
from lcerank.retrieval.dense import exact, vectors
from lcerank.retrieval.dense.approximate import ApproximateSearch

DOCUMENTS = {f"d{n}": text for n, (_, text) in enumerate(load_passages()[:30])}
QUERIES = {f"q{n}": query for n, (query, _) in enumerate(load_passages()[:30])}
QRELS = {f"q{n}": {f"d{n}": 1} for n in range(30)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(
        tmp_path_factory.mktemp("dense"), {"prompts": {"query": "ask: ", "passage": "read: "}}, modules=()
    )


@pytest.fixture(scope="module")
def backend(model):
    return Embedder(model, device="cpu", threads=2).backend


@pytest.fixture(scope="module")
def index():
    return Index.build(Corpus.from_documents(DOCUMENTS))


@pytest.fixture
def encoded_texts(monkeypatch, tmp_path):
    """Records every encoded text, starting from an empty cache."""
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    recorded_texts, encode = [], Embedder.encode
    monkeypatch.setattr(
        Embedder, "encode", lambda self, texts, prefix: recorded_texts.extend(texts) or encode(self, texts, prefix)
    )
    return recorded_texts


def generate_integer_vectors(max_count):
    """Return a strategy for vectors whose inner products are exact, and often tied or negative."""
    return arrays(np.float32, st.tuples(st.integers(1, max_count), st.just(3)), elements=st.integers(-3, 3))


@given(generate_integer_vectors(40), generate_integer_vectors(4), st.integers(1, 12), st.integers(1, 40))
def test_exact_search_matches_full_sort_for_any_block_size(backend, documents, queries, k, block_size):
    k, ranks = min(k, len(documents)), np.random.default_rng(0).permutation(len(documents)).astype(np.uint32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "limits", replace(backend.limits, search_block_size=block_size))
        hit_counts, actual, scores = exact.ExactSearch(documents, ranks, backend).search_top_k(queries, k)

    expected = [hit for row in queries @ documents.T for hit in sorted(zip(row, ranks, strict=True))[::-1][:k]]
    assert hit_counts.tolist() == [k] * len(queries)
    assert list(zip(scores, actual, strict=True)) == expected


def test_faiss_search_has_high_recall_and_exact_scores(backend):
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(100, 16)).repeat(60, axis=0) + rng.normal(0, 0.5, (6000, 16))).astype(np.float32)
    queries, ranks = points[::100].copy(), np.arange(len(points), dtype=np.uint32)
    hit_counts, actual, scores = ApproximateSearch(points, ranks, "clusters", 2).search_top_k(queries, 10)

    assert (actual == exact.ExactSearch(points, ranks, backend).search_top_k(queries, 10)[1]).mean() > 0.97
    np.testing.assert_allclose(scores, (points[actual] * queries.repeat(hit_counts, axis=0)).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("search", ["exact", "faiss"])
def test_dense_scores_equal_cosines_of_prefixed_texts(index, model, search):
    embedder = Embedder(model)
    query_vectors, document_vectors = (
        embedder.encode(list(QUERIES.values()), "ask: "),
        embedder.encode(list(DOCUMENTS.values()), "read: "),
    )
    cosines = (
        query_vectors
        @ document_vectors.T
        / np.outer(*(np.linalg.norm(side, axis=1) for side in (query_vectors, document_vectors)))
    )
    run = index.search(QUERIES, 1000, "dense", dense_model=model, dense_search=search).to_dict()

    for hits, row in zip(run.values(), cosines, strict=True):
        assert hits == pytest.approx(dict(zip(DOCUMENTS, row, strict=True)), abs=1e-5)
        assert list(hits.values()) == sorted(hits.values(), reverse=True)


def test_hybrid_returns_empty_run_for_no_queries(index, model):
    assert index.search({}, 5, "hybrid", dense_model=model).to_dict() == {}


def test_dense_encodes_again_only_when_input_changes(index, model, encoded_texts, tmp_path):
    def count_encoded(index=index, **settings):
        encoded_texts.clear()
        index.retriever("dense", **{"dense_model": model} | settings)
        return len(encoded_texts)

    assert [count_encoded(), count_encoded(), count_encoded(query_prefix="other: ")] == [30, 0, 0]
    assert count_encoded(document_prefix="other: ") == 30
    assert count_encoded(Index.build(Corpus.from_documents(DOCUMENTS | {"d0": "changed"}))) == 30
    assert count_encoded(dense_model=save_embedder(tmp_path / "other"), document_prefix="read: ") == 30
    for file in (tmp_path / "cache").glob("kept/vectors-*/*"):
        file.write_bytes(file.read_bytes()[:-100])
    assert count_encoded() == 30


def test_encode_corpus_resumes_after_interruption(index, model, encoded_texts, monkeypatch):
    monkeypatch.setattr(vectors, "_MIN_BLOCK_ROWS", 8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        texts = Corpus.get_texts

        def get_texts_or_interrupt(corpus, rows):
            if rows[0] == 16:
                raise KeyboardInterrupt
            return texts(corpus, rows)

        patch.setattr(Corpus, "get_texts", get_texts_or_interrupt)
        index.retriever("dense", dense_model=model)
    actual = index.retriever("dense", dense_model=model).vectors.array

    assert encoded_texts == list(DOCUMENTS.values())
    expected = Embedder(model).encode(list(DOCUMENTS.values()), "read: ")
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)


def test_hybrid_equals_weighted_fusion_of_both_retrievers(index, model):
    runs = [index.search(QUERIES, k1=2), index.search(QUERIES, retriever="dense", dense_model=model)]
    run = index.search(QUERIES, 3, "hybrid", dense_model=model, k1=2, dense_weight=0.25)
    assert run.to_dict() == fuse(runs, weights=[0.75, 0.25], k=3).to_dict()


def test_hybrid_tunes_weight_towards_better_retriever(index, model):
    def tune_weight(**side):
        labels = {query: dict.fromkeys(hits, 1) for query, hits in index.search(QUERIES, 1, **side).to_dict().items()}
        return index.retriever("hybrid", dense_model=model, train_queries=QUERIES, qrels=labels).dense_weight

    assert tune_weight() < 0.5 < tune_weight(retriever="dense", dense_model=model)


@pytest.mark.parametrize(
    ("retriever", "settings", "message"),
    [
        ("bm25", {"dense_model": "x"}, "choose the retriever dense or hybrid"),
        ("dense", {"dense_search": "fast"}, "must be auto or exact or faiss"),
        ("dense", {"qrels": QRELS}, "only bm25-tuned, hdct, hybrid, dense-tuned, hybrid-tuned learn"),
        ("hybrid", {"dense_weight": 2}, "`dense_weight` must be .*; got 2"),
    ],
)
def test_search_raises_on_invalid_setting_before_loading_model(index, retriever, settings, message):
    with pytest.raises(InputError, match=message):
        index.search(QUERIES, 5, retriever, **settings)
