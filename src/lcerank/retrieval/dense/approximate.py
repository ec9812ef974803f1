"""Approximate top-k search: faiss selects candidates, which are rescored with the float32 vectors."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lcerank import progress
from lcerank.errors import require_extra
from lcerank.parallel import map_parallel
from lcerank.retrieval.dense.exact import pack_hits, select_top_k
from lcerank.retrieval.lexical.retriever import Hits
from lcerank.storage.artifacts import read_manifest, write_artifact
from lcerank.storage.cache import get_or_create_entry

with require_extra("faiss"):
    import faiss

_KIND, _VERSION, _FILE_NAME = "faiss", 1, "index.faiss"
_SAMPLES_PER_LIST = 40
_MIN_PROBES, _LISTS_PER_PROBE = 64, 16
_EXTRA_CANDIDATES = 20  # 8-bit quantisation may move a true top-k document below rank k.
_ADD_BATCH_SIZE = 1 << 16


class ApproximateSearch:
    """An IVF index of 8-bit vectors, memory-mapped from the cache. A query scans the lists of its nearest centroids."""

    def __init__(self, vectors: np.ndarray, tie_ranks: np.ndarray, key: str, threads: int) -> None:
        self._vectors, self._tie_ranks, self._threads = vectors, tie_ranks, threads
        self._index = get_or_create_entry(_KIND, key, self._write_index, _read_index)
        self._index.nprobe = max(_MIN_PROBES, self._index.nlist // _LISTS_PER_PROBE)

    def search_top_k(self, queries: np.ndarray, k: int) -> Hits:
        def search_shard(query_shard: np.ndarray) -> np.ndarray:
            faiss.omp_set_num_threads(1)
            _, rows = self._index.search(query_shard, k + _EXTRA_CANDIDATES)
            pairs = zip(rows, query_shard, strict=True)
            scores = np.stack([np.einsum("rd,d->r", self._vectors[query_rows], query) for query_rows, query in pairs])
            return pack_hits(scores, self._tie_ranks[rows]) * (rows >= 0)

        query_shards = np.array_split(queries, min(self._threads, len(queries)))
        return select_top_k(np.concatenate(map_parallel(search_shard, query_shards, self._threads)), k)

    def _write_index(self, directory: Path) -> None:
        row_count, dimension = self._vectors.shape
        list_count = max(min(round(2 * math.sqrt(row_count)), row_count // _SAMPLES_PER_LIST), 1)
        index: Any = faiss.index_factory(dimension, f"IVF{list_count},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.min_points_per_centroid = 1
        faiss.omp_set_num_threads(self._threads)
        sample_size = min(list_count * _SAMPLES_PER_LIST, row_count)
        sampled_rows = np.random.default_rng(0).choice(row_count, sample_size, replace=False)
        with progress.show_progress_bar("Clustering vectors", row_count, "documents") as advance:
            index.train(self._vectors[np.sort(sampled_rows)])
            for start in range(0, row_count, _ADD_BATCH_SIZE):
                index.add(block := self._vectors[start : start + _ADD_BATCH_SIZE])
                advance(len(block))
        with write_artifact(directory, _KIND, _VERSION, {}) as staging_directory:
            faiss.write_index(index, str(staging_directory / _FILE_NAME))


def _read_index(directory: Path) -> Any:
    read_manifest(directory, _KIND, _VERSION)
    return faiss.read_index(str(directory / _FILE_NAME), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY)
