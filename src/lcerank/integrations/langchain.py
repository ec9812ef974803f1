"""A reranker as a LangChain document compressor."""

from collections.abc import Sequence
from typing import Any, ClassVar

from lcerank.errors import require_extra
from lcerank.integrations.ranking import RerankerSource, RetrievedDocument, load_reranker, rank_documents
from lcerank.reranking.reranker import Reranker

with require_extra("langchain"):
    from langchain_core.callbacks import Callbacks
    from langchain_core.documents import BaseDocumentCompressor, Document
    from pydantic import ConfigDict


class LceCompressor(BaseDocumentCompressor):
    """Returns copies of the `top_n` documents, with their probability as `metadata["relevance_score"]`.

    The first stage's scores are read from `metadata["score"]`, unless `use_scores` is False.
    The model's depth and blend apply only if `first_stage` is the tag of the first stage that they were fitted for.
    """

    model_config: ClassVar[ConfigDict] = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    model: RerankerSource
    top_n: int | None = None
    use_scores: bool = True
    first_stage: str | None = None
    _reranker: Reranker

    def model_post_init(self, context: Any) -> None:
        self._reranker = load_reranker(self.model)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        retrieved = [
            RetrievedDocument(document.page_content, document.metadata, document.metadata.get("score"))
            for document in documents
        ]
        hits = rank_documents(self._reranker, query, retrieved, self.top_n, self.use_scores, self.first_stage)
        return [
            documents[index].model_copy(update={"metadata": documents[index].metadata | {"relevance_score": score}})
            for index, score in hits
        ]
