"""BM25, as in Lucene."""

from collections.abc import Callable

import numpy as np

from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.config import BM25Config
from lcerank.retrieval.lexical.postings import Matches
from lcerank.retrieval.lexical.retriever import Hits, LexicalRetriever
from lcerank.retrieval.lexical.topk import search_top_k


class BM25(LexicalRetriever):
    """`k1` controls term frequency saturation, and `b` the strength of document length normalisation."""

    def __init__(
        self,
        index: InvertedIndex,
        k1: float = BM25Config.k1,
        b: float = BM25Config.b,
        threads: int | None = None,
        *,
        kind: str = "bm25",
    ) -> None:
        super().__init__(index, kind, BM25Config(k1=k1, b=b), threads)
        self.k1, self.b = k1, b
        lengths = index.postings.lengths
        norms = k1 * (1 - b + b * lengths / (lengths.mean() or 1))
        # The minimum is too small to change a score, and avoids 0 / 0 for an absent term when k1 is 0.
        self._norms = np.maximum(norms, 1e-30).astype(np.float32)
        self._min_norm = float(self._norms.min())

    def _create_search_function(self, matches: Matches, k: int) -> Callable[[int, int], Hits]:
        postings = self.index.postings
        index_arrays = postings, self._norms, self._min_norm, self.index.tie_ranks
        term_offsets, terms, query_term_counts, _ = matches
        document_frequencies = postings.offsets[terms + 1] - postings.offsets[terms]
        idf = np.log1p((len(self.index) - document_frequencies + 0.5) / (document_frequencies + 0.5))
        weights = (query_term_counts * idf).astype(np.float32)
        return lambda start, stop: search_top_k(*index_arrays, term_offsets[start : stop + 1], terms, weights, k)
