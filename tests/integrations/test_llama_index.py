import asyncio

import pytest
from llama_index.core import MockEmbedding, VectorStoreIndex
from llama_index.core.llms import MockLLM
from llama_index.core.schema import NodeWithScore, TextNode

from lcerank.errors import InputError
from lcerank.integrations.llama_index import LcePostprocessor


def build_nodes(example):
    return [
        TextNode(text=document["text"], metadata={"title": document["title"], "page": 7})
        for document in example.documents
    ]


def test_query_engine_uses_top_nodes_with_transformers_scores(example, reranker):
    index = VectorStoreIndex(build_nodes(example), embed_model=MockEmbedding(embed_dim=8))
    postprocessor = LcePostprocessor(model=reranker, top_n=2)

    response = index.as_query_engine(MockLLM(), similarity_top_k=4, node_postprocessors=[postprocessor]).query(
        example.query
    )

    assert [node.text for node in response.source_nodes] == example.texts[:2]
    assert [node.score for node in response.source_nodes] == pytest.approx(example.probabilities[:2], abs=1e-4)


def test_postprocessor_passes_scores_to_policy_without_mutating_nodes(example, passthrough_reranker):
    retrieved = [NodeWithScore(node=node, score=-index) for index, node in enumerate(build_nodes(example))]

    results = asyncio.run(
        LcePostprocessor(model=passthrough_reranker).apostprocess_nodes(retrieved, query_str=example.query)
    )

    assert [node.node_id for node in results] == [node.node_id for node in retrieved]
    assert [node.score for node in retrieved] == [0, -1, -2, -3]


def test_postprocessor_raises_on_missing_query_or_unknown_setting(reranker):
    with pytest.raises(InputError, match="requires a query"):
        LcePostprocessor(model=reranker).postprocess_nodes([])
    with pytest.raises(ValueError, match="top_k"):
        LcePostprocessor(model=reranker, top_k=3)
