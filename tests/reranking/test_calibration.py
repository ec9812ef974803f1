import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import brier_score_loss, precision_recall_curve, precision_score, recall_score

from lcerank.reranking.calibration import Calibration, Reliability, ThresholdMetrics

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(40, 8, 20_000)
TRUE_PROBABILITIES = expit(0.25 * LOGITS - 14)
RELEVANT = RNG.random(len(LOGITS)) < TRUE_PROBABILITIES


def test_fit_recovers_true_probabilities_from_unscaled_logits():
    np.testing.assert_allclose(Calibration.fit(LOGITS, RELEVANT)(LOGITS), TRUE_PROBABILITIES, atol=0.02)


def test_default_calibration_equals_sigmoid():
    np.testing.assert_allclose(Calibration()([-800, -1, 0, 3, 800]), expit([-800, -1, 0, 3, 800]))


@given(st.lists(st.tuples(st.integers(-12, 12), st.booleans()), min_size=2, max_size=30))
def test_fit_is_strictly_increasing_within_unit_interval_for_any_labels(candidates):
    logits, relevant = map(np.array, zip(*candidates, strict=True))

    probabilities = Calibration.fit(logits.astype(float), relevant)(np.unique(logits))

    assert (np.diff([0, *probabilities, 1]) > 0).all()


def test_maximize_f1_matches_sklearn_precision_recall_and_f1():
    precision, recall, _ = precision_recall_curve(RELEVANT, TRUE_PROBABILITIES)

    metrics = ThresholdMetrics.maximize_f1(TRUE_PROBABILITIES, RELEVANT)

    is_selected = metrics.threshold <= TRUE_PROBABILITIES
    assert (metrics.precision, metrics.recall) == pytest.approx(
        (precision_score(RELEVANT, is_selected), recall_score(RELEVANT, is_selected))
    )
    best_f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
    assert 2 / (1 / metrics.precision + 1 / metrics.recall) == pytest.approx(best_f1, abs=0.005)


def test_reliability_matches_reference_ece_and_brier_score():
    probabilities, relevant = np.array([0.01, 0.05, 0.65, 0.95, 1.0]), np.array([0, 1, 0, 1, 1], bool)

    reliability = Reliability.from_probabilities(probabilities, relevant)

    assert reliability.ece == pytest.approx(2 / 5 * (0.5 - 0.03) + 1 / 5 * 0.65 + 2 / 5 * (1 - 0.975))
    assert reliability.brier == pytest.approx(brier_score_loss(relevant, probabilities))
    assert reliability.constant_brier == pytest.approx(brier_score_loss(relevant, [0.6] * 5))
