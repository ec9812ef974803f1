"""Exact top-k search for sums of `weight * count / (count + norm)`.

Documents are scored one window at a time, by all queries of a batch while the window is in the CPU cache. A query's
rare terms are summed from their postings. Its common terms have dense columns, which are read only for documents that
can exceed the current k-th best score. Their contribution is bounded by their weights (MaxScore) or, if that prunes too
little, by an 8-bit sum computed from the counts. Otherwise the columns are added to the whole window. Every path sums a
score in the same order, so pruning leaves it bit-identical.

Scores are non-negative float32, so their bit patterns have the same order. A hit is one int64: the score bits in the
high half and the tie rank in the low half. Inner loops cast indices to uint64 to skip Numba's check for negative
indices.
"""

import numpy as np
from numba import njit, uint64
from numpy import ndarray

from lcerank.jit import compile_kernel
from lcerank.retrieval.lexical.postings import Postings

_WINDOW_SIZE = 1 << 15  # A window's scores, norms and most used columns fit in a core's L2 cache.
_SLOT_MASK = _WINDOW_SIZE - 1
_BLOCK_SIZE = 128
_MAX_BOUND = 127  # A bound has seven bits, so that adding to it cannot carry into the next document's.
_BYTE_BROADCAST = 0x0101010101010101


def search_top_k(
    postings: Postings,
    norms: ndarray,
    min_norm: float,
    tie_ranks: ndarray,
    term_offsets: ndarray,
    terms: ndarray,
    weights: ndarray,
    k: int,
) -> tuple[ndarray, ndarray, ndarray]:
    """Return each query's hit count, then all hits' tie ranks and scores, best first. The higher rank wins a tie.

    Query `q` is `terms[term_offsets[q] : term_offsets[q + 1]]`. `weights` and `norms` are positive float32, and no norm
    is below `min_norm`.
    """
    terms, weights = terms[term_offsets[0] : term_offsets[-1]], weights[term_offsets[0] : term_offsets[-1]]
    hits = np.zeros((len(term_offsets) - 1, k), np.int64)
    index_arrays = postings.docs, postings.counts, postings.columns, norms, tie_ranks
    batch = (
        term_offsets - term_offsets[0],
        postings.offsets[terms],
        postings.offsets[terms + 1],
        postings.column_of[terms],
    )
    scores, bounds = np.zeros(_WINDOW_SIZE, np.float32), np.zeros(_WINDOW_SIZE, np.uint8)
    slots, marked_words = np.empty(_WINDOW_SIZE + 1, np.int32), np.empty(_WINDOW_SIZE // 8 + 1, np.int32)
    scratch = scores, scores.view(np.int32), bounds, bounds.view(np.uint64), slots, marked_words
    _search_batch(index_arrays, min_norm, batch, weights, scratch, _BLOCK_SIZE, hits)
    hit_counts, ranks, score_bits = unpack_heaps(hits)
    return hit_counts, ranks, score_bits.view(np.float32)


def unpack_heaps(hits: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Sort `hits`, one heap per query, and return the hit counts, then all tie ranks and score bits, best first."""
    hits.sort(axis=1)
    is_hit = hits[:, ::-1] > 0
    hits = hits[:, ::-1][is_hit]
    return is_hit.sum(axis=1), hits & 0xFFFFFFFF, (hits >> 32).astype(np.int32)


@compile_kernel
def _search_batch(
    index_arrays: tuple, min_norm: float, batch: tuple, weights: ndarray, scratch: tuple, block_size: int, hits: ndarray
) -> None:
    """Fill `hits`. `block_size` is an argument because a constant-length loop would be unrolled, not vectorised."""
    docs, counts, columns, norms, tie_ranks = index_arrays
    term_offsets, cursors, ends, column_of = batch
    scores, score_bits, bounds, bound_words, slots, marked_words = scratch
    max_saturations, increments = (1 / (1 + min_norm), 2 / (2 + min_norm), 1.0), np.empty(3, np.uint8)
    for start in range(0, len(norms), _WINDOW_SIZE):
        size = min(len(norms) - start, _WINDOW_SIZE)
        for query in range(len(hits)):
            first_term, end_term, heap = term_offsets[query], term_offsets[query + 1], hits[query]
            match_count, common_count, common_weight = 0, 0, 0.0
            for term in range(first_term, end_term):
                if column_of[term] >= 0:
                    common_count, common_weight = common_count + 1, common_weight + weights[term]
                    continue
                index, end, weight = cursors[term], ends[term], weights[term]
                while index < end and docs[uint64(index)] < start + size:
                    doc = docs[uint64(index)]
                    score = scores[doc & _SLOT_MASK]
                    scores[doc & _SLOT_MASK] = score + _compute_gain(weight, counts[uint64(index)], norms[doc])
                    slots[uint64(match_count)] = doc & _SLOT_MASK
                    match_count += score == 0
                    index += 1
                cursors[term] = index

            # The threshold is lowered by more than float32's accumulated rounding error.
            threshold = np.int32(heap[0] >> 32).view(np.float32) * (1 - (end_term - first_term) * 2.0**-22)
            slot_count = size
            if threshold >= 2 * common_weight or (threshold > common_weight and 64 * match_count < size):
                slot_count = _prune_candidates(
                    scores, score_bits, slots, match_count, np.float32(threshold - common_weight), bounds, np.float32(0)
                )
            elif threshold > 0 and 2 * common_count < _MAX_BOUND:
                bound_unit = common_weight / (_MAX_BOUND - common_count)
                bounds[:] = 0
                for term in range(first_term, end_term):
                    if column_of[term] >= 0:
                        for level in range(len(increments)):
                            increments[level] = int(weights[term] / bound_unit * max_saturations[level]) + 1
                        _add_bounds(bounds, columns[column_of[term], start : start + size], increments)
                slot_count = _prune_candidates(
                    scores, score_bits, slots, match_count, np.float32(threshold), bounds, np.float32(bound_unit)
                )
                if threshold <= common_weight:
                    slot_count = _append_unscored(
                        score_bits, slots, slot_count, bounds, bound_words, marked_words, int(threshold / bound_unit)
                    )

            is_exhaustive = 8 * slot_count >= size
            for term in range(first_term, end_term):
                if column_of[term] >= 0:
                    column, weight = uint64(column_of[term]), weights[term]
                    for index in range(0 if is_exhaustive else slot_count):
                        doc = uint64(start + slots[index])
                        scores[slots[index] & _SLOT_MASK] += _compute_gain(weight, columns[column, doc], norms[doc])
                    for offset in range(size if is_exhaustive else 0):
                        doc = uint64(start + offset)
                        scores[offset] += _compute_gain(weight, columns[column, doc], norms[doc])

            if is_exhaustive:
                slot_count = _select_candidates(score_bits, size, block_size, marked_words, heap, slots)
            for index in range(slot_count):
                slot = slots[index] & _SLOT_MASK
                hit = np.int64(score_bits[slot]) << 32
                score_bits[slot] = 0
                if hit | 0xFFFFFFFF > heap[0]:
                    push_hit(heap, hit | tie_ranks[uint64(start + slot)])
            for offset in range(size if is_exhaustive else 0):
                score_bits[offset] = 0


@njit(error_model="numpy")
def _add_bounds(bounds: ndarray, column: ndarray, increments: ndarray) -> None:
    """Add to `bounds` the increments for counts of 1, 2 and more. Reading them from an array keeps the loop 8-bit."""
    gain_for_one, gain_for_two, gain_for_more = increments[0], increments[1], increments[2]
    for index in range(len(column)):
        count = column[index]
        gain = gain_for_more if count > 2 else gain_for_two
        gain = gain if count > 1 else gain_for_one
        bounds[index] += gain if count > 0 else np.uint8(0)


@njit(error_model="numpy")
def _prune_candidates(
    scores: ndarray,
    score_bits: ndarray,
    slots: ndarray,
    match_count: int,
    min_score: np.float32,
    bounds: ndarray,
    bound_unit: np.float32,
) -> int:
    """Compact `slots` to the documents that can reach `min_score`, zero the other scores, and return the count."""
    slot_count = 0
    for index in range(match_count):
        slot = slots[uint64(slot_count)] = slots[index]
        is_candidate = scores[slot & _SLOT_MASK] + bound_unit * np.float32(bounds[slot & _SLOT_MASK]) >= min_score
        score_bits[slot & _SLOT_MASK] *= is_candidate
        slot_count += is_candidate
    return slot_count


@njit(error_model="numpy")
def _append_unscored(
    score_bits: ndarray,
    slots: ndarray,
    slot_count: int,
    bounds: ndarray,
    bound_words: ndarray,
    marked_words: ndarray,
    threshold: int,
) -> int:
    """Append to `slots` the documents with no rare term whose bound exceeds `threshold`, testing eight per word."""
    addend, marked_count = uint64((_MAX_BOUND - threshold) * _BYTE_BROADCAST), 0
    for word in range(len(bound_words)):
        marked_words[uint64(marked_count)] = word
        marked_count += (bound_words[word] + addend) >> uint64(7) & uint64(_BYTE_BROADCAST) != 0
    for index in range(marked_count):
        for slot in range(uint64(8 * marked_words[index]), uint64(8 * marked_words[index] + 8)):
            slots[uint64(slot_count)] = slot
            slot_count += (bounds[slot] > threshold) & (score_bits[slot] == 0)
    return slot_count


@njit(error_model="numpy")
def _compute_gain(weight: np.float32, count: int, norm: np.float32) -> np.float32:
    return weight * (np.float32(count) / (np.float32(count) + norm))


@njit(error_model="numpy")
def _select_candidates(
    score_bits: ndarray, size: int, block_size: int, maxima: ndarray, heap: ndarray, slots: ndarray
) -> int:
    """Write to `slots` the documents of a fully scored window that may be in the top k, and return their count."""
    block_count = (size + block_size - 1) // block_size
    for block_index in range(block_count):
        maximum = np.int32(0)
        for index in range(uint64(block_index * block_size), uint64(block_index * block_size + block_size)):
            maximum = max(maximum, score_bits[index])
        maxima[block_index] = maximum

    # If k blocks reach a score, so do k documents. Find the highest such score by bisecting on its bits.
    threshold = np.int32(0)
    for bit in range(30, 14, -1):
        trial_threshold, count = np.int32(threshold | 1 << bit), np.int32(0)
        for block_index in range(block_count):
            count = np.int32(count + (maxima[block_index] >= trial_threshold))
        if count >= len(heap):
            threshold = trial_threshold
    threshold = max(max(threshold, np.int32(1)), np.int32(heap[0] >> 32))

    slot_count = 0
    for block_index in range(block_count):
        if maxima[block_index] >= threshold:
            # This scan vectorises, and usually finds one slot.
            first_slot, last_slot = (np.int32(_WINDOW_SIZE), np.int32(0))
            for index in range(uint64(block_index * block_size), uint64(block_index * block_size + block_size)):
                first_slot = min(
                    first_slot, np.int32(index) if score_bits[index] >= threshold else np.int32(_WINDOW_SIZE)
                )
                last_slot = max(last_slot, np.int32(index) if score_bits[index] >= threshold else np.int32(0))
            for index in range(uint64(first_slot), uint64(last_slot + 1)):
                slots[uint64(slot_count)] = index
                slot_count += score_bits[index] >= threshold
    return slot_count


@njit(error_model="numpy")
def push_hit(heap: ndarray, hit: int) -> None:
    """Replace the minimum of `heap` with `hit`, if `hit` is greater."""
    if hit > heap[0]:
        parent, child = 0, 1
        while child < len(heap):
            if child + 1 < len(heap):
                child += heap[uint64(child + 1)] < heap[uint64(child)]
            if heap[uint64(child)] >= hit:
                break
            heap[uint64(parent)] = heap[uint64(child)]
            parent, child = child, 2 * child + 1
        heap[uint64(parent)] = hit
