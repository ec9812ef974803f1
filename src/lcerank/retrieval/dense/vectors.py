"""Encodes a corpus in blocks, sharded across distributed processes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from lcerank import distributed, progress
from lcerank.data import Corpus
from lcerank.retrieval.arrays import concatenate_on_disk, get_or_compute_arrays

_TARGET_BLOCK_COUNT, _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 512, 512, 8192
_BLOCKS_PER_ROUND = 32


def encode_corpus(corpus: Corpus, encode: Callable[[list[str]], np.ndarray], key: str) -> np.ndarray:
    """Return a memory-mapped [documents, dimensions] array. `key` identifies `corpus` and every input of `encode`.

    Each finished block is cached, so an interrupted call resumes. Block boundaries do not depend on the process count,
    so a single process can reuse the blocks of a distributed run.
    """
    block_size = min(max(len(corpus) // _TARGET_BLOCK_COUNT, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    blocks = [range(start, min(start + block_size, len(corpus))) for start in range(0, len(corpus), block_size)]
    process_count = distributed.get_world_size()

    with progress.show_progress_bar("Encoding", len(corpus), "documents") as advance:

        def encode_block(rows: range) -> np.ndarray:
            (vectors,) = get_or_compute_arrays(
                "vectors", [key, rows.start, rows.stop], lambda: [encode(corpus.get_texts(rows))]
            )
            advance(len(rows) * process_count)
            return vectors

        def encode_shard(round_blocks: list[range], shard: slice) -> np.ndarray:
            return np.concatenate([encode_block(rows) for rows in round_blocks[shard]])

        rounds = (blocks[start : start + _BLOCKS_PER_ROUND] for start in range(0, len(blocks), _BLOCKS_PER_ROUND))
        flat_vectors = concatenate_on_disk(
            (distributed.sharded(len(round_blocks), partial(encode_shard, round_blocks)) for round_blocks in rounds),
            np.float32,
        )
    return flat_vectors.reshape(len(corpus), -1)
