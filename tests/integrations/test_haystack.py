import pytest
from haystack import Document, Pipeline
from haystack.components.retrievers import InMemoryBM25Retriever
from haystack.document_stores.in_memory import InMemoryDocumentStore
from models import TINY

from lcerank.integrations.haystack import LceRanker


def test_ranker_matches_transformers_after_yaml_round_trip(example):
    store = InMemoryDocumentStore()
    store.write_documents(
        [Document(content=document["text"], meta={"title": document["title"]}) for document in example.documents]
    )
    pipeline = Pipeline()
    pipeline.add_component("retriever", InMemoryBM25Retriever(store))
    pipeline.add_component("ranker", LceRanker(TINY, top_k=3, precision="fp32"))
    pipeline.connect("retriever", "ranker.documents")

    loaded_pipeline = Pipeline.loads(pipeline.dumps(), allowed_modules=["lcerank.integrations.haystack"])
    results = loaded_pipeline.run({"query": example.query})["ranker"]["documents"]

    assert loaded_pipeline.get_component("ranker").settings == {"precision": "fp32"}
    assert [document.content for document in results] == example.texts[:3]
    assert [document.score for document in results] == pytest.approx(example.probabilities[:3], abs=1e-4)


def test_ranker_prefers_run_top_k_scores_empty_documents_and_copies_inputs(example):
    ranker = LceRanker(TINY, top_k=1)
    inputs = [Document(meta={"kind": "image"}), Document(content=example.texts[0])]

    results = ranker.run(example.query, inputs, top_k=2)["documents"]

    assert [document.id for document in results] == [inputs[1].id, inputs[0].id]
    assert [document.score for document in inputs] == [None, None]
    assert ranker.run(example.query, []) == {"documents": []}
