"""A reranker as a Haystack component."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from lcerank.errors import require_extra
from lcerank.integrations.ranking import RetrievedDocument, rank_documents
from lcerank.reranking.reranker import Reranker

with require_extra("haystack"):
    from haystack import Document, component, default_from_dict, default_to_dict


@component
class LceRanker:
    """Returns copies of the `top_k` documents, scored by probability. `settings` are passed to `Reranker.load`.

    The model's depth and blend apply only if `first_stage` is the tag of the first stage that they were fitted for.
    """

    def __init__(
        self,
        model: str | Path,
        top_k: int | None = None,
        use_scores: bool = True,
        first_stage: str | None = None,
        **settings: Any,
    ) -> None:
        self.model, self.top_k, self.use_scores, self.settings = model, top_k, use_scores, settings
        self.first_stage = first_stage
        self._reranker: Reranker | None = None

    def warm_up(self) -> None:
        self._get_reranker()

    @component.output_types(documents=list[Document])
    def run(self, query: str, documents: list[Document], top_k: int | None = None) -> dict[str, list[Document]]:
        retrieved = [RetrievedDocument(document.content, document.meta, document.score) for document in documents]
        top_k = self.top_k if top_k is None else top_k
        hits = rank_documents(self._get_reranker(), query, retrieved, top_k, self.use_scores, self.first_stage)
        return {"documents": [dataclasses.replace(documents[index], score=score) for index, score in hits]}

    def to_dict(self) -> dict[str, Any]:
        model, settings = os.fspath(self.model), self.settings
        if self.first_stage is not None:
            settings = settings | {"first_stage": self.first_stage}
        return default_to_dict(self, model=model, top_k=self.top_k, use_scores=self.use_scores, **settings)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> LceRanker:
        return default_from_dict(cls, data)

    def _get_reranker(self) -> Reranker:
        self._reranker = self._reranker or Reranker.load(self.model, **self.settings)
        return self._reranker
