"""Confidence intervals and paired significance tests over queries. scipy is imported on first use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean over queries with its 95% confidence interval. For a single query, `low` and `high` are None."""

    mean: float
    low: float | None
    high: float | None


def _compute_standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def estimate_mean(values: np.ndarray, lower_bound: float, upper_bound: float) -> Estimate:
    """Return the mean of `values` with Student's t interval, clipped to [`lower_bound`, `upper_bound`]."""
    mean = float(values.mean())
    if len(values) < 2:
        return Estimate(mean, None, None)
    from scipy.special import stdtrit

    margin = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)) * _compute_standard_error(values)
    return Estimate(mean, max(mean - margin, lower_bound), min(mean + margin, upper_bound))


def compute_paired_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of the paired t-test on the per-query `differences`."""
    if (differences == differences[0]).all():
        # With zero variance t is undefined. The sign test is exact here, and does not give p = 0 for two equal wins.
        return 2.0 ** (1 - len(differences)) if differences[0] else 1.0
    from scipy.special import stdtr

    return 2 * float(stdtr(len(differences) - 1, -abs(differences.mean()) / _compute_standard_error(differences)))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down correction, in their original order."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()
