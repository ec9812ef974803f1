"""One model's scores for any number of pairs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from xxhash import xxh3_128

from lcerank.data.ragged import compute_offsets
from lcerank.errors import ModelError
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.exit_heads import ExitCascade
from lcerank.nn.tokenization import DocumentText, PairTokenizer
from lcerank.parallel import prefetch_items
from lcerank.reranking.early_exit import Scores, score_with_early_exit

TextPairs = Sequence[tuple[str, DocumentText]]


class Scorer:
    def __init__(self, checkpoint: Checkpoint, backend: Backend, pair_tokenizer: PairTokenizer | None = None) -> None:
        if not checkpoint.has_head:
            raise ModelError(
                f"{checkpoint.name} has no trained ranking head, so its scores would be random. "
                "Train it with `lcerank fit --model`, or choose a reranker. If it is a reranker with two labels, "
                "name them 'relevant' and 'not_relevant' in id2label of its config.json."
            )
        self.name = checkpoint.name
        self.input_format = checkpoint.input_format
        # The encoder does not keep the float32 weights, so they are hashed now, with a fast hash function.
        self.weights_hash = checkpoint.hash_weights(xxh3_128())
        self.metadata = checkpoint.metadata
        self.backend = backend
        self.pair_tokenizer = pair_tokenizer or PairTokenizer(checkpoint)
        self.encoder = backend.create_encoder(checkpoint.weights)
        # Exit stages count candidates, so they apply only with one window per document.
        self.exits = ExitCascade.read(checkpoint, backend.device) if self.input_format.windows == "first" else None

    def score_pairs(self, pairs: TextPairs) -> Scores:
        return self.score_in_chunks(len(pairs), pairs.__getitem__, lambda _: None)

    def score_in_chunks(
        self, pair_count: int, read_pairs: Callable[[slice], TextPairs], report_progress: Callable[[int], None]
    ) -> Scores:
        """Score `pair_count` pairs in chunks, which bounds memory. The next chunk is tokenised during scoring."""
        if not pair_count:
            return np.empty(0, dtype=np.float32)
        backend = self.backend
        chunk_size = backend.limits.scoring_chunk_size
        chunks = [slice(start, start + chunk_size) for start in range(0, pair_count, chunk_size)]
        scores, window_counts = [], []
        for documents in prefetch_items(
            lambda chunk: self.pair_tokenizer.encode_windows(read_pairs(chunk), backend.threads), chunks
        ):
            scores.append(backend.score_pairs(self.encoder, [window for windows in documents for window in windows]))
            window_counts.append(np.array([len(windows) for windows in documents]))
            report_progress(len(documents))
        window_scores = self._check_finite(torch.cat(scores).cpu().numpy())  # The only GPU synchronisation.
        return np.maximum.reduceat(window_scores, compute_offsets(np.concatenate(window_counts))[:-1])

    def score_adaptively(self, pairs: TextPairs) -> Scores:
        """Score one query's candidates with early exits."""
        assert self.exits
        encoded_pairs = self.pair_tokenizer.encode_pairs(pairs, self.backend.threads)
        return self._check_finite(score_with_early_exit(self.backend, self.encoder, self.exits, encoded_pairs))

    def _check_finite(self, scores: Scores) -> Scores:
        if not np.isfinite(scores).all():
            precision = self.backend.precision
            remedy = "Its weights are corrupt." if precision == "fp32" else "Use precision fp32."
            raise ModelError(f"{self.name} returned a score that is not finite in {precision}. {remedy}")
        return scores
