"""A monotone map from a model's logits to relevance probabilities, and measures of its reliability."""

from dataclasses import dataclass
from decimal import ROUND_DOWN, Context

import numpy as np
from numpy.typing import ArrayLike

_MIN_SLOPE = 0.01  # Per standard deviation of the logits. Positive, so that the map preserves order.
_BIN_COUNT = 10
_TWO_DIGIT_CONTEXT = Context(2, ROUND_DOWN)


@dataclass(frozen=True)
class Calibration:
    """The log-odds of relevance as an affine function of the logit. The default is the plain sigmoid."""

    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray) -> Calibration:
        """Fit by Platt scaling: maximum likelihood, with smoothed targets so that a finite optimum always exists."""
        from scipy.optimize import minimize

        positive_count = labels.sum()
        targets = np.where(labels, (positive_count + 1) / (positive_count + 2), 1 / (len(labels) - positive_count + 2))
        mean, deviation = float(logits.mean()), float(logits.std()) or 1.0
        z_scores = (logits - mean) / deviation

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_odds, errors = parameters[0] * z_scores + parameters[1], cls(*parameters)(z_scores) - targets
            gradient = np.array([(errors * z_scores).sum(), errors.sum()])
            return (np.logaddexp(0, log_odds) - targets * log_odds).sum(), gradient

        bounds = (_MIN_SLOPE, None), (None, None)
        slope, intercept = minimize(compute_loss_and_gradient, [1.0, 0.0], jac=True, bounds=bounds).x.tolist()
        return cls(slope / deviation, intercept - slope * mean / deviation)

    def __call__(self, logits: ArrayLike) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -(self.slope * np.asarray(logits, np.float64) + self.intercept)))


@dataclass(frozen=True)
class ThresholdMetrics:
    """The precision and recall, within the candidates, of selecting those with a probability >= `threshold`."""

    threshold: float
    precision: float
    recall: float

    @classmethod
    def from_threshold(cls, threshold: float, probabilities: np.ndarray, labels: np.ndarray) -> ThresholdMetrics:
        is_selected = probabilities >= threshold
        true_positive_count = int((is_selected & labels).sum())
        return cls(
            threshold,
            true_positive_count / max(int(is_selected.sum()), 1),
            true_positive_count / max(int(labels.sum()), 1),
        )

    @classmethod
    def maximize_f1(cls, probabilities: np.ndarray, labels: np.ndarray) -> ThresholdMetrics:
        """Return the metrics of the threshold with the highest F1, among those with two significant digits."""
        thresholds = {float(_TWO_DIGIT_CONTEXT.create_decimal(value)) for value in probabilities[labels].tolist()}
        points = [cls.from_threshold(threshold, probabilities, labels) for threshold in sorted(thresholds)]
        return max(points, key=lambda point: point.precision * point.recall / (point.precision + point.recall or 1))


@dataclass(frozen=True)
class Reliability:
    """The agreement of probabilities with labels. `constant_brier` is the Brier score of predicting the base rate."""

    ece: float  # Expected calibration error, over ten bins of equal width.
    brier: float
    constant_brier: float

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, labels: np.ndarray) -> Reliability:
        errors = probabilities - labels
        bins = np.minimum((probabilities * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
        ece = np.abs(np.bincount(bins, errors)).sum() / len(errors)
        return cls(float(ece), float(np.mean(errors**2)), float(labels.var()))

    @property
    def skill(self) -> float:
        """The Brier skill score: the relative reduction of `brier` from `constant_brier`."""
        return 1 - self.brier / self.constant_brier if self.constant_brier else 0.0
