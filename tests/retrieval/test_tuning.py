import numpy as np
import pytest
import pytrec_eval

from lcerank.data import Corpus, sample_queries
from lcerank.errors import InputError
from lcerank.retrieval import BM25, Index, tune_bm25
from lcerank.retrieval.lexical import tuning


@pytest.fixture(scope="module")
def collection():
    """The relevant document repeats one query term. The others have both terms once, and rank higher at low k1."""
    rng = np.random.default_rng(0)
    documents, queries, qrels = {}, {}, {}
    for n in range(30):
        documents[f"answer{n}"] = f"a{n} " * rng.integers(6, 30) + "filler " * rng.integers(10, 40)
        documents |= {f"rival{n}-{m}": f"a{n} b{n} " + "filler " * rng.integers(20, 60) for m in range(4)}
        queries[f"q{n}"], qrels[f"q{n}"] = f"a{n} b{n}", {f"answer{n}": 1}
    return Index.build(Corpus.from_documents(documents)), queries, qrels


def compute_ndcg(retriever, queries, qrels):
    values = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_100"}).evaluate(retriever.search(queries).to_dict())
    return np.mean([value["ndcg_cut_100"] for value in values.values()])


def test_tune_bm25_matches_exhaustive_search_and_prints_parameters(collection, capsys):
    index, queries, qrels = collection
    tuned = tune_bm25(index, queries, qrels)
    grid = [compute_ndcg(BM25(index, k1, b), queries, qrels) for k1 in range(0, 30, 3) for b in (0, 0.3, 0.6, 0.9)]

    assert compute_ndcg(tuned, queries, qrels) >= max(grid) > compute_ndcg(BM25(index), queries, qrels) + 0.2
    assert f"k1={tuned.k1:g}, b={tuned.b:g}" in capsys.readouterr().err
    assert index.search(queries, 5, "bm25-tuned", qrels=qrels).to_dict() == tuned.search(queries, 5).to_dict()


def test_tune_bm25_ignores_unsampled_labels_and_keeps_defaults_on_tie(collection, monkeypatch):
    index, queries, qrels = collection
    monkeypatch.setattr(tuning, "_MAX_QUERIES", 3)
    uninformative_qrels = {query: {f"rival{query[1:]}-{m}": 1 for m in range(4)} | qrels[query] for query in qrels}

    tuned = tune_bm25(
        index, queries, qrels | {query: uninformative_qrels[query] for query in sample_queries(qrels, 3, 7)}, 7
    )

    assert (tuned.k1, tuned.b) == (0.9, 0.4)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "requires labels"),
        ({"qrels": {"other": {"answer1": 1}}}, "--train-queries"),
        ({"qrels": {"q1": {"D7": 1}}}, "finds no relevant document"),
    ],
)
def test_bm25_tuned_raises_on_unusable_labels(collection, labels, message):
    with pytest.raises(InputError, match=message):
        collection[0].search(collection[1], retriever="bm25-tuned", **labels)
