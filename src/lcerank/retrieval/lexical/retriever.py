"""The base class of lexical retrievers, which searches batches of queries in parallel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lcerank import progress
from lcerank.config.settings import Config
from lcerank.data import Queries, Run
from lcerank.data.ragged import compute_offsets
from lcerank.parallel import map_parallel, resolve_thread_count
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.postings import Matches
from lcerank.retrieval.retriever import check_k
from lcerank.retrieval.tags import compute_retriever_tag
from lcerank.storage.hashing import compute_content_hash

Hits = tuple[np.ndarray, np.ndarray, np.ndarray]  # Hit counts per query, then all hits' tie ranks and scores.

_MAX_BATCH_SIZE = 256


class LexicalRetriever(ABC):
    """A thread-safe retriever over an inverted index. Changing its settings does not require reindexing."""

    def __init__(self, index: InvertedIndex, kind: str, config: Config, threads: int | None) -> None:
        self.index = index
        self.settings: dict[str, Any] = {name: float(value) for name, value in config.to_dict().items()}
        self.tag = compute_retriever_tag(kind, self.settings, index.language)
        self._threads = resolve_thread_count(threads)

    @property
    def fingerprint(self) -> str:
        return compute_content_hash([self.index.fingerprint, self.settings])

    def search(self, queries: Queries, k: int = 100) -> Run:
        """Return the exact top `k` for each query, among the documents that share a term with it."""
        check_k(k)
        matches = self.index.match(queries)
        with progress.show_progress_bar("Searching", len(queries), "queries") as advance:
            return self.search_matches(list(queries), matches, k, advance)

    def search_matches(
        self, query_ids: Sequence[str], matches: Matches, k: int, advance: progress.ProgressCallback
    ) -> Run:
        """Search for queries that are already analysed into `matches`, reporting progress to `advance`."""
        search_range = self._create_search_function(matches, min(k, len(self.index)))
        batch_size = min(_MAX_BATCH_SIZE, len(query_ids) // (4 * self._threads) + 1)

        def search_batch(start: int) -> Hits:
            hit_counts, tie_ranks, scores = search_range(start, start + batch_size)
            advance(len(hit_counts))
            return hit_counts, self.index.id_order[tie_ranks], scores

        # A single query runs on this thread. With no queries, one empty batch supplies the dtypes.
        starts = range(0, len(query_ids), batch_size)
        batches = map_parallel(search_batch, starts, self._threads) if len(query_ids) > 1 else [search_batch(0)]
        hit_counts, rows, scores = map(np.concatenate, zip(*batches, strict=True))
        return Run(query_ids, compute_offsets(hit_counts), rows, scores, self.index.doc_ids, self.tag)

    @abstractmethod
    def _create_search_function(self, matches: Matches, k: int) -> Callable[[int, int], Hits]:
        """Return a function of `(start, stop)` that finds the top `k` for that range of the queries in `matches`."""
