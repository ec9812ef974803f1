"""Each adapter applies a fitted depth and blend only when `first_stage` matches the fitted first stage."""

import pytest

from lcerank.reranking.policy import UNRECORDED_FIRST_STAGE, Policy


def rank_with_langchain(reranker, query, documents, **settings):
    from langchain_core.documents import Document

    from lcerank.integrations.langchain import LceCompressor

    inputs = [Document(document["text"], metadata=document) for document in documents]
    return [
        result.page_content for result in LceCompressor(model=reranker, **settings).compress_documents(inputs, query)
    ]


def rank_with_llama_index(reranker, query, documents, **settings):
    from llama_index.core.schema import NodeWithScore, TextNode

    from lcerank.integrations.llama_index import LcePostprocessor

    nodes = [NodeWithScore(node=TextNode(text=row["text"], metadata=row), score=row["score"]) for row in documents]
    return [
        node.text for node in LcePostprocessor(model=reranker, **settings).postprocess_nodes(nodes, query_str=query)
    ]


def rank_with_haystack(reranker, query, documents, **settings):
    from haystack import Document

    from lcerank.integrations.haystack import LceRanker

    ranker = LceRanker.from_dict(LceRanker(reranker.name, **settings).to_dict())
    ranker._reranker = reranker
    inputs = [Document(content=row["text"], meta=row, score=row["score"]) for row in documents]
    return [result.content for result in ranker.run(query, inputs)["documents"]]


def rank_with_pyterrier(reranker, query, documents, **settings):
    pytest.importorskip("pyterrier")
    import pandas as pd

    from lcerank.integrations.pyterrier import LceTransformer

    frame = pd.DataFrame(documents).assign(qid="q", query=query, docno=list("abcd"))
    return LceTransformer(reranker, **settings)(frame)["text"].tolist()


@pytest.mark.parametrize("rank", [rank_with_langchain, rank_with_llama_index, rank_with_haystack, rank_with_pyterrier])
@pytest.mark.parametrize("fitted_tag", ["bm25", UNRECORDED_FIRST_STAGE])
def test_adapter_applies_policy_only_when_first_stage_is_passed(example, reranker, monkeypatch, rank, fitted_tag):
    monkeypatch.setattr(reranker, "policy", Policy(depth=1, blend=0.5, first_stage=fitted_tag))
    documents = [document | {"score": 9.0 - index} for index, document in enumerate(example.documents)]

    with pytest.warns(UserWarning, match=f"first_stage='{fitted_tag}'"):
        assert rank(reranker, example.query, documents) == example.texts
    assert rank(reranker, example.query, documents, first_stage="bm25") == [document["text"] for document in documents]
