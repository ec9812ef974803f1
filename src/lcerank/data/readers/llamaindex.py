"""LlamaIndex's `EmbeddingQAFinetuneDataset`: one object with `queries`, `corpus` and `relevant_docs`."""

from collections.abc import Iterator, Mapping
from typing import Any

from lcerank.data.readers.columns import ColumnSchema
from lcerank.errors import InputError


def is_llamaindex(record: Mapping[str, Any]) -> bool:
    return all(isinstance(record.get(key), Mapping) for key in ("queries", "corpus", "relevant_docs"))


def flatten_record(record: Mapping[str, Any], schema: ColumnSchema) -> Iterator[dict[str, Any]]:
    """Yield the documents, the queries or the labelled pairs, as `schema.kind` requests."""
    queries, corpus, relevant_ids = record["queries"], record["corpus"], record["relevant_docs"]
    if schema.kind in ("documents", "queries"):
        texts = corpus if schema.kind == "documents" else queries
        yield from ({"id": text_id, "text": text} for text_id, text in texts.items())
        return
    pairs: list[tuple[str, str, int | None]] = [
        (query_id, document_id, 1)
        for query_id, document_ids in relevant_ids.items()
        for document_id in ([document_ids] if isinstance(document_ids, str) else document_ids)
    ]
    if schema.kind != "examples":
        yield from ({"query_id": pair[0], "doc_id": pair[1], "grade": 1} for pair in pairs)
        return
    # An empty grade adds a document to the corpus without labelling it for the row's query.
    labelled_ids = {document_id for _, document_id, _ in pairs}
    pairs += [(pairs[0][0], document_id, None) for document_id in corpus if pairs and document_id not in labelled_ids]
    for query_id, document_id, grade in pairs:
        if query_id not in queries or document_id not in corpus:
            missing = f"{query_id!r}, which queries" if query_id not in queries else f"{document_id!r}, which corpus"
            raise InputError(f"relevant_docs names {missing} does not contain. Add it, or remove the label.")
        query = {"query_id": query_id, "query": queries[query_id]}
        yield query | {"doc_id": document_id, "text": corpus[document_id], "grade": grade}
