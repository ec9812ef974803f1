"""The rerank routes of Cohere, Jina, Voyage, vLLM and text-embeddings-inference.

Their clients send nulls, unknown fields and oversized numbers, so validation here is lenient.
"""

import asyncio
import math
import uuid
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Discriminator, Field, Tag

from lcerank.config.server import ServerConfig
from lcerank.serving.json_body import ParsedBodyRoute
from lcerank.serving.responses import JsonResponse, RequestError
from lcerank.serving.service import ScoredDocuments, ScoringService, TruncationOptions
from lcerank.version import __version__

_DOCUMENTS_PER_SEARCH_UNIT = 100  # Cohere's definition.
_MAX_REPORTED_FIELDS = 10

_JsonObject = dict[str, Any]


class _DocumentsRequest(BaseModel):
    query: str = Field(description="The query to rank the documents for.")
    model: str | None = Field(None, description="Any name: the server has one model.")
    top_n: int | None = Field(None, ge=0, description="The number of results (default, or 0: all).")
    top_k: int | None = Field(None, ge=0, description="Voyage's name for top_n.")


class V2Request(_DocumentsRequest):
    documents: list[str | None] = Field(fail_fast=True, description="The texts to rank.")
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Truncate each document to this many tokens.")


class V1Request(_DocumentsRequest):
    documents: list[str | _JsonObject | None] = Field(fail_fast=True, description="Texts, or objects with fields.")
    rank_fields: list[Annotated[str, Field(max_length=200)]] | None = Field(
        None, max_length=100, description="The fields of an object to score, in order (default: the model's)."
    )
    return_documents: bool | None = Field(
        None, description="Include each document in its result (default: only if model contains 'jina')."
    )
    truncation: bool | None = Field(None, description="If false, a pair over the maximum length is rejected.")


class TextsRequest(BaseModel):
    query: str = Field(description="The query to rank the texts for.")
    texts: list[str | None] = Field(fail_fast=True, description="The texts to rank.")
    truncate: bool | None = Field(None, description="If false, a pair over the maximum length is rejected.")
    truncation_direction: Literal["right", "Right", "left", "Left"] | None = Field(
        None, description="The side from which a long text is truncated (default: right)."
    )
    raw_scores: bool | None = Field(None, description="Return logits instead of probabilities.")
    return_text: bool | None = Field(None, description="Include each text in its result.")


class Result(BaseModel):
    index: int = Field(description="The document's index in the request, from 0.")
    relevance_score: float = Field(ge=0, le=1, description="The probability that the document is relevant.")
    document: _JsonObject | str | None = Field(None, description="Only with return_documents.")


class Usage(BaseModel):
    total_tokens: int = Field(description="The number of tokens scored.")


class Ranking(BaseModel):
    id: str = Field(description="Unique to this response.")
    results: list[Result] = Field(description="In descending order of score.")
    data: list[Result] | None = Field(None, description="The results under Voyage's key. Absent from /v2/rerank.")
    model: str = Field(description="The name of the served model.")
    usage: Usage
    meta: _JsonObject = Field(description="The API version, usage and any warnings, in Cohere's format.")


class TextResult(BaseModel):
    index: int = Field(description="The text's index in the request, from 0.")
    score: float = Field(description="The probability that the text is relevant or, with raw_scores, the logit.")
    text: str | None = Field(None, description="Only with return_text.")


def _detect_request_format(body: Any) -> str:
    return "texts" if isinstance(body, dict) and body.get("texts") is not None else "documents"


_TextsOrV1Request = Annotated[
    Annotated[TextsRequest, Tag("texts")] | Annotated[V1Request, Tag("documents")],
    Discriminator(_detect_request_format),
]


def create_rerank_router(service: ScoringService, config: ServerConfig) -> APIRouter:
    router, reranker = APIRouter(route_class=ParsedBodyRoute), service.reranker

    def build_ranking(scored: ScoredDocuments, body: _DocumentsRequest, version: str) -> _JsonObject:
        """Extra keys go at the top level, because Elasticsearch rejects an unknown key inside a result."""
        scores = reranker.probabilities(scored.logits).tolist()
        indices = scored.get_top_indices(body.top_n or body.top_k or None)
        return {
            "id": str(uuid.uuid4()),
            "results": [{"index": index, "relevance_score": scores[index]} for index in indices],
            "model": reranker.name,
            "usage": {"total_tokens": scored.token_count},
            "meta": {
                "api_version": {"version": version},
                "tokens": {"input_tokens": scored.token_count},
                # LangChain4j dereferences this without a null check.
                "billed_units": {"search_units": math.ceil(len(scores) / _DOCUMENTS_PER_SEARCH_UNIT)},
            },
        }

    @router.post("/v2/rerank", response_model=Ranking, summary="Rerank with Cohere's v2 API")
    async def rerank_v2(body: V2Request) -> JsonResponse:
        texts, truncation = [text or "" for text in body.documents], TruncationOptions(body.max_tokens_per_doc)
        scored = await service.score_documents(body.query, texts, truncation, config.max_tokens)
        return JsonResponse(build_ranking(scored, body, version="2"))

    @router.post("/v1/rerank", response_model=Ranking, summary="Rerank with the Cohere v1, Jina, Voyage or vLLM API")
    async def rerank_v1(body: V1Request) -> JsonResponse:
        documents = ["" if document is None else document for document in body.documents]
        if (field_count := len(documents) * len(body.rank_fields or ())) > config.max_json_values:
            message = f"rank_fields selects {field_count:,} values, over the limit of {config.max_json_values:,}."
            raise RequestError(413, f"{message} Send fewer documents or fields.")
        contents, ignored_fields = await asyncio.to_thread(reranker.parse_documents, documents, body.rank_fields)
        truncation = TruncationOptions(is_allowed=body.truncation is not False)
        scored = await service.score_documents(body.query, contents, truncation, config.max_tokens)
        ranking = build_ranking(scored, body, version="1")
        if ignored_fields:
            field_names = ", ".join(f"{name:.60}" for name in ignored_fields[:_MAX_REPORTED_FIELDS])
            ranking["meta"]["warnings"] = [
                f"These fields were not scored: {field_names}. To include them, set rank_fields."
            ]
        ranking["data"] = [dict(result) for result in ranking["results"]]
        # Jina returns documents by default and Cohere does not. Only the model name distinguishes their clients.
        if body.return_documents or (body.return_documents is None and "jina" in (body.model or "")[:200].lower()):
            for result, voyage_result in zip(ranking["results"], ranking["data"], strict=True):
                document = documents[result["index"]]
                result["document"] = {"text": document} if isinstance(document, str) else {"text": ""} | document
                if body.return_documents and isinstance(document, str):
                    voyage_result["document"] = document
        return JsonResponse(ranking)

    summary = "Rerank texts with the text-embeddings-inference API, or documents as /v1/rerank does"

    @router.post("/rerank", response_model=list[TextResult] | Ranking, summary=summary)
    async def rerank(body: _TextsOrV1Request) -> JsonResponse:
        if isinstance(body, V1Request):
            return await rerank_v1(body)
        texts = [text or "" for text in body.texts]
        keep_end = body.truncation_direction in ("left", "Left")
        truncation = TruncationOptions(keep_end=keep_end, is_allowed=body.truncate is not False)
        scored = await service.score_documents(body.query, texts, truncation, config.max_tokens)
        scores = (scored.logits if body.raw_scores else reranker.probabilities(scored.logits)).tolist()
        return JsonResponse(
            [
                {"index": index, "score": scores[index]} | ({"text": texts[index]} if body.return_text else {})
                for index in scored.get_top_indices()
            ]
        )

    @router.get("/info", summary="The model and its limits, in the text-embeddings-inference format")
    async def get_info() -> _JsonObject:
        return {
            "model_id": reranker.name,
            "model_dtype": reranker.precision,
            "model_type": {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}},
            "max_input_length": service.max_length,
            "max_client_batch_size": config.max_documents,
            "max_concurrent_requests": config.max_requests,
            "auto_truncate": True,
            "version": __version__,
        }

    return router
