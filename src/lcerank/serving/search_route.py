"""The route that retrieves and reranks."""

from operator import attrgetter
from typing import Any

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, model_validator

from lcerank.serving.json_body import ParsedBodyRoute
from lcerank.serving.responses import JsonResponse
from lcerank.serving.service import ScoringService
from lcerank.workflows.pipeline import Pipeline, SearchResult

_DEFAULT_K, _MAX_K = 10, 1000


class SearchRequest(BaseModel):
    """An unknown key is rejected, because ignoring one such as "filter" would return the wrong documents."""

    model_config = ConfigDict(extra="forbid")

    query: str = Field(description="The query to search the corpus for.")
    k: int | None = Field(None, ge=1, description=f"The number of results (default: {_DEFAULT_K}; at most {_MAX_K}).")
    return_first_stage: bool | None = Field(None, description="Also return the first stage's top k.")

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_key(cls, body: Any) -> Any:
        """Stop at the first unknown key, whereas pydantic would build an error for each."""
        for key in body if isinstance(body, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key[:60]!r}; the keys are {', '.join(cls.model_fields)}")
        return body


class SearchResponse(BaseModel):
    results: list[SearchResult] = Field(description="In descending order of score.")
    first_stage: list[SearchResult] | None = Field(None, description="Only with return_first_stage.")
    pipeline: str = Field(description="A description of the first stage and the reranker.")


def create_search_router(service: ScoringService, pipeline: Pipeline) -> APIRouter:
    router = APIRouter(route_class=ParsedBodyRoute)

    @router.post("/search", response_model=SearchResponse, summary="Retrieve from the corpus, and rerank")
    async def search(body: SearchRequest) -> JsonResponse:
        k = min(body.k or _DEFAULT_K, _MAX_K)
        # A search engine can be slow, so this avoids asyncio's small executor, which tokenises for every route.
        candidates = await run_in_threadpool(pipeline.retrieve_candidates, body.query, k)
        scored = await service.score_documents(body.query, candidates.documents_to_score)
        rankings = {"results": pipeline.rank_candidates(candidates, scored.logits)}
        if body.return_first_stage:
            rankings["first_stage"] = sorted(rankings["results"], key=attrgetter("first_stage_rank"))
        content = {name: [vars(result) for result in results[:k]] for name, results in rankings.items()}
        return JsonResponse(content | {"pipeline": str(pipeline)})

    return router
