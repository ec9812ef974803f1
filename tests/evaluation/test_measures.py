import math

import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from lcerank.data import Corpus, Run, read_qrels
from lcerank.errors import InputError
from lcerank.evaluation import evaluate

TREC_EVAL_PREFIXES = {"nDCG": "ndcg_cut", "R": "recall", "P": "P", "MAP": "map_cut"}


def map_trec_eval_names(cutoffs):
    names = {
        f"{name}@{k}": f"{trec_eval_name}_{k}" for name, trec_eval_name in TREC_EVAL_PREFIXES.items() for k in cutoffs
    }
    return names | {"MAP": "map", "MRR": "recip_rank", "nDCG": "ndcg", "R": "set_recall"}


@pytest.mark.parametrize(
    ("qrels", "results", "output", "level"),
    [
        ("qrels.test", "results.test", "out.test.aq", 1),
        ("qrels.test", "results.trunc", "out.test.aqc", 1),
        ("qrels.rel_level", "results.test", "out.test.aql", 2),
    ],
)
def test_evaluate_matches_published_trec_eval_output_per_query(collections, qrels, results, output, level):
    directory = collections / "trec_eval"
    expected = {tuple(line.split()[:2]): line.split()[-1] for line in (directory / output).read_text().splitlines()}
    names = map_trec_eval_names([5, 10, 15, 20, 30, 100, 200, 500, 1000])
    judged = {f"Judged@{k}": f"unj_{k}" for k in (5, 10, 20)}

    evaluation = evaluate(
        read_qrels(directory / qrels), Run.read(directory / results), names | judged, relevance_level=level
    )

    assert evaluation.query_ids == ["301", "302", "303"]
    for name, trec_eval_name in names.items():
        assert f"{evaluation.mean[name]:.4f}" == expected[trec_eval_name, "all"], name
        assert [f"{value:.4f}" for value in evaluation.per_query[name]] == [
            expected[trec_eval_name, q] for q in evaluation.query_ids
        ]
    for name, trec_eval_name in judged.items():
        for query, value in zip(evaluation.query_ids, evaluation.per_query[name], strict=True):
            assert value == pytest.approx(
                0 if query in evaluation.unanswered else 1 - float(expected[trec_eval_name, query])
            )


def test_evaluate_matches_anserini_for_bm25_on_trec_dl19(collections):
    directory = collections / "trec-dl19"

    evaluation = evaluate(read_qrels(directory / "qrels.txt"), Run.read(directory / "runs/bm25.trec"), "nDCG@10")

    assert round(evaluation.mean["nDCG@10"], 4) == 0.5058


def create_results_strategy(values):
    docs = st.sampled_from(["1", "2", "10", "007", "7", "a", "B", "b", "é", "d-1"])
    per_query = st.dictionaries(docs, values, min_size=1)
    return st.fixed_dictionaries({"q": per_query}, optional=dict.fromkeys(["1", "01", "z"], per_query))


@given(
    create_results_strategy(st.integers(0, 3)),
    create_results_strategy(st.sampled_from([-1.0, 0.0, 0.5, 2.0])),
    st.integers(1, 3),
)
def test_evaluate_matches_pytrec_eval_with_tied_scores(qrels, scores, level):
    names = map_trec_eval_names([1, 3, 20])
    reference = pytrec_eval.RelevanceEvaluator(qrels, set(names.values()), relevance_level=level).evaluate(scores)

    evaluation = evaluate(qrels, Run.from_dict(scores), [*names, "MRR@3"], relevance_level=level)

    assert evaluation.query_ids == list(qrels)
    for index, query in enumerate(qrels):
        expected = reference[query] if query in scores else dict.fromkeys(names.values(), 0)
        for name, trec_eval_name in names.items():
            assert evaluation.per_query[name][index] == pytest.approx(expected[trec_eval_name]), name
        assert evaluation.per_query["MRR@3"][index] == expected["recip_rank"] * (expected["recip_rank"] > 0.3)


def test_evaluate_matches_hand_computed_values():
    qrels = {"q": {"a": 2, "b": 0, "c": 1, "missed": 1, "spam": -1}}
    run = Run.from_dict({"q": {"b": 5, "a": 4, "new": 3, "c": 2, "spam": 1}, "unjudged": {"a": 1}})

    evaluation = evaluate(qrels, run, ["nDCG@2", "MRR@1", "MRR@2", "R@4", "P@10", "MAP", "Judged@10"])

    ndcg = (2 / math.log2(3)) / (2 + 1 / math.log2(3))
    assert list(evaluation.mean.values()) == pytest.approx([ndcg, 0, 1 / 2, 2 / 3, 2 / 10, (1 / 2 + 2 / 4) / 3, 3 / 5])


def test_evaluate_scores_zero_for_judged_query_without_results():
    evaluation = evaluate(
        {"q1": {"a": 1}, "q2": {"a": 1}, "q3": {}}, Run.from_dict({"q1": {"a": 1.0}}), ["MAP", "Judged@5"]
    )

    assert evaluation.mean == {"MAP": 0.5, "Judged@5": 0.5}
    assert evaluation.unanswered == ["q2"]


def test_evaluate_accepts_run_bound_to_corpus():
    run = Run.from_dict({"q": {"a": 1.0, "c": 2.0}}).bind(Corpus.from_documents({"c": "x", "b": "y", "a": "z"}))

    assert evaluate({"q": {"a": 1, "b": 1}}, run, ["MRR", "R"]).mean == {"MRR": 0.5, "R": 0.5}


def test_evaluate_normalises_measure_case_and_aliases():
    names = ["NDCG@10", "rr@5", "mrr@5", "Recall@100", "p@1", "ap", "AP@3", " judged@10 "]

    evaluation = evaluate({"q": {"a": 1}}, Run.from_dict({"q": {"a": 1.0}}), names)

    assert list(evaluation.mean) == ["nDCG@10", "MRR@5", "R@100", "P@1", "MAP", "MAP@3", "Judged@10"]


@pytest.mark.parametrize("name", ["bpref", "ndcg_cut_10", "nDCG@0", "nDCG@-1", "nDCG@", "R@1.5", "", "P"])
def test_evaluate_raises_with_example_on_unknown_measure(name):
    with pytest.raises(InputError, match=r"for example \w+@10"):
        evaluate({"q": {"a": 1}}, Run.from_dict({"q": {"a": 1.0}}), [name])


def test_evaluate_raises_with_example_ids_on_disjoint_queries():
    with pytest.raises(InputError, match=r"share no query.*'007'.*'7'"):
        evaluate({"007": {"a": 1}}, Run.from_dict({"7": {"a": 1.0}}))


@pytest.mark.parametrize(
    ("qrels", "settings", "message"),
    [
        ({}, {}, "`qrels` is empty"),
        ({"q": {"a": 1}}, {"measures": []}, "`measures` is empty"),
        ({"q": {"a": 1}}, {"relevance_level": 0}, "`relevance_level`.* must be at least 1; got 0"),
    ],
)
def test_evaluate_raises_on_empty_or_invalid_arguments(qrels, settings, message):
    with pytest.raises(InputError, match=message):
        evaluate(qrels, Run.from_dict({"q": {"a": 1.0}}), **settings)
