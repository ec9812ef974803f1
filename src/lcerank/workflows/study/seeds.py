"""Confidence intervals and paired tests that include the variance over seeds and over queries."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from lcerank.evaluation.statistics import CONFIDENCE, Estimate, compute_paired_p_value, estimate_mean


@dataclass(frozen=True)
class SeededEstimate(Estimate):
    """`p` is two-sided, against a mean of 0."""

    p: float
    by_seed: list[float]

    def to_json(self) -> dict[str, object]:
        return {"mean": self.mean, "low": self.low, "high": self.high, "p": self.p, "by_seed": self.by_seed}


def estimate_over_seeds(values: np.ndarray, minimum: float = -math.inf, maximum: float = math.inf) -> SeededEstimate:
    """Estimate the mean of `values`, of shape [seeds, queries], with both axes as random effects.

    A positive between-seed variance component is added to the variance of the mean, with Satterthwaite's degrees of
    freedom. Otherwise the result is Student's t interval over queries. It is clipped to [`minimum`, `maximum`].
    """
    seed_count, query_count = values.shape
    by_query, by_seed = np.round(values.mean(axis=0), 12), values.mean(axis=1)
    seed_variance = 0.0
    if seed_count > 1 and query_count > 1:
        residuals = values - by_query - by_seed[:, None] + values.mean()
        residual_variance = np.square(residuals).sum() / ((seed_count - 1) * (query_count - 1))
        seed_variance = (by_seed.var(ddof=1) - residual_variance / query_count) / seed_count
    if seed_variance < 1e-20:
        estimate, p = estimate_mean(by_query, minimum, maximum), compute_paired_p_value(by_query)
        return SeededEstimate(estimate.mean, estimate.low, estimate.high, p, by_seed.tolist())
    query_variance = by_query.var(ddof=1) / query_count
    variance = query_variance + seed_variance
    degrees_of_freedom = variance**2 / (query_variance**2 / (query_count - 1) + seed_variance**2 / (seed_count - 1))
    mean, standard_error = float(values.mean()), math.sqrt(variance)
    margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2)) * standard_error
    p = 2 * float(stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return SeededEstimate(mean, max(mean - margin, minimum), min(mean + margin, maximum), p, by_seed.tolist())
