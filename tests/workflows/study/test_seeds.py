import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lcerank.workflows.study.seeds import estimate_over_seeds


@given(st.integers(0, 1000), st.integers(1, 4))
def test_estimate_equals_paired_t_test_for_identical_seeds(seed, seed_count):
    differences = np.random.default_rng(seed).normal(0.05, 0.3, 40)
    expected = stats.ttest_1samp(differences, 0)

    estimate = estimate_over_seeds(np.tile(differences, (seed_count, 1)))

    assert (estimate.low, estimate.high, estimate.p) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def test_estimate_equals_t_test_over_seeds_for_identical_queries():
    by_seed = [0.1, 0.3, 0.15]
    expected = stats.ttest_1samp(by_seed, 0)

    estimate = estimate_over_seeds(np.tile(by_seed, (50, 1)).T)

    assert (estimate.low, estimate.high, estimate.p) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )
    assert estimate.by_seed == pytest.approx(by_seed)


@pytest.mark.parametrize("seed_deviation", [0, 0.01, 0.03, 0.2])
def test_interval_has_nominal_coverage_for_any_seed_variance(seed_deviation):
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        values = rng.normal(0, seed_deviation, (3, 1)) + rng.normal(0, 0.2, 200) + rng.normal(0, 0.2, (3, 200))
        estimate = estimate_over_seeds(values)
        covered.append(estimate.low < 0 < estimate.high)

    assert 0.9 < np.mean(covered) < 0.99


def test_estimate_has_no_interval_for_single_query():
    estimate = estimate_over_seeds(np.array([[0.2], [0.4]]))

    assert (estimate.mean, estimate.low, estimate.p) == (pytest.approx(0.3), None, 1)
