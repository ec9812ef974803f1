"""The selection rule, on simulated collections so large that each candidate's true gain is known."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest

from lcerank.data import Run
from lcerank.workflows.fit.selection_rule import BASE, TUNED, RerankingCandidate, compute_gains, select_candidate

QUERY_COUNT, DEPTH = 1500, 20


@cache
def simulate_gains(first_stage, base, tuned):
    """Simulate systems that raise the positive's score by the given number of standard deviations.

    The noise of the two models is correlated.
    """
    rng, relevant = np.random.default_rng(0), np.arange(DEPTH) == 0
    common_noise, first_stage_noise, model_noise, tuned_noise = rng.normal(size=(4, QUERY_COUNT, DEPTH))
    ids, offsets = pa.array(map(str, range(DEPTH))), np.arange(QUERY_COUNT + 1) * DEPTH
    scores = 0.7 * common_noise + 0.7 * first_stage_noise + first_stage * relevant
    run = Run.from_arrays(
        list(map(str, range(QUERY_COUNT))), offsets, np.tile(range(DEPTH), QUERY_COUNT), scores.ravel(), ids
    )

    def compute_ndcg(run):
        rank = (run.docs.reshape(QUERY_COUNT, DEPTH) == 0).argmax(axis=1) + 1
        return (rank <= 10) / np.log2(rank + 1)

    gains = {}
    for model, signal, noise in (BASE, base, model_noise), (TUNED, tuned, 0.9 * model_noise + 0.44 * tuned_noise):
        logits = np.take_along_axis(
            0.7 * common_noise + 0.7 * noise + signal * relevant, run.docs.reshape(QUERY_COUNT, -1), 1
        )
        gains |= compute_gains(RerankingCandidate(model, DEPTH, 0.0), run, logits.ravel(), compute_ndcg)
    return gains


def sample_selections(gains, dev_count, extra_dev_count=0):
    for indices in np.random.default_rng(1).integers(QUERY_COUNT, size=(100, dev_count + extra_dev_count)):
        yield select_candidate(
            {
                candidate: gain[indices if candidate.model == BASE else indices[:dev_count]]
                for candidate, gain in gains.items()
            }
        )


def compute_true_gain(gains, selections):
    return np.mean([gains[candidate].mean() if candidate else 0 for candidate in selections])


SCENARIOS = {
    "equal systems": (2, 2, 2),
    "tuning degrades": (1.5, 2, 1.5),
    "tuning removes all signal": (1.5, 2, 0),
    "weak first stage": (0.5, 2, 2),
    "weak models": (2, 0.5, 0.7),
    "near perfect first stage": (4, 2, 2.2),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("dev_count", "extra_dev_count"), [(8, 42), (200, 0)])
def test_selection_is_on_average_no_worse_than_baselines(scenario, dev_count, extra_dev_count):
    gains = simulate_gains(*SCENARIOS[scenario])
    baseline_gain = max(0, gains[RerankingCandidate(BASE, DEPTH, 0.0)].mean())

    assert compute_true_gain(gains, sample_selections(gains, dev_count, extra_dev_count)) > baseline_gain - 0.005


def test_selection_recovers_most_of_true_gain_with_enough_queries():
    gains = simulate_gains(1.5, 2, 2.4)

    assert compute_true_gain(gains, sample_selections(gains, 200)) > max(gain.mean() for gain in gains.values()) - 0.005


def test_small_gain_selects_tuned_model_only_with_many_queries():
    gains = simulate_gains(1.5, 2, 2.1)

    small_sample_models, large_sample_models = (
        [candidate and candidate.model for candidate in sample_selections(gains, *sizes)]
        for sizes in ((8, 42), (500, 0))
    )

    assert small_sample_models.count(TUNED) < 33 < 90 < large_sample_models.count(TUNED)


def test_selection_is_none_for_unbeatable_first_stage():
    assert set(sample_selections(simulate_gains(8, 2, 2.2), 200)) == {None}


def test_selection_prefers_smallest_depth_for_equal_gains():
    equal_gains = {candidate: np.full(1000, 0.1) for candidate in simulate_gains(2, 2, 2)}

    assert select_candidate(equal_gains).depth == 10


def test_selection_is_none_when_all_gains_are_zero():
    assert select_candidate({candidate: np.zeros(5) for candidate in simulate_gains(2, 2, 2)}) is None
