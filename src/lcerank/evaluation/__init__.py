"""Ranking measures as trec_eval computes them, and paired comparisons of runs."""

from lcerank.evaluation.comparison import Comparison, Difference, compare
from lcerank.evaluation.measures import DEFAULT_MEASURES, Evaluation, Measure, evaluate
from lcerank.evaluation.statistics import Estimate

__all__ = ["DEFAULT_MEASURES", "Comparison", "Difference", "Estimate", "Evaluation", "Measure", "compare", "evaluate"]
