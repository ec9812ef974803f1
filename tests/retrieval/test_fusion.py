import math

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from lcerank import Run, fuse
from lcerank.errors import InputError


def compute_reference_scores(runs, method, weights, depth):
    fused = {}
    for run, weight in zip(runs, weights, strict=True):
        for query, hits in run.items():
            top = sorted(hits, key=lambda doc: (hits[doc], doc), reverse=True)[:depth]
            scores = fused.setdefault(query, {})
            for rank, doc in enumerate(top, 1):
                high, low = hits[top[0]], hits[top[-1]]
                value = 1 / (60 + rank) if method == "rrf" else (hits[doc] - low) / (high - low) if high > low else 1
                scores[doc] = scores.get(doc, 0) + weight * value
    return fused


results = st.dictionaries(st.sampled_from("qrs"), st.dictionaries(st.sampled_from("abcdeé"), st.integers(-4, 4)))


@given(
    st.lists(st.tuples(results, st.floats(0.1, 5)), min_size=2, max_size=4),
    st.sampled_from(["rrf", "scores"]),
    st.none() | st.integers(1, 4),
)
def test_fuse_matches_reference_formula_in_any_run_order(weighted_runs, method, depth):
    dicts, weights = zip(*weighted_runs, strict=True)
    runs, expected = [Run.from_dict(run) for run in dicts], compute_reference_scores(dicts, method, weights, depth)

    actual = fuse(runs, method=method, weights=weights, depth=depth).to_dict()
    top = fuse(runs[::-1], method=method, weights=weights[::-1], depth=depth, k=2).to_dict()

    assert list(actual) == list(expected)
    for query, hits in actual.items():
        assert hits == pytest.approx(expected[query])
        assert list(hits) == sorted(hits, key=lambda doc: (hits[doc], doc), reverse=True)
        assert list(top[query].items()) == list(hits.items())[:2]


def test_fuse_defaults_to_rrf_without_weights_and_scores_with_them():
    runs = [Run.from_dict({"q": {"a": 9, "b": 5}}), Run.from_dict({"q": {"b": -1, "c": -2}})]

    assert fuse(runs).to_dict()["q"] == pytest.approx({"b": 1 / 62 + 1 / 61, "a": 1 / 61, "c": 1 / 62})
    assert fuse(runs, weights=[3, 1]).to_dict()["q"] == {"a": 3, "b": 1, "c": 0}


def test_fitted_weights_improve_ndcg_on_held_out_queries(capsys):
    rng = np.random.default_rng(0)
    qrels = {str(query): {"0": 1} for query in range(300)}
    runs = [
        Run.from_dict({query: {str(n): rng.normal(signal * (n == 0)) for n in range(20)} for query in qrels})
        for signal in (1.5, -1, 1.5)
    ]
    dev, test = dict(list(qrels.items())[:150]), dict(list(qrels.items())[150:])

    def compute_ndcg(run):
        values = pytrec_eval.RelevanceEvaluator(test, {"ndcg_cut_10"}).evaluate(run.to_dict()).values()
        return np.mean([value["ndcg_cut_10"] for value in values])

    fitted = fuse(runs, dev_qrels=dev)
    printed_weights = [float(weight) for weight in capsys.readouterr().err.split()[3].split(",")]

    assert compute_ndcg(fitted) > max(map(compute_ndcg, [*runs, fuse(runs, method="scores")])) + 0.05
    assert fuse(runs, weights=printed_weights).to_dict() == fitted.to_dict()


@pytest.mark.parametrize(
    ("run_count", "settings", "message"),
    [
        (1, {}, "at least two `Run` objects"),
        (2, {"method": "sum"}, "one of rrf, scores"),
        (2, {"weights": [1]}, "2 non-negative numbers, one per run"),
        (2, {"weights": [2, -1]}, "non-negative"),
        (2, {"weights": [0, 0]}, "not all 0"),
        (2, {"weights": [1, math.nan]}, "nan"),
        (2, {"weights": [1, 1], "dev_qrels": {}}, "mutually exclusive"),
        (2, {"dev_qrels": {"other": {"a": 1}}}, "none of the dev queries"),
        (2, {"dev_qrels": {"q": {"other": 1}}}, "Check the qrels' ids"),
    ],
)
def test_fuse_raises_on_invalid_setting(run_count, settings, message):
    with pytest.raises(InputError, match=message):
        fuse([Run.from_dict({"q": {"a": 1}})] * run_count, **settings)
