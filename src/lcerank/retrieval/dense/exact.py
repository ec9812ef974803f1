"""Exact top-k search by inner product, one block of documents at a time.

A hit is a positive int64 that increases with the score and then with the tie rank. 0 means no hit.
"""

from itertools import pairwise

import numpy as np
import torch

from lcerank.jit import compile_kernel
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.retrieval.lexical.retriever import Hits
from lcerank.retrieval.lexical.topk import push_hit

_MAX_BLOCK_ROWS = 1 << 16


class ExactSearch:
    def __init__(self, vectors: np.ndarray, tie_ranks: np.ndarray, backend: Backend) -> None:
        self._vectors, self._tie_ranks, self._backend = vectors, tie_ranks, backend

    def search_top_k(self, queries: np.ndarray, k: int) -> Hits:
        shard_offsets = np.unique(
            np.linspace(0, len(self._vectors), self._backend.limits.worker_count + 1).astype(int)
        ).tolist()
        heaps = self._backend.map_batches(lambda rows: self._scan_rows(queries, k, *rows), pairwise(shard_offsets))
        return select_top_k(np.concatenate(heaps, axis=1), k)

    def _scan_rows(self, queries: np.ndarray, k: int, first_row: int, end_row: int) -> np.ndarray:
        """Return a heap of hits for each query. Only scores that can enter a heap are copied from the device."""
        device = self._backend.device
        block_size = min(max(self._backend.limits.search_block_size // len(queries), k), _MAX_BLOCK_ROWS)
        heaps, device_queries = np.zeros((len(queries), k), np.int64), copy_to_device(queries, device)
        for start in range(first_row, end_row, block_size):
            scores = device_queries @ copy_to_device(self._vectors[start : min(start + block_size, end_row)], device).T
            if start == first_row:
                thresholds = scores.topk(min(k, scores.shape[1]), sorted=False).values.amin(dim=1)
                thresholds = thresholds if k <= scores.shape[1] else torch.full_like(thresholds, -torch.inf)
            else:
                thresholds = copy_to_device(np.where(heaps[:, 0], _unpack_scores(heaps[:, 0]), -np.inf), device)
            query_indices, rows = (scores >= thresholds[:, None]).nonzero(as_tuple=True)
            hits = pack_hits(scores[query_indices, rows].cpu().numpy(), self._tie_ranks[start + rows.cpu().numpy()])
            _push_hits(heaps, np.ascontiguousarray(query_indices.cpu().numpy()), hits)
        return heaps


def pack_hits(scores: np.ndarray, tie_ranks: np.ndarray) -> np.ndarray:
    bits = (scores + np.float32(0)).view(np.int32)  # Adding 0 converts -0 to 0.
    return (_flip_if_negative(bits).astype(np.int64) + (1 << 31)) << 31 | tie_ranks


def select_top_k(hits: np.ndarray, k: int) -> Hits:
    """Return the top `k` of each row of `hits`."""
    hits = np.sort(hits, axis=1)[:, : -k - 1 : -1]
    valid_hits = hits[hits > 0]
    return (hits > 0).sum(axis=1), valid_hits & (1 << 31) - 1, _unpack_scores(valid_hits)


def _unpack_scores(hits: np.ndarray) -> np.ndarray:
    return _flip_if_negative(((hits >> 31) - (1 << 31)).astype(np.int32)).view(np.float32)


def _flip_if_negative(bits: np.ndarray) -> np.ndarray:
    """Convert a float32's bits to an int32 with the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@compile_kernel
def _push_hits(heaps: np.ndarray, query_indices: np.ndarray, hits: np.ndarray) -> None:
    for index in range(len(hits)):
        push_hit(heaps[query_indices[index]], hits[index])
