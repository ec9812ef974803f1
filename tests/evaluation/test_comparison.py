import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from lcerank.data import Run
from lcerank.errors import InputError
from lcerank.evaluation import compare
from lcerank.evaluation.statistics import apply_holm_correction


def create_run(ranks):
    """Return a run that has each query's positive at the given rank."""
    return Run.from_dict(
        {f"q{q}": {f"n{i}": -i for i in range(1, rank)} | {"positive": -rank} for q, rank in enumerate(ranks)}
    )


def compare_ranks(measures="MRR", **ranks):
    qrels = {f"q{q}": {"positive": 1} for q in range(max(map(len, ranks.values())))}
    return compare(qrels, {name: create_run(list(map(int, values))) for name, values in ranks.items()}, measures)


def test_compare_matches_scipy_intervals_and_p_values():
    rng = np.random.default_rng(0)
    ranks = {name: rng.integers(1, max_rank, 40) for name, max_rank in [("a", 9), ("b", 6), ("c", 3)]}

    comparison = compare_ranks(**ranks)

    for name, values in ranks.items():
        mean = comparison.means[name]["MRR"]
        assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(1 / values, 0).confidence_interval())
    assert [(pair.run, pair.baseline) for pair in comparison.differences] == [("b", "a"), ("c", "a"), ("c", "b")]
    for pair in comparison.differences:
        expected = stats.ttest_rel(1 / ranks[pair.run], 1 / ranks[pair.baseline])
        assert pair.p == pytest.approx(expected.pvalue)
        assert (pair.low, pair.high) == pytest.approx(expected.confidence_interval())
        assert pair.wins == (ranks[pair.run] < ranks[pair.baseline]).sum()
    best = min(comparison.differences, key=lambda pair: pair.p)
    assert best.p_holm / best.p == pytest.approx(3)
    assert best.significant


def test_holm_correction_matches_hand_computed_values():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert apply_holm_correction([0.6, 0.9]) == [1, 1]


def test_compare_reports_no_difference_for_identical_runs():
    (pair,) = compare_ranks(a=[1, 2, 3], b=[1, 2, 3]).differences

    assert (pair.mean, pair.low, pair.high, pair.ties, pair.p_holm, pair.significant) == (0, 0, 0, 3, 1, False)


@pytest.mark.parametrize(("queries", "p"), [(2, 0.5), (10, 1 / 512)])
def test_compare_uses_sign_test_for_constant_difference(queries, p):
    (pair,) = compare_ranks(a=[3] * queries, b=[1] * queries).differences

    assert pair.p == p


def test_compare_omits_interval_and_significance_for_one_query():
    comparison = compare_ranks(a=[2], b=[1])

    report = json.loads(json.dumps(comparison.to_json(), allow_nan=False))
    assert report["runs"]["a"]["MRR"] == {"mean": 0.5, "low": None, "high": None}
    assert report["differences"][0]["p_holm"] == 1
    assert "1 judged query\n" in comparison.table()


def test_compare_clips_interval_to_range_of_measure():
    mean = compare_ranks(a=[1, 9]).means["a"]["MRR"]

    assert (mean.low, mean.high) == (0, 1)


def test_table_shows_means_differences_legend_and_unanswered_queries():
    table = compare_ranks(first=[2] * 11, tuned=[1] * 12).table()

    assert table.splitlines() == [
        "12 judged queries",
        "",
        "Measure  Run      Mean      95% interval",
        "MRR      first  0.4583  [0.3666, 0.5500]",
        "         tuned  1.0000  [1.0000, 1.0000]",
        "",
        "Measure  Runs            Difference        95% interval  Won/tied/lost  p-value",
        "MRR      tuned vs first     +0.5417  [+0.4500, +0.6334]         12/0/0   <0.001 *",
        "",
        "Mean: over the judged queries; higher is better. 95% interval: the confidence interval (Student's t).",
        "Difference, for A vs B: A's mean minus B's. Won/tied/lost: queries where A is above, equal to or below B.",
        "p-value: paired t-test, Holm-corrected over each measure's pairs; * is statistically significant (p < 0.05).",
        "first has no results for 1 of 12 judged queries, for example 'q11'; each scores 0.",
    ]


def test_compare_names_run_that_shares_no_query_with_qrels():
    with pytest.raises(InputError, match=r"run 'other\.trec' share no query"):
        compare({"q0": {"positive": 1}}, {"good": create_run([1]), "other.trec": Run.from_dict({"x": {"d": 1.0}})})


def test_compare_imports_no_torch_numba_or_scipy_stats():
    script = """
import sys
from lcerank.data import Run
from lcerank.evaluation import compare
run = Run.from_dict({"a": {"d": 1.0}, "b": {"e": 1.0}})
compare({"a": {"d": 1}, "b": {"d": 1}}, {"x": run, "y": run}).table()
print([name for name in ("torch", "numba", "scipy.stats") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
