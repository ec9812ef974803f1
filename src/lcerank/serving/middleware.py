"""The middleware that authorises each request, converts exceptions to responses, and records metrics."""

import logging
import time
import traceback
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lcerank.config.server import ServerConfig
from lcerank.errors import InputError, LcerankError
from lcerank.serving.access import AccessPolicy
from lcerank.serving.admission import AdmissionController
from lcerank.serving.metrics import Metrics
from lcerank.serving.responses import RequestError

_logger = logging.getLogger("lcerank.serving")

_CLIENT_CLOSED_REQUEST = 499  # nginx's status code. It appears in metrics and is never sent.


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        route_paths: Collection[str],
        access_policy: AccessPolicy,
        config: ServerConfig,
        metrics: Metrics,
    ) -> None:
        self._app = app
        self._route_paths = route_paths
        self._access_policy = access_policy
        self._admission = AdmissionController(app, config, metrics)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.monotonic(), _CLIENT_CLOSED_REQUEST
        # Label unknown paths "other" to keep user input out of metrics.
        route = scope["path"] if scope["path"] in self._route_paths else "other"

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._dispatch_request(Request(scope, receive), send_and_record_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _convert_exception(error, route).to_response()(scope, receive, send_and_record_status)
        self._metrics.requests.labels(route, status).inc()
        if status == 200:
            self._metrics.latency.labels(route).observe(time.monotonic() - start_time)

    async def _dispatch_request(self, request: Request, send: Send) -> None:
        self._access_policy.authorize_request(request.scope["path"], request.headers)
        if request.method == "POST":
            await self._admission.handle_request(request, send)
        else:
            await self._app(request.scope, request.receive, send)


def _convert_exception(error: Exception, route: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError(422, str(error))
    # The message can quote a query or a document, so only the exception's type and traceback are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("%s failed with %s, at:\n%s", route, type(error).__name__, frames)
    return RequestError(500, str(error) if isinstance(error, LcerankError) else "Internal error. See the server's log.")
