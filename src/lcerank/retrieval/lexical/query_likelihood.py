"""Query likelihood with Dirichlet smoothing, as in Indri.

With `prior = mu * cf / |C|`, a term's `log((tf + prior) / (dl + mu))` is `log(1 + tf / prior) + log(prior) -
log(dl + mu)`. Only the first part needs postings, and it is zero for a document that lacks the term.

A score is never positive. Flipping all the bits of a negative float32 gives a positive integer that rises with it, so
hits have the same form as BM25's.
"""

from collections.abc import Callable

import numpy as np
from numba import uint64
from numpy import ndarray

from lcerank.data.ragged import compute_segment_ids
from lcerank.jit import compile_kernel
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.config import QueryLikelihoodConfig
from lcerank.retrieval.lexical.postings import Matches
from lcerank.retrieval.lexical.retriever import Hits, LexicalRetriever
from lcerank.retrieval.lexical.topk import push_hit, unpack_heaps

_UNKNOWN_TERM_FREQUENCY = 0.5  # Indri's count for a term that the corpus lacks.
_WINDOW_SIZE = 1 << 15  # A window's sums fit in a core's L2 cache.
_GAIN_TABLE_SIZE = 16  # Smaller counts look up their gain, which avoids a logarithm per posting.


class QueryLikelihood(LexicalRetriever):
    """`mu` is the Dirichlet prior: the number of corpus-distributed words added to each document."""

    def __init__(self, index: InvertedIndex, mu: float = QueryLikelihoodConfig.mu, threads: int | None = None) -> None:
        super().__init__(index, "ql", QueryLikelihoodConfig(mu=mu), threads)
        self.mu = mu
        lengths = index.postings.lengths
        self._prior_per_count = mu / (int(lengths.sum(dtype=np.int64)) or 1)
        self._log_lengths = np.log(lengths + np.float64(mu))

    def _create_search_function(self, matches: Matches, k: int) -> Callable[[int, int], Hits]:
        postings = self.index.postings
        term_offsets, terms, query_term_counts, unknown_counts = matches
        priors = self._prior_per_count * postings.get_collection_frequencies(terms)
        query_indices = compute_segment_ids(term_offsets)
        query_lengths = np.bincount(query_indices, query_term_counts, len(unknown_counts)) + unknown_counts.astype(
            np.float64
        )
        constants = unknown_counts * np.log(self._prior_per_count * _UNKNOWN_TERM_FREQUENCY)
        constants += np.bincount(query_indices, query_term_counts * np.log(priors), len(unknown_counts))
        index_arrays = postings.docs, postings.counts, self._log_lengths, self.index.tie_ranks
        # The kernel advances the cursors in place. Batches use disjoint slices, so threads do not conflict.
        term_arrays = postings.offsets[terms], postings.offsets[terms + 1], query_term_counts, priors

        def search_batch(start: int, stop: int) -> Hits:
            queries = term_offsets[start : stop + 1], query_lengths[start:stop], constants[start:stop]
            hits = np.zeros((len(queries[1]), k), np.int64)
            _search_batch(index_arrays, queries, term_arrays, hits)
            hit_counts, ranks, score_bits = unpack_heaps(hits)
            return hit_counts, ranks, (~score_bits).view(np.float32)

        return search_batch


@compile_kernel
def _search_batch(index_arrays: tuple, queries: tuple, term_arrays: tuple, hits: ndarray) -> None:
    docs, counts, log_lengths, tie_ranks = index_arrays
    term_offsets, query_lengths, constants = queries
    cursors, ends, query_term_counts, priors = term_arrays
    sums, slots = np.zeros(_WINDOW_SIZE), np.empty(_WINDOW_SIZE + 1, np.int32)
    for query in range(len(hits)):
        start, stop, heap = term_offsets[query], term_offsets[query + 1], hits[query]
        size, constant = query_lengths[query], constants[query]
        gains = np.empty((stop - start, _GAIN_TABLE_SIZE))
        for term in range(start, stop):
            for count in range(_GAIN_TABLE_SIZE):
                gains[term - start, count] = query_term_counts[term] * np.log1p(count / priors[term])

        for window_start in range(0, len(log_lengths), _WINDOW_SIZE):
            match_count = 0
            for term in range(start, stop):
                position, end, term_gains = cursors[term], ends[term], gains[term - start]
                while position < end and docs[uint64(position)] < window_start + _WINDOW_SIZE:
                    slot, count = uint64(docs[uint64(position)] - window_start), counts[uint64(position)]
                    gain = (
                        term_gains[uint64(count)]
                        if count < _GAIN_TABLE_SIZE
                        else query_term_counts[term] * np.log1p(count / priors[term])
                    )
                    slots[uint64(match_count)] = slot
                    match_count += sums[slot] == 0
                    sums[slot] += gain
                    position += 1
                cursors[term] = position

            for position in range(match_count):
                slot, doc = uint64(slots[position]), uint64(window_start + slots[position])
                score = np.float32(-abs(sums[slot] + constant - size * log_lengths[doc]))
                sums[slot] = 0
                hit = ~np.int64(np.float32(score).view(np.int32)) << 32
                if hit | 0xFFFFFFFF > heap[0]:
                    push_hit(heap, hit | tie_ranks[doc])
