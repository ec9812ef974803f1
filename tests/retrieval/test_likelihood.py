import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lcerank.data import Corpus
from lcerank.errors import InputError
from lcerank.retrieval import Index, QueryLikelihood, analyse


def compute_reference_scores(term_counts, query, mu):
    corpus = Counter(term for counts in term_counts.values() for term in counts.elements())
    terms, corpus_length = analyse(query), corpus.total()
    return {
        doc: sum(
            math.log((counts[term] + mu * (corpus[term] or 0.5) / corpus_length) / (counts.total() + mu))
            for term in terms
        )
        for doc, counts in term_counts.items()
        if any(term in counts for term in terms)
    }


def assert_matches_reference(documents, queries, k, mu):
    index = Index.build(Corpus.from_documents(documents))
    term_counts = {doc: Counter(analyse(text)) for doc, text in documents.items()}
    full_ranking = index.search(queries, len(documents), "ql", mu=mu, threads=1).to_dict()
    top = QueryLikelihood(index, mu, threads=2).search(queries, k).to_dict()
    for query, text in queries.items():
        hits = list(full_ranking[query].items())
        assert dict(hits) == pytest.approx(compute_reference_scores(term_counts, text, mu), rel=1e-6, abs=1e-9)
        assert hits == sorted(hits, key=lambda hit: (hit[1], hit[0].encode()), reverse=True)
        assert list(top[query].items()) == hits[:k]


texts = st.lists(st.sampled_from(["cat", "Cats", "dog", "dog " * 300, "the", "é", "北京市", "-"])).map(" ".join)


@settings(max_examples=100)
@given(
    st.dictionaries(st.text("01aZé", min_size=1, max_size=3), texts, min_size=1, max_size=12),
    st.dictionaries(st.sampled_from("qrstuvwxyz"), texts | texts.map("zebra {} zebra".format), max_size=6),
    st.integers(1, 6),
    st.sampled_from([0.001, 1, 2500, 1e9]),
)
def test_search_matches_reference_formula(documents, queries, k, mu):
    assert_matches_reference(documents, queries, k, mu)


def test_search_matches_reference_formula_across_windows_with_ties():
    rng = np.random.default_rng(0)
    words = (rng.zipf(1.5, (70_000, 3)) % 200).tolist()
    documents = {str(doc): " ".join(f"w{word}" for word in words[doc][doc % 3 :]) for doc in rng.permutation(70_000)}
    index = Index.build(Corpus.from_documents(documents))
    expected = compute_reference_scores(
        {doc: Counter(text.split()) for doc, text in documents.items()}, "w5 w9 w9 w77 absent", 10
    )

    def search(k):
        return index.search({"other": "w1 w9", "q": "w5 w9 w9 w77 absent"}, k, "ql", mu=10).to_dict()["q"]

    assert search(70_000) == pytest.approx(expected, rel=1e-6)
    assert list(search(100)) == sorted(expected, key=lambda doc: (np.float32(expected[doc]), doc), reverse=True)[:100]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retriever": "ql", "mu": 0}, "`mu` must be .*; got 0"),
        ({"retriever": "ql", "mu": "9"}, "`mu` must be .*; got '9'"),
        ({"retriever": "ql", "k1": 1}, "ql has no setting k1.*choose the retriever bm25"),
        ({"mu": 1000}, "bm25 has no setting mu.*choose the retriever ql"),
    ],
)
def test_search_raises_on_invalid_or_inapplicable_setting(settings, message):
    with pytest.raises(InputError, match=message):
        Index.build(Corpus.from_documents({"a": "cat"})).search({"q": "cat"}, **settings)
