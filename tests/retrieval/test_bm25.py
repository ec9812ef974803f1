import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st

from lcerank.data import Corpus, read_qrels, read_queries
from lcerank.errors import InputError
from lcerank.retrieval import BM25, Index, analyse


def compute_reference_scores(term_counts, query, k1=0.9, b=0.4):
    average_length = sum(counts.total() for counts in term_counts.values()) / len(term_counts)
    scores = Counter()
    for term in analyse(query):
        matching_documents = {doc: counts for doc, counts in term_counts.items() if term in counts}
        idf = math.log(1 + (len(term_counts) - len(matching_documents) + 0.5) / (len(matching_documents) + 0.5))
        for doc, counts in matching_documents.items():
            scores[doc] += idf * counts[term] / (counts[term] + k1 * (1 - b + b * counts.total() / average_length))
    return dict(scores)


def build_index(documents):
    return Index.build(Corpus.from_documents(documents))


def get_ranking(index, query, k, **settings):
    return list(index.search({"q": query}, k, **settings).to_dict().get("q", {}).items())


def sort_hits(hits):
    return sorted(hits, key=lambda hit: (hit[1], hit[0].encode()), reverse=True)


words = st.sampled_from(["cat", "Cats", "ca", "catalog", "dog", "the", "é", "北京市", "3.14", "-"])
texts = st.lists(words).map(" ".join)
ids = st.text("01aZé", min_size=1, max_size=3)


@settings(max_examples=200)
@given(
    st.dictionaries(ids, texts, min_size=1, max_size=30),
    texts,
    st.integers(1, 12),
    st.integers(1, 100),
    st.just(0) | st.floats(0, 20),
    st.sampled_from([0, 1]) | st.floats(0, 1),
)
def test_search_matches_reference_formula(documents, query, k, filler_count, k1, b):
    documents |= {f"other {number}": "text" for number in range(filler_count)}  # They decide which terms are common.
    index = build_index(documents)
    term_counts = {doc: Counter(analyse(text)) for doc, text in documents.items()}

    full_ranking = get_ranking(index, query, 1000, k1=k1, b=b)

    assert dict(full_ranking) == pytest.approx(compute_reference_scores(term_counts, query, k1, b), rel=1e-5)
    assert full_ranking == sort_hits(full_ranking)
    assert get_ranking(index, query, k, k1=k1, b=b) == full_ranking[:k]


def generate_zipf_texts(rng, count, max_length):
    lengths = rng.integers(1, max_length, count)
    words = iter((rng.zipf(1.25, lengths.sum()) % 5000).tolist())
    return [" ".join(f"w{next(words)}" for _ in range(size)) for size in lengths]


@pytest.fixture(scope="module")
def large_collection():
    """Spans several full windows, with short documents so that many scores tie."""
    rng = np.random.default_rng(0)
    documents = dict(
        zip(rng.permutation(280_000).astype(str).tolist(), generate_zipf_texts(rng, 280_000, 10), strict=True)
    )
    queries = {
        str(number): text
        for number, text in enumerate(generate_zipf_texts(rng, 24, 7) + generate_zipf_texts(rng, 2, 300))
    }
    queries |= {f"mostly rare {rare}": f"w{rare} w{rare + 9} w1 w{2 + rare % 3}" for rare in range(20, 300, 20)}
    return documents, build_index(documents), queries


@pytest.mark.parametrize(("k1", "b"), [(0.9, 0.4), (0, 0), (1e-7, 1), (12, 1)])
def test_pruning_preserves_top_k_and_scores(large_collection, k1, b):
    documents, index, queries = large_collection
    full_ranking = index.search(queries, len(documents), k1=k1, b=b)  # The k-th score stays 0, so nothing is pruned.
    for k in 1, 10, 100, 3000:
        run, expected = index.search(queries, k, k1=k1, b=b), full_ranking.take_top(k)
        for name in "offsets", "docs", "scores":
            np.testing.assert_array_equal(getattr(run, name), getattr(expected, name))


@pytest.mark.parametrize("max_length", [4, 600])
def test_pruning_is_exact_when_top_documents_have_only_common_terms(max_length):
    rng = np.random.default_rng(0)
    counts = rng.integers(1, max_length, (70_000, 3)) * (rng.random((70_000, 3)) < [0.1, 0.1, 0.01])
    counts[rng.random(len(counts)) < 0.99] %= 4
    index = build_index(
        {str(row): "xx " * x + "yy " * y + "rare " * z for row, (x, y, z) in enumerate(counts.tolist())}
    )
    queries = {query: query for query in ("xx", "xx yy", "xx xx yy yy yy rare")}
    for b in 0, 0.4, 1:
        assert (
            index.search(queries, 150, b=b).to_dict() == index.search(queries, len(index), b=b).take_top(150).to_dict()
        )


def test_search_matches_reference_formula_across_windows(large_collection):
    documents, index, _ = large_collection
    query = "w2 w7 w40 w40 w999"
    expected = compute_reference_scores({doc: Counter(text.split()) for doc, text in documents.items()}, query)
    actual = dict(get_ranking(index, query, len(documents)))
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[doc] for doc in expected], list(expected.values()), rtol=1e-5)


def test_ranking_is_independent_of_threads_and_batching(large_collection):
    _, index, queries = large_collection
    bm25 = BM25(index, threads=3)
    with ThreadPoolExecutor(4) as pool:
        single_query_results = list(
            pool.map(lambda query: bm25.search({query: queries[query]}).to_dict()[query], queries)
        )
    assert single_query_results == list(index.search(queries, threads=1).to_dict().values())


def test_search_breaks_tie_at_rank_k_by_greater_id():
    index = build_index({str(number): "same words" for number in range(5000)})
    assert [doc for doc, _ in get_ranking(index, "same words", 3)] == ["999", "998", "997"]


def test_search_returns_empty_results_for_unmatched_query():
    index = build_index({"a": "cat", "b": "dog", "c": ""})
    run = index.search({"empty": "", "stop": "the", "hit": "cat \ud83d", "unknown": "zebra"})
    assert run.query_ids == ["empty", "stop", "hit", "unknown"]
    assert run.offsets.tolist() == [0, 0, 0, 1, 1]
    assert index.search({}).to_dict() == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 0}, "`k` must be at least 1; got 0"),
        ({"k1": -1}, "`k1` must be .*; got -1"),
        ({"k1": math.nan}, "`k1` must be .*; got nan"),
        ({"b": 1.5}, "`b` must be .*; got 1.5"),
        ({"threads": 0}, "`threads` must be .*; got 0"),
        ({"retriever": "bm52"}, "'bm52'. Choose from bm25"),
        ({"queries": {"q7": None}}, r"`queries\['q7'\]` must be a string; got None"),
        ({"queries": "a cat"}, "from query id to text"),
    ],
)
def test_search_raises_on_invalid_setting(settings, message):
    with pytest.raises(InputError, match=message):
        build_index({"a": "cat"}).search(**{"queries": {"q": "cat"}, **settings})


def evaluate_bm25(directory, measures):
    qrels, queries = read_qrels(directory / "qrels/test.tsv"), read_queries(directory / "queries.jsonl")
    run = Index.build(Corpus.read(directory)).search({query: queries[query] for query in qrels})
    values = pytrec_eval.RelevanceEvaluator(qrels, measures).evaluate(run.to_dict()).values()
    return [sum(query[name] for query in values) / len(qrels) for name in measures]


def test_bm25_matches_anserini_on_scifact(collections):
    assert evaluate_bm25(collections / "scifact", ["ndcg_cut_10", "recall_100"]) == pytest.approx(
        [0.6789, 0.9253], abs=0.005
    )


def test_bm25_retrieves_chinese_with_default_language(collections):
    assert evaluate_bm25(collections / "cmrc2018", ["ndcg_cut_10"])[0] >= 0.95
