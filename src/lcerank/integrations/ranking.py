"""Ranking of a framework's retrieved documents, shared by the adapters."""

import itertools
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from lcerank.reranking.reranker import Reranker

RerankerSource = str | Path | Reranker


class RetrievedDocument(NamedTuple):
    text: str | None
    metadata: Mapping[str, Any]  # Supplies the model's other input fields, such as the title.
    score: Any


def load_reranker(model: RerankerSource) -> Reranker:
    return model if isinstance(model, Reranker) else Reranker.load(model)


def can_apply_policy(reranker: Reranker, first_stage: str | None) -> bool:
    """Return whether the policy applies to a framework's scores, whose origin is known only from `first_stage`."""
    if first_stage is None and reranker.policy.first_stage is not None:
        reranker.policy.warn_not_applied(None)
        return False
    return reranker.policy.check_first_stage(first_stage)


def rank_documents(
    reranker: Reranker,
    query: str,
    retrieved: Sequence[RetrievedDocument],
    top_k: int | None,
    use_scores: bool,
    first_stage: str | None,
) -> list[tuple[int, float]]:
    """Return the indices of the `top_k` documents, each with the probability of its (blended) score."""
    documents = [{"text": document.text or "", "metadata": document.metadata} for document in retrieved]
    scores = [document.score for document in retrieved]
    use_scores = use_scores and _are_descending(scores) and can_apply_policy(reranker, first_stage)
    hits = reranker.rank(query, documents, top_k, scores if use_scores else None, first_stage=first_stage)
    probabilities = reranker.probabilities([hit.score for hit in hits]).tolist()
    return [(hit.index, probability) for hit, probability in zip(hits, probabilities, strict=True)]


def _are_descending(scores: list[Any]) -> bool:
    """Return whether `scores` decrease. Some stores return distances or constants, which must not be blended."""
    are_numbers = len(scores) > 1 and all(isinstance(score, Real) for score in scores)
    return are_numbers and scores[0] > scores[-1] and all(a >= b for a, b in itertools.pairwise(scores))
