"""The retriever protocol, and an adapter for a plain search function."""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any, Protocol

from lcerank import progress
from lcerank.data import Queries, Run
from lcerank.errors import InputError
from lcerank.text import sanitize_text

SearchFunction = Callable[[str], Mapping[Any, float] | Iterable[tuple[Any, float]]]

_SCORE_THEN_ID = itemgetter(1, 0)


class Retriever(Protocol):
    def search(self, queries: Queries, k: int = 100) -> Run:
        """Return at most `k` documents for each query, best first."""
        ...


def check_k(k: int) -> None:
    if k < 1:
        raise InputError(f"`k` must be at least 1; got {k}.")


def sanitize_queries(queries: Queries) -> list[str]:
    if not isinstance(queries, Mapping):
        raise InputError(f"`queries` must be a dictionary from query id to text; got {type(queries).__name__}.")
    for query_id, text in queries.items():
        if not isinstance(text, str):
            raise InputError(f"`queries[{query_id!r}]` must be a string; got {text!r}.")
    return list(map(sanitize_text, queries.values()))


class FunctionRetriever:
    """Calls `function` sequentially on each query's text. `function` returns `{id: score}` or `(id, score)` pairs."""

    def __init__(self, function: SearchFunction) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)

    def search(self, queries: Queries, k: int = 100) -> Run:
        results = {}
        with progress.show_progress_bar("Searching", len(queries), "queries") as advance:
            for query_id, text in queries.items():
                scores = self._parse_results(query_id, self._function(text))
                results[query_id] = dict(heapq.nlargest(k, scores.items(), key=_SCORE_THEN_ID))
                advance(1)
        return Run.from_dict(results)

    def _parse_results(self, query_id: str, results: Any) -> dict[str, float]:
        """Return `results` as scores by document id. A duplicate document keeps its highest score."""

        def create_error(value: object) -> InputError:
            return InputError(
                f"{self.name} returned {value!r:.60} for query {query_id!r}. "
                "Return {document id: score} or (document id, score) pairs, with finite scores."
            )

        if not isinstance(results, Iterable):
            raise create_error(results)
        scores: dict[str, float] = {}
        for hit in results.items() if isinstance(results, Mapping) else results:
            try:
                document_id, score = hit
                is_valid = math.isfinite(score)
            except TypeError, ValueError:
                is_valid = False
            if not is_valid:
                raise create_error(hit)
            scores[str(document_id)] = max(float(score), scores.get(str(document_id), -math.inf))
        return scores
