"""Scoring of one request: its documents are deduplicated, truncated and counted, and then queued."""

import asyncio
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lcerank.reranking.early_exit import Scores
from lcerank.reranking.reranker import Document, Reranker
from lcerank.serving.metrics import Metrics
from lcerank.serving.queue import BatchQueue
from lcerank.serving.responses import RequestError

_TOKENIZE_BATCH_SIZE = 32  # In documents. Each batch ends by releasing its thread and checking the token limit.


class TruncationOptions(NamedTuple):
    """A client's overrides of the model's truncation. `max_tokens` and `keep_end` apply to each document."""

    max_tokens: int | None = None
    keep_end: bool = False
    is_allowed: bool = True


class ScoredDocuments(NamedTuple):
    logits: Scores  # In the order of the documents.
    token_count: int  # Tokens scored, after deduplication and truncation.

    def get_top_indices(self, top_k: int | None = None) -> list[int]:
        """Return document indices by descending logit, because probabilities saturate. Ties keep their order."""
        return np.argsort(-self.logits, kind="stable").tolist()[:top_k]


_DEFAULT_TRUNCATION = TruncationOptions()


class ScoringService:
    def __init__(self, reranker: Reranker, metrics: Metrics) -> None:
        self.reranker = reranker
        self.is_ready = False
        first_member = reranker.members[0]  # An ensemble's tokens are counted by its first member.
        self.max_length = first_member.input_format.max_length
        self._tokenizer = first_member.pair_tokenizer
        limits = first_member.backend.limits
        self._tokenizer_threads = first_member.backend.threads // limits.worker_count
        self._queue = BatchQueue(reranker.score, limits.worker_count * limits.batch_tokens, metrics)

    def warm_up(self) -> None:
        """Load or compile the kernels by scoring pairs of several lengths."""
        self.reranker.score([("warm", f"{exponent} " + "up " * 8**exponent) for exponent in range(4)])

    async def score_documents(
        self,
        query: str,
        documents: Sequence[Document],
        truncation: TruncationOptions = _DEFAULT_TRUNCATION,
        max_tokens: int | None = None,
    ) -> ScoredDocuments:
        """Score `documents`, which are strings or come from `read_documents`. Over `max_tokens` in total, raise 413."""
        # Duplicates are scored once, so that they tie exactly even if the request spans several batches.
        index_by_content: dict[Hashable, int] = {}
        keys = (document if isinstance(document, str) else tuple(document.items()) for document in documents)
        unique_indices = [index_by_content.setdefault(key, len(index_by_content)) for key in keys]
        unique_documents = list(dict(zip(unique_indices, documents, strict=True)).values())
        token_counts: list[int] = []
        for start in range(0, len(unique_documents), _TOKENIZE_BATCH_SIZE):
            batch = slice(start, start + _TOKENIZE_BATCH_SIZE)
            unique_documents[batch], token_counts[batch] = await asyncio.to_thread(
                self._truncate_and_count, query, unique_documents[batch], truncation
            )
            if max_tokens and sum(token_counts) > max_tokens:
                message = f"The request is over the limit of {max_tokens:,} tokens. Send fewer documents."
                raise RequestError(413, message)
        logits = await self._queue.score_pairs([(query, document) for document in unique_documents], token_counts)
        return ScoredDocuments(logits[unique_indices], sum(token_counts))

    def _truncate_and_count(
        self, query: str, documents: list[Document], truncation: TruncationOptions
    ) -> tuple[list[Document], list[int]]:
        """Return the documents to score, and each pair's token count. The tokens stay in the tokenizer's cache."""
        if not truncation.is_allowed and any(self.reranker.compute_truncation_mask(query, documents)):
            message = f"The query and a document exceed the model's {self.max_length:,} tokens."
            raise RequestError(413, f"{message} Shorten them, or allow truncation.")
        if truncation.max_tokens or truncation.keep_end:
            documents = [
                self._tokenizer.truncate_document(query, str(text), truncation.max_tokens, truncation.keep_end)
                for text in documents
            ]
        texts = [
            document if isinstance(document, str) else self._tokenizer.join_fields(document) for document in documents
        ]
        windows = self._tokenizer.encode_windows([(query, text) for text in texts], self._tokenizer_threads)
        return documents, [sum(map(len, document_windows)) for document_windows in windows]
