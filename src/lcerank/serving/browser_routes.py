"""The HTML pages: search results, and the API reference."""

import secrets
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from lcerank.config.server import ServerConfig
from lcerank.workflows.pages import render_template

# No third-party script may run with access to the corpus, which is also why /docs is not Swagger UI.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def create_page_router(config: ServerConfig, has_search: bool, needs_key: bool) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def get_search_page() -> Response:
        return _render_page("search.html", needs_key=needs_key) if has_search else RedirectResponse("docs")

    @router.get("/docs")
    async def get_routes_page(request: Request) -> Response:
        return _render_page("routes.html", api=request.app.openapi(), limits=config, needs_key=needs_key)

    return router


def _render_page(template: str, **context: Any) -> HTMLResponse:
    nonce = secrets.token_urlsafe()
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce=nonce)}
    return HTMLResponse(render_template(template, nonce=nonce, **context), headers=headers)
