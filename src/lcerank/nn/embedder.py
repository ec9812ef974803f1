"""Embeddings from a sentence-transformers model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lcerank.errors import ModelError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.checkpoint import Checkpoint, load_checkpoint, translate_read_errors
from lcerank.nn.sentence_modules import SentenceModules
from lcerank.nn.text_encoding import truncate_to_scan_limit
from lcerank.nn.tokenization import PairTokenizer
from lcerank.parallel import prefetch_items
from lcerank.storage.hashing import compute_content_hash


class EmbeddingTokenizer:
    """Tokenises single texts as the sentence-transformers model with `modules` does."""

    def __init__(self, checkpoint: Checkpoint, modules: SentenceModules, threads: int) -> None:
        self._tokenizer, self._modules, self._threads = PairTokenizer(checkpoint), modules, threads
        self._max_length = checkpoint.input_format.max_length

    def tokenize_texts(self, texts: Sequence[str], prefix: str) -> list[Pair]:
        if self._modules.lower_case:
            texts, prefix = [truncate_to_scan_limit(text, self._max_length).lower() for text in texts], prefix.lower()
        return self._tokenizer.encode_single_texts(texts, self._threads, prefix)

    def count_unpooled_tokens(self, prefix: str) -> int:
        """Return how many leading tokens pooling excludes: none, or the initial special token and `prefix`."""
        if not prefix or self._modules.pools_prefix:
            return 0
        ids, special_ids = (self.tokenize_texts([""], text)[0].query for text in (prefix, ""))
        return len(ids) - int(ids[-1] in special_ids)


class Embedder:
    def __init__(
        self, model: str | Path, precision: str = "auto", device: str = "auto", threads: int | None = None
    ) -> None:
        checkpoint = load_checkpoint(model, per_token_output=True)
        self.name = checkpoint.name
        self.backend = select_backend(checkpoint.config, device, precision, threads)
        with translate_read_errors(model, " for dense retrieval"):
            self.modules = SentenceModules.read(checkpoint, self.backend.device)
        checkpoint = checkpoint.with_input_format(max_length=self.modules.max_length, windows="first")
        self.fingerprint = compute_content_hash([checkpoint.fingerprint, self.modules.fingerprint])
        self._tokenizer = EmbeddingTokenizer(checkpoint, self.modules, self.backend.threads)
        self._encoder = self.backend.create_encoder(checkpoint.weights)

    def encode(self, texts: Sequence[str], prefix: str = "") -> np.ndarray:
        """Return a float32 row for `prefix` plus each text. The next chunk is tokenised while one is encoded."""
        vectors = np.empty((len(texts), self.modules.dimensions), np.float32)
        prefix_length = self._tokenizer.count_unpooled_tokens(prefix)
        chunk_size = self.backend.limits.embedding_chunk_size
        chunks = [slice(start, start + chunk_size) for start in range(0, len(texts), chunk_size)]
        encoded_chunks = prefetch_items(lambda chunk: self._tokenizer.tokenize_texts(texts[chunk], prefix), chunks)
        for chunk, inputs in zip(chunks, encoded_chunks, strict=True):
            vectors[chunk] = self._compute_vectors(inputs, prefix_length)
        if not np.isfinite(vectors).all():
            raise ModelError(f"{self.name} returned a non-finite vector in {self.backend.precision}. Use fp32.")
        return vectors

    def _compute_vectors(self, inputs: list[Pair], prefix_length: int) -> np.ndarray:
        def encode_batch(indices: list[int]) -> Tensor:
            batch = PackedBatch([inputs[index] for index in indices], self.backend.device)
            states = self._encoder.compute_hidden_states(batch).float()
            return self.modules.compute_vectors(states, batch, prefix_length)

        batches = self.backend.split_batches([len(pair) for pair in inputs])
        vectors = torch.cat(self.backend.map_batches(encode_batch, batches))
        return vectors.cpu().numpy()[np.concatenate(batches).argsort()]
