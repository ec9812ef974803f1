import asyncio
import importlib
import math
import sys

import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from models import TINY

from lcerank.errors import MissingExtraError
from lcerank.integrations.langchain import LceCompressor
from lcerank.reranking.calibration import Calibration
from lcerank.reranking.policy import Policy


def build_documents(example, scores=(None,) * 4):
    pairs = zip(example.documents, scores, strict=True)
    return [
        Document(document["text"], metadata={"title": document["title"], "score": score}) for document, score in pairs
    ]


def test_compressor_returns_copies_with_transformers_scores(example, reranker):
    store = InMemoryVectorStore.from_documents(build_documents(example), DeterministicFakeEmbedding(size=8))
    retrieved = store.as_retriever().invoke(example.query)

    results = LceCompressor(model=reranker, top_n=3).compress_documents(retrieved, example.query)

    assert [document.page_content for document in results] == example.texts[:3]
    assert [document.metadata["relevance_score"] for document in results] == pytest.approx(
        example.probabilities[:3], abs=1e-4
    )
    assert {document.id for document in results} < {document.id for document in retrieved}
    assert not any("relevance_score" in document.metadata for document in retrieved)


def test_compressor_loaded_by_name_handles_concurrent_and_empty_async_calls(example):
    compressor = LceCompressor(model=TINY)

    async def compress_concurrently():
        document_lists = [[], *[build_documents(example)] * 4]
        return await asyncio.gather(
            *(compressor.acompress_documents(inputs, example.query) for inputs in document_lists)
        )

    assert [[document.page_content for document in results] for results in asyncio.run(compress_concurrently())] == [
        [],
        *[example.texts] * 4,
    ]


@pytest.mark.parametrize(
    ("scores", "use_scores", "preserves_order"),
    [
        ((9, 7, 7, 1), True, True),
        ((9, 7, 7, 1), False, False),
        ((0.1, 0.2, 0.3, 0.4), True, False),
        ((0, 0, 0, 0), True, False),
        ((9, None, 7, 1), True, False),
        ((9, math.nan, 7, 1), True, False),
    ],
)
def test_compressor_applies_policy_to_descending_scores_but_not_distances(
    example, passthrough_reranker, scores, use_scores, preserves_order
):
    inputs = build_documents(example, scores)

    results = LceCompressor(model=passthrough_reranker, use_scores=use_scores).compress_documents(inputs, example.query)

    assert [document.page_content for document in results] == (
        [document.page_content for document in inputs] if preserves_order else example.texts
    )


def test_compressor_scores_use_model_calibration(example, reranker, monkeypatch):
    monkeypatch.setattr(reranker, "policy", Policy(calibration=Calibration(slope=0.5, intercept=-3)))

    (result,) = LceCompressor(model=reranker, top_n=1).compress_documents(build_documents(example), example.query)

    assert result.metadata["relevance_score"] == pytest.approx(
        1 / (1 + math.exp(3 - example.logits.max() / 2)), abs=1e-4
    )


def test_import_error_names_extra_when_langchain_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "lcerank.integrations.langchain")
    monkeypatch.setitem(sys.modules, "langchain_core.callbacks", None)

    with pytest.raises(MissingExtraError, match=r"pip install '\.\[langchain\]'"):
        importlib.import_module("lcerank.integrations.langchain")
