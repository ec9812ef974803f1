"""The FastAPI application: routes, error handlers and middleware."""

from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from lcerank.config.server import ServerConfig
from lcerank.serving.access import PUBLIC_PATHS, AccessPolicy
from lcerank.serving.browser_routes import create_page_router
from lcerank.serving.metrics import Metrics
from lcerank.serving.middleware import RequestMiddleware
from lcerank.serving.rerank_routes import create_rerank_router
from lcerank.serving.responses import Error, RequestError
from lcerank.serving.search_route import create_search_router
from lcerank.serving.service import ScoringService
from lcerank.version import __version__
from lcerank.workflows.pipeline import Pipeline

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "Rejected. After 429, retry after the seconds in Retry-After."}
}


def create_app(
    service: ScoringService,
    pipeline: Pipeline | None,
    access_policy: AccessPolicy,
    config: ServerConfig,
    metrics: Metrics,
) -> FastAPI:
    app = FastAPI(title="lcerank", version=__version__, docs_url=None, redoc_url=None, responses=_ERROR_RESPONSES)
    # This only documents the key in the schema. The middleware enforces it.
    security = [Depends(HTTPBearer(auto_error=False))] if access_policy.key else []
    app.include_router(create_rerank_router(service, config), dependencies=security)
    if pipeline:
        app.include_router(create_search_router(service, pipeline), dependencies=security)
    app.include_router(_create_monitoring_router(service, metrics, security))
    app.include_router(create_page_router(config, has_search=pipeline is not None, needs_key=bool(access_policy.key)))
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    app.add_exception_handler(HTTPException, _handle_http_error)
    route_paths = PUBLIC_PATHS | app.openapi()["paths"].keys()
    app.add_middleware(
        RequestMiddleware, route_paths=route_paths, access_policy=access_policy, config=config, metrics=metrics
    )
    return app


def _create_monitoring_router(service: ScoringService, metrics: Metrics, security: list[Any]) -> APIRouter:
    router = APIRouter()

    @router.get("/health", summary="Liveness probe")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/ready", summary="Readiness probe: 503 until the model is warm", responses={503: {"model": Error}})
    async def get_readiness() -> dict[str, str]:
        if not service.is_ready:
            raise RequestError(503, "The model is warming up.", {"Retry-After": "1"})
        return {"status": "ready"}

    @router.get("/metrics", summary="Prometheus metrics", response_class=Response, dependencies=security)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _handle_validation_error(_: Request, error: Any) -> Response:
    error.__traceback__ = error.__cause__ = error.__context__ = None  # These reference cycles would retain the body.
    first_error = error.errors()[0]
    location = first_error["loc"][1:]
    field_name = next((part for part in reversed(location[:2]) if isinstance(part, str)), "The body")
    subscripts = "".join(f"[{part}]" for part in location if isinstance(part, int))
    message = first_error["msg"].removeprefix("Value error, ")  # pydantic adds it to a validator's message.
    return RequestError(422, f"{field_name}{subscripts}: {message}. See /docs.").to_response()


async def _handle_http_error(request: Request, error: Any) -> Response:
    is_search_disabled = error.status_code == 404 and request.scope["path"] == "/search"
    remedy = "To search, serve the output of fit, or pass --index" if is_search_disabled else "See /docs"
    return RequestError(error.status_code, f"{error.detail}. {remedy}.", error.headers).to_response()
