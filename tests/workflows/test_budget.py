from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank.config.fit import FitConfig
from lcerank.errors import InputError
from lcerank.workflows.fit.budget import MIN_QUERIES, JobSizes, UnitCosts, Workload

LARGE_WORKLOAD = Workload(
    group_size=8,
    depth=100,
    max_candidates=100,
    windows_per_document=1.0,
    model_count=2,
    dev_count=50_000,
    extra_dev_count=50_000,
    test_count=50_000,
    max_eval_queries=None,
    shortcut_pair_count=96,
    min_eval_queries=200,
)


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("20m", 1200), ("90s", 90), ("1h30m", 5400), ("1.5 Hours", 5400), ("2 min 5 s", 125), (45, 45)],
)
def test_time_budget_parses_common_duration_formats(duration, seconds):
    assert FitConfig(time_budget=duration).time_budget == seconds


@pytest.mark.parametrize("duration", ["20", "", "soon", "-5m", "0s", "5ms", "1h30", float("nan"), 0])
def test_time_budget_raises_on_ambiguous_or_invalid_duration(duration):
    with pytest.raises(InputError, match="such as 90s, 20m or 1h30m"):
        FitConfig(time_budget=duration)


@pytest.mark.parametrize(
    ("group_count", "dev_count", "test_count"), [(8, 200, 200), (4_000, 300, 300), (200_000, 2_000, 10_000)]
)
def test_default_sample_sizes_increase_with_group_count(group_count, dev_count, test_count):
    sizes = LARGE_WORKLOAD.compute_default_sizes(group_count)

    assert (sizes.dev_count, sizes.test_count, sizes.extra_dev_count) == (dev_count, test_count, 0)


def test_slightly_larger_test_split_is_not_sampled_unless_capped():
    assert replace(LARGE_WORKLOAD, test_count=300).compute_default_sizes(8).test_count == 300
    assert replace(LARGE_WORKLOAD, test_count=300, max_eval_queries=250).compute_default_sizes(8).test_count == 250


def test_small_dev_split_is_extended_with_training_queries():
    assert replace(LARGE_WORKLOAD, dev_count=8).compute_default_sizes(8).extra_dev_count == 92
    assert replace(LARGE_WORKLOAD, dev_count=8, extra_dev_count=42).compute_default_sizes(8).extra_dev_count == 42


@given(st.floats(2_000, 1e7), st.floats(1e-4, 0.1), st.floats(1, 10))
def test_evaluation_leaves_most_of_a_sufficient_budget_to_training(affordable_pairs, seconds_per_pair, windows):
    workload, costs = (
        replace(LARGE_WORKLOAD, windows_per_document=windows),
        UnitCosts(32 * seconds_per_pair, seconds_per_pair),
    )
    seconds = (affordable_pairs + 500 * windows) * seconds_per_pair

    sizes = workload.compute_budgeted_sizes(seconds, 10**9, costs)

    assert workload.estimate_evaluation_seconds(sizes, costs) <= 0.4 * seconds + 1e-6
    assert sizes.group_count * costs.seconds_per_group >= 0.59 * seconds


def test_insufficient_budget_gives_minimum_evaluation_and_one_group():
    sizes = LARGE_WORKLOAD.compute_budgeted_sizes(1, 10**9, UnitCosts(3.2, 0.1))

    assert (sizes.dev_count, sizes.test_count, sizes.depth, sizes.group_count) == (MIN_QUERIES, MIN_QUERIES, 10, 1)


def test_sizes_round_trip_through_the_released_keys():
    stored = {"groups": 1, "depth": 2, "dev": 3, "borrowed": 4, "test": 5, "shortcuts": 6}

    sizes = JobSizes.from_json(stored)

    assert (sizes.group_count, sizes.depth, sizes.extra_dev_count, sizes.test_count) == (1, 2, 4, 5)
    assert sizes.to_json() == stored


def test_ample_budget_gives_default_sizes():
    assert LARGE_WORKLOAD.compute_budgeted_sizes(
        1e6, 3_000, UnitCosts(0.3, 0.01)
    ) == LARGE_WORKLOAD.compute_default_sizes(3_000)
