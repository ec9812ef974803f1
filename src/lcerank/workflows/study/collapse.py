"""Measures of score collapse: how well a reranker separates positives from hard negatives."""

import numpy as np

from lcerank.data import Qrels, Run

SEPARATION, SPREAD = "separation", "spread"
HARD_NEGATIVE_COUNT = 10


def measure_collapse(qrels: Qrels, candidates: Run, reranked: Run, relevance_level: int) -> dict[str, np.ndarray]:
    """Return the separation and spread of `reranked`, for each query with a positive and a negative in `candidates`.

    Separation is the fraction of (positive, hard negative) pairs that are ordered correctly; a tie counts as 0.5.
    Spread is the standard deviation of their scores. A collapsed model has separation 0.5 and spread 0.
    """
    reranked_scores, separations, spreads = reranked.to_dict(), [], []
    for query, documents in candidates.to_dict().items():
        scores = np.array([reranked_scores[query][document] for document in documents])
        is_relevant = np.array([qrels[query].get(document, 0) >= relevance_level for document in documents], bool)
        positives, negatives = scores[is_relevant], scores[~is_relevant][:HARD_NEGATIVE_COUNT]
        if len(positives) and len(negatives):
            separations.append((1 + np.sign(positives[:, None] - negatives).mean()) / 2)
            spreads.append(np.concatenate([positives, negatives]).std())
    return {SEPARATION: np.array(separations), SPREAD: np.array(spreads)}
