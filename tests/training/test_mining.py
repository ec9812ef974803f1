import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank.data import Corpus, Run
from lcerank.errors import InputError
from lcerank.reranking.finetuning.mining import mine

TEXTS = {name: f"text {name}" for name in "abcdefgh"} | {"A": " Text  a", "B": "text b"}
CORPUS = Corpus.from_documents({"id": name, "title": f"title {name!r}", "text": text} for name, text in TEXTS.items())


def mine_pools(rankings, qrels, queries=None, **settings):
    """Mine `rankings`, which are strings of one-letter ids in rank order. Return the pools and counts."""
    run = Run.from_dict({query: {doc: -rank for rank, doc in enumerate(docs)} for query, docs in rankings.items()})
    groups = mine(run, qrels, CORPUS, queries or {query: query for query in qrels}, **settings)
    entries = zip(groups.query_ids, groups.positives, groups.negatives, strict=True)
    pools = {
        query: tuple("".join(CORPUS.ids.take(rows).to_pylist()) for rows in query_pools)
        for query, *query_pools in entries
    }
    return pools, groups.counts


def test_mine_takes_both_pools_from_the_top_results_by_default():
    assert mine_pools({"q": "cdefgh"}, {"q": {"d": 1, "e": 0, "h": 1}}, depth=3)[0] == {"q": ("d", "ce")}


def test_mine_keeps_unretrieved_positives_and_depth_negatives_with_positives_all():
    qrels = {"q": {"d": 1, "a": 1, "gone": 1}}

    assert mine_pools({"q": "cdefgh"}, qrels, depth=3, positives="all")[0] == {"q": ("da", "cef")}


def test_mine_applies_relevance_level():
    assert mine_pools({"q": "cde"}, {"q": {"c": 1, "d": 2}}, relevance_level=2)[0] == {"q": ("d", "ce")}


def test_mine_excludes_duplicates_and_positives_of_equal_queries_from_negatives():
    queries = {"q": "Why?", "twin": "why", "other": "how"}
    qrels = {"q": {"c": 1, "a": 1}, "twin": {"b": 1}, "other": {"d": 1}}
    pools, counts = mine_pools({"q": "AbBcd"}, qrels, queries)

    assert pools == {"q": ("c", "d")}
    assert counts["false_negatives"] == 3


def test_mine_compares_titles_when_documents_have_no_text():
    corpus = Corpus.from_documents({"id": title, "title": title, "text": ""} for title in ("a", "A", "b"))
    groups = mine(Run.from_dict({"q": {"a": 3, "A": 2, "b": 1}}), {"q": {"a": 1}}, corpus, {"q": "q"})

    assert groups.negatives[0].tolist() == [2]


DOCUMENT_LISTS = st.lists(st.sampled_from(sorted(TEXTS)), unique=True, max_size=6)


@given(
    st.lists(st.tuples(st.sampled_from("xy"), DOCUMENT_LISTS, DOCUMENT_LISTS), max_size=4),
    st.integers(2, 6),
    st.booleans(),
)
def test_mine_matches_a_reference_implementation(cases, depth, use_all_positives):
    cases = [("z", ["c", "d"], ["c"]), *cases]
    normalized_texts = {name: text.lower().split() for name, text in TEXTS.items()}
    expected = {}
    for i, (text, ranking, relevant) in enumerate(cases):
        positive_texts = [normalized_texts[doc] for other, _, docs in cases if other == text for doc in docs]
        negatives = [
            doc
            for doc in (ranking if use_all_positives else ranking[:depth])
            if normalized_texts[doc] not in positive_texts
        ][:depth]
        positives = relevant if use_all_positives else [doc for doc in ranking[:depth] if doc in relevant]
        if positives and negatives:
            expected[str(i)] = ("".join(positives), "".join(negatives))

    queries, rankings, relevant = ({str(i): case[part] for i, case in enumerate(cases)} for part in range(3))
    qrels = {query: dict.fromkeys(docs, 1) for query, docs in relevant.items()}
    assert (
        mine_pools(rankings, qrels, queries, depth=depth, positives="all" if use_all_positives else "retrieved")[0]
        == expected
    )


def test_mine_is_independent_of_block_size(monkeypatch):
    rankings = {"q": "AbBcd", "none": "", "twin": "dbce", "alone": "c", "last": "hgf"}
    qrels = {"q": {"c": 1, "a": 1}, "none": {"a": 1}, "twin": {"b": 1}, "alone": {"c": 1}, "last": {"f": 1}}
    queries = {query: query for query in qrels} | {"twin": "Q?"}
    expected = mine_pools(rankings, qrels, queries)

    monkeypatch.setattr("lcerank.reranking.finetuning.mining._RESULTS_PER_BLOCK", 2)
    assert mine_pools(rankings, qrels, queries) == expected
    assert expected[0] == {"q": ("c", "d"), "twin": ("b", "de"), "last": ("f", "hg")}


def test_mine_counts_discarded_queries_and_warns_when_few_remain(capsys):
    rankings = {"kept": "cd", "deep": "dec", "deeper": "defc", "alone": "c", "irrelevant": "cd"}
    qrels = {query: {"c": 1} for query in [*rankings, "absent", "textless"]} | {"irrelevant": {"c": 0}}
    _, counts = mine_pools(rankings, qrels, {query: query for query in qrels if query != "textless"}, depth=2)

    single_counts = dict.fromkeys(["kept", "no_text", "no_positive", "no_results", "no_negative"], 1)
    assert counts == {"queries": 7, "not_retrieved": 2, "false_negatives": 0, **single_counts}
    stderr = capsys.readouterr().err
    assert "1 of 7 queries have training groups" in stderr
    assert "--depth" in stderr
    assert "--positives all" in stderr


@pytest.mark.parametrize(
    ("rankings", "message"),
    [
        ({"q": "de"}, "larger --depth.*--positives all"),
        ({"another": "cd"}, "a run that covers the training queries"),
        ({"q": "c"}, "1 with no negative"),
        ({"q": "cz"}, "not in the corpus, for example 'z'"),
    ],
)
def test_mine_raises_with_a_specific_remedy_when_no_query_is_usable(rankings, message):
    with pytest.raises(InputError, match=message):
        mine_pools(rankings, {"q": {"c": 1}})


def test_mine_never_draws_the_query_text_as_a_negative():
    corpus = Corpus.from_documents({"copy": "Why is it so?", "answer": "because", "other": "unrelated"})
    run = Run.from_dict({"q": {"copy": 3, "answer": 2, "other": 1}})

    groups = mine(run, {"q": {"answer": 1}}, corpus, {"q": "why is it so"})
    duplicate_groups = mine(run, {"q": {"copy": 1}}, corpus, {"q": "why is it so"})

    assert corpus.get_texts(groups.negatives[0]) == ["unrelated"]
    assert corpus.get_texts(duplicate_groups.positives[0]) == ["Why is it so?"]
