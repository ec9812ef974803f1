"""Applies a trained term weighter to the corpus."""

from functools import partial

import numpy as np

from lcerank import distributed, progress
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.checkpoint import Checkpoint
from lcerank.parallel import prefetch_items
from lcerank.retrieval.arrays import get_or_compute_arrays
from lcerank.retrieval.hdct.passages import Passage, PassageReader
from lcerank.retrieval.hdct.task import predict_word_importance
from lcerank.retrieval.hdct.weights import WEIGHT_DTYPE, aggregate_weights, find_postings
from lcerank.retrieval.inverted_index import InvertedIndex

_ROW_BATCH_SIZE, _BLOCK_ROWS = 256, 1024


class TermWeighter:
    """`query_frequencies` is the fraction of queries with each term. `trained_on_titles` sets title words to 1."""

    def __init__(
        self,
        index: InvertedIndex,
        checkpoint: Checkpoint,
        backend: Backend,
        query_frequencies: np.ndarray,
        decay: bool,
        trained_on_titles: bool,
    ) -> None:
        self._index, self._backend = index, backend
        self._reader = PassageReader(index, checkpoint, include_titles=True)
        self._encoder = backend.create_encoder(checkpoint.weights)
        self._query_frequencies, self._decay, self._trained_on_titles = query_frequencies, decay, trained_on_titles

    def compute_weights(self, key: object) -> np.ndarray:
        """Return one weight per posting. Each block is cached under `key`, so an interrupted call resumes."""
        weights = np.zeros(len(self._index.postings.docs), WEIGHT_DTYPE)
        block_starts, process_count = range(0, len(self._index), _BLOCK_ROWS), distributed.get_world_size()
        with progress.show_progress_bar("Weighting terms", len(self._index), "documents") as advance:

            def compute_shard(round_starts: range, shard: slice) -> np.ndarray:
                (start,) = round_starts[shard]
                rows = np.arange(start, min(start + _BLOCK_ROWS, len(self._index)))
                (block,) = get_or_compute_arrays("hdct", [key, self._decay, start], lambda: [self._compute_block(rows)])
                advance(len(rows) * len(round_starts))
                return block

            for round_offset in range(0, len(block_starts), process_count):
                round_starts = block_starts[round_offset : round_offset + process_count]
                packed_weights = distributed.sharded(len(round_starts), partial(compute_shard, round_starts))
                weights[packed_weights >> 16] = packed_weights & 0xFFFF
        return weights

    def _compute_block(self, rows: np.ndarray) -> np.ndarray:
        """Return `posting_index << 16 | weight` for each posting of `rows`."""
        packed_weights = [np.empty(0, np.int64)]
        row_batches = np.array_split(rows, -(-len(rows) // _ROW_BATCH_SIZE))
        for passages in filter(None, prefetch_items(self._reader.read_passages, row_batches)):
            terms, posting_rows, weights = aggregate_weights(passages, self.predict_importance(passages), self._decay)
            packed_weights.append(find_postings(terms, posting_rows, self._index.postings) << 16 | weights)
        return np.concatenate(packed_weights)

    def predict_importance(self, passages: list[Passage]) -> list[np.ndarray]:
        predictions = predict_word_importance(self._encoder, self._backend, passages)
        for passage, importance in zip(passages, predictions, strict=True):
            if self._trained_on_titles:
                importance[passage.token_indices < len(passage.pair.query)] = 1
            # A word such as "what" occurs in queries for any document, so its corpus-wide frequency is subtracted.
            importance -= self._query_frequencies[passage.terms]
        return predictions
