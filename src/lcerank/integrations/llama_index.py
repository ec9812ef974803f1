"""A reranker as a LlamaIndex node postprocessor."""

from typing import Any

from lcerank.errors import InputError, require_extra
from lcerank.integrations.ranking import RerankerSource, RetrievedDocument, load_reranker, rank_documents
from lcerank.reranking.reranker import Reranker

with require_extra("llama-index"):
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import NodeWithScore, QueryBundle


class LcePostprocessor(BaseNodePostprocessor, extra="forbid"):
    """Returns the `top_n` nodes, with their probability as the score.

    The model's depth and blend apply only if `first_stage` is the tag of the first stage that they were fitted for.
    """

    model: RerankerSource
    top_n: int | None = None
    use_scores: bool = True
    first_stage: str | None = None
    _reranker: Reranker

    def model_post_init(self, context: Any) -> None:
        self._reranker = load_reranker(self.model)

    @classmethod
    def class_name(cls) -> str:
        return cls.__name__

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise InputError("Reranking requires a query. Pass `query_str` or `query_bundle`.")
        retrieved = [RetrievedDocument(node.get_content(), node.metadata, node.score) for node in nodes]
        hits = rank_documents(
            self._reranker, query_bundle.query_str, retrieved, self.top_n, self.use_scores, self.first_stage
        )
        return [NodeWithScore(node=nodes[index].node, score=score) for index, score in hits]
