"""The dense retriever: an embedding model, the corpus vectors, and exact or approximate search over them."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lcerank import progress
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Queries, Run
from lcerank.data.ragged import compute_offsets
from lcerank.errors import InputError
from lcerank.nn.embedder import Embedder
from lcerank.retrieval.dense.config import DenseConfig
from lcerank.retrieval.dense.exact import ExactSearch
from lcerank.retrieval.dense.stored_vectors import CorpusVectors
from lcerank.retrieval.dense.vectors import encode_corpus
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.retriever import check_k, sanitize_queries
from lcerank.retrieval.spec import SavedIndex
from lcerank.retrieval.tags import compute_retriever_tag
from lcerank.storage.hashing import compute_content_hash

_QUERY_BATCH_SIZE = 1024


class DenseRetriever:
    """Scores documents by the model's similarity function.

    The vectors come from `saved_index` if the model produces them, and otherwise from the cache or by encoding the
    corpus. With `require_same_model`, a model that no longer produces the saved vectors is an error.
    """

    def __init__(
        self,
        index: InvertedIndex,
        config: DenseConfig,
        runtime: RuntimeConfig,
        saved_index: SavedIndex | None = None,
        require_same_model: bool = False,
    ) -> None:
        self.index = index
        self._embedder = embedder = Embedder(
            config.dense_model, config.dense_precision, runtime.device, runtime.threads
        )
        model_path, modules = Path(config.dense_model), embedder.modules
        self.settings = {name: getattr(config, name) for name in DenseConfig.get_setting_names()} | {
            "dense_model": str(model_path.resolve()) if model_path.is_dir() else config.dense_model,
            "query_prefix": modules.query_prefix if config.query_prefix is None else config.query_prefix,
            "document_prefix": modules.document_prefix if config.document_prefix is None else config.document_prefix,
        }
        self.tag = compute_retriever_tag("dense", self.settings, index.language)
        prefers_faiss = len(index) > embedder.backend.limits.max_exact_search_documents
        uses_faiss = config.dense_search == "faiss" or (config.dense_search == "auto" and prefers_faiss)
        if uses_faiss:  # Imported before the corpus is encoded, so that a missing package fails early.
            from lcerank.retrieval.dense.approximate import ApproximateSearch

        self.vectors = vectors = self._load_or_encode_corpus(config, saved_index, require_same_model)
        self.fingerprint = compute_content_hash(
            [vectors.key, config.dense_precision, self.settings["query_prefix"], uses_faiss]
        )
        self._searcher = (
            ApproximateSearch(vectors.array, index.tie_ranks, vectors.key, embedder.backend.threads)
            if uses_faiss
            else ExactSearch(vectors.array, index.tie_ranks, embedder.backend)
        )

    def search(self, queries: Queries, k: int = 100) -> Run:
        check_k(k)
        texts, batches = sanitize_queries(queries), [(np.empty(0, int),) * 3]
        with progress.show_progress_bar("Searching", len(texts), "queries") as advance:
            for start in range(0, len(texts), _QUERY_BATCH_SIZE):
                vectors = self._encode_texts(self.settings["query_prefix"], texts[start : start + _QUERY_BATCH_SIZE])
                hit_counts, tie_ranks, scores = self._searcher.search_top_k(vectors, min(k, len(self.index)))
                batches.append((hit_counts, self.index.id_order[tie_ranks], scores))
                advance(len(hit_counts))
        hit_counts, rows, scores = map(np.concatenate, zip(*batches, strict=True))
        return Run(list(queries), compute_offsets(hit_counts), rows, scores, self.index.doc_ids, self.tag)

    def save(self, directory: Path) -> dict[str, Any]:
        """Write the retriever's files into the index `directory`, and return the entries for its manifest."""
        return self.vectors.save(directory)

    def _load_or_encode_corpus(
        self, config: DenseConfig, saved_index: SavedIndex | None, require_same_model: bool
    ) -> CorpusVectors:
        corpus = self.index.corpus
        prefix = self.settings["document_prefix"]
        precision = self._embedder.backend.precision
        encode_documents = partial(self._encode_texts, prefix)
        # The key has the requested precision, not the selected one, so that a CPU reuses a GPU's vectors.
        key = compute_content_hash([corpus.fingerprint, self._embedder.fingerprint, config.dense_precision, prefix])
        saved_vectors = CorpusVectors.load(*saved_index) if saved_index else None
        if saved_vectors and saved_vectors.document_prefix == prefix:
            if saved_vectors.key == key or saved_vectors.matches_encoder(
                lambda rows: encode_documents(corpus.get_texts(rows)), precision, self.index.postings.lengths
            ):
                return saved_vectors
            if require_same_model:
                raise InputError(
                    f"The model {config.dense_model} does not produce the vectors in the saved index: its files have "
                    f"changed. Restore them, or pass --dense-model {shlex.quote(config.dense_model)} to encode the "
                    "corpus again."
                )
        return CorpusVectors(encode_corpus(corpus, encode_documents, key), key, precision, prefix)

    def _encode_texts(self, prefix: str, texts: list[str]) -> np.ndarray:
        """Return vectors whose inner product is the model's similarity."""
        vectors = self._embedder.encode(texts, prefix)
        if self._embedder.modules.cosine:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
