"""Converts predicted word importance to an integer weight for each posting."""

from collections.abc import Sequence

import numpy as np

from lcerank.retrieval.arrays import concatenate_on_disk
from lcerank.retrieval.hdct.passages import NO_TERM, Passage
from lcerank.retrieval.lexical.postings import Postings

_WEIGHT_SCALE = 10
WEIGHT_DTYPE = np.uint16

_CHUNK_SIZE = 1 << 22


def aggregate_weights(
    passages: Sequence[Passage], importance: Sequence[np.ndarray], decay: bool
) -> tuple[np.ndarray, ...]:
    """Return the term, the row and the weight of each posting of the documents in `passages`.

    A term's weight in a passage is `round(_WEIGHT_SCALE * sqrt(y))`, for the maximum `importance` y of its words. A
    document's weight is the sum over its passages. With `decay`, each is divided by the passage's number.
    """
    rows, passage_numbers, word_counts = np.array(
        [(passage.row, passage.number, len(passage.terms)) for passage in passages]
    ).T
    terms = np.concatenate([passage.terms for passage in passages])
    passage_indices = np.arange(len(passages)).repeat(word_counts)
    weights = np.rint(_WEIGHT_SCALE * np.sqrt(np.concatenate(importance).clip(0)))[terms != NO_TERM]
    keys, key_indices = np.unique((terms << 32 | passage_indices)[terms != NO_TERM], return_inverse=True)
    max_weights = np.zeros(len(keys))
    np.maximum.at(max_weights, key_indices, weights)
    terms, passage_indices = keys >> 32, keys & 0xFFFFFFFF
    keys, key_indices = np.unique(terms << 32 | rows[passage_indices], return_inverse=True)
    sums = np.rint(np.bincount(key_indices, max_weights / passage_numbers[passage_indices] if decay else max_weights))
    return keys >> 32, keys & 0xFFFFFFFF, sums.clip(max=np.iinfo(WEIGHT_DTYPE).max).astype(WEIGHT_DTYPE)


def find_postings(terms: np.ndarray, rows: np.ndarray, postings: Postings) -> np.ndarray:
    """Return the index in `postings` of each (term, row) pair, by a vectorised binary search."""
    low, high = postings.offsets[terms], postings.offsets[terms + 1] - 1
    while (low < high).any():
        middle = (low + high) // 2
        is_after_middle = (postings.docs[middle] < rows) & (low < high)
        low, high = np.where(is_after_middle, middle + 1, low), np.where(is_after_middle, high, middle)
    return low


def reweight_postings(postings: Postings, weights: np.ndarray, count_multiplier: int) -> Postings:
    """Return `postings` with counts of `weights + count_multiplier * counts`. A minimum of 1 keeps every term."""
    chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(weights), _CHUNK_SIZE)]
    mixed_chunks = (weights[chunk] + count_multiplier * postings.counts[chunk].astype(np.int64) for chunk in chunks)
    counts = concatenate_on_disk((values.clip(1, np.iinfo(WEIGHT_DTYPE).max) for values in mixed_chunks), WEIGHT_DTYPE)
    lengths = np.zeros(len(postings.lengths))
    for chunk in chunks:
        lengths += np.bincount(postings.docs[chunk], counts[chunk], len(lengths))
    return Postings.from_arrays(postings.terms, postings.offsets, postings.docs, counts, lengths.astype(np.uint32))
