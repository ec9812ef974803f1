"""Admission control: bounds on the requests in progress and on the memory that their bodies use."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Send

from lcerank.config.server import ServerConfig
from lcerank.serving.json_body import JSON_SCOPE_KEY, parse_body
from lcerank.serving.metrics import Metrics
from lcerank.serving.responses import RequestError

UPLOAD_TIMEOUT_SECONDS = 60  # Otherwise a stalled upload would block a shutdown indefinitely.
DOWNLOAD_STALL_SECONDS = 10  # A client that reads nothing of its response for this long is disconnected.

_RESPONSE_CHUNK_BYTES = 1 << 16
_MAX_FULL_SIZE_BODIES = 8  # Uploads and admitted requests may each buffer this many times `max_bytes`.
_MAX_RETRY_AFTER_SECONDS = 30


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)


class AdmissionController:
    """Admits a request once its body is complete, so a slow or stalled upload cannot cause another to be rejected."""

    def __init__(self, app: ASGIApp, config: ServerConfig, metrics: Metrics) -> None:
        self._app = app
        self._config = config
        self._byte_budget = _MAX_FULL_SIZE_BODIES * config.max_bytes
        self._uploads: dict[_Upload, None] = {}  # An ordered set, oldest first.
        self._buffered_bytes = 0
        self._admitted_sizes: list[int] = []
        self._last_latency_seconds = 0.0
        metrics.requests_in_progress.set_function(self._admitted_sizes.__len__)
        metrics.upload_bytes.set_function(lambda: self._buffered_bytes)

    async def handle_request(self, request: Request, send: Send) -> None:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise RequestError(415, "Send JSON, with the header 'Content-Type: application/json'.")
        self._check_capacity(int(request.headers.get("content-length", 0)))  # Before any of the body is read.
        body = await self._read_body(request)
        self._check_capacity(len(body))
        self._admitted_sizes.append(len(body))
        try:
            start_time = time.monotonic()
            await self._run_until_disconnect(request, body, send)
            self._last_latency_seconds = time.monotonic() - start_time
        finally:
            self._admitted_sizes.remove(len(body))

    def _check_body_size(self, body_bytes: int) -> None:
        if body_bytes > self._config.max_bytes:
            message = f"The body is over the limit of {self._config.max_megabytes:,} MB. Send fewer documents."
            raise RequestError(413, message)

    def _check_capacity(self, body_bytes: int) -> None:
        """Raise unless a body of `body_bytes` can be admitted. The byte budget limits only large bodies."""
        self._check_body_size(body_bytes)
        is_large = body_bytes > self._byte_budget / self._config.max_requests
        is_over_budget = is_large and sum(self._admitted_sizes) + body_bytes > self._byte_budget
        if is_over_budget or len(self._admitted_sizes) >= self._config.max_requests:
            raise self._create_overload_error()

    def _create_overload_error(self) -> RequestError:
        # When the queue is full, the last request's latency approximates the time in which the queue drains.
        seconds = min(max(math.ceil(self._last_latency_seconds), 1), _MAX_RETRY_AFTER_SECONDS)
        return RequestError(429, f"The server is overloaded. Retry in {seconds} s.", {"Retry-After": str(seconds)})

    async def _read_body(self, request: Request) -> bytes:
        upload = _Upload(asyncio.timeout(UPLOAD_TIMEOUT_SECONDS))
        self._uploads[upload] = None
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if upload not in self._uploads:
                        raise TimeoutError
                    self._check_body_size(len(upload.body) + len(chunk))  # A chunked body has no Content-Length.
                    upload.body += chunk
                    self._buffered_bytes += len(chunk)
                    self._evict_uploads(protected_upload=upload)
            return bytes(upload.body)
        except TimeoutError:
            if upload not in self._uploads:
                raise self._create_overload_error() from None
            message = f"The body did not arrive within {UPLOAD_TIMEOUT_SECONDS} s."
            raise RequestError(408, message, {"Connection": "close"}) from None
        finally:
            self._release_upload(upload)

    def _evict_uploads(self, protected_upload: _Upload) -> None:
        """Abort the oldest uploads, other than `protected_upload`, until the buffered bytes are within the budget."""
        while self._buffered_bytes > self._byte_budget:
            oldest = next(upload for upload in self._uploads if upload.body and upload is not protected_upload)
            self._release_upload(oldest)
            if not oldest.timeout.expired():
                oldest.timeout.reschedule(0)

    def _release_upload(self, upload: _Upload) -> None:
        self._uploads.pop(upload, None)
        self._buffered_bytes -= len(upload.body)
        upload.body.clear()

    async def _run_until_disconnect(self, request: Request, body: bytes, send: Send) -> None:
        async def receive_body() -> Message:
            return {"type": "http.request", "body": body}

        # The scope is copied because uvicorn retains the original for as long as the connection is open.
        scope = {**request.scope, JSON_SCOPE_KEY: parse_body(body, self._config)}
        handler = asyncio.ensure_future(self._app(scope, receive_body, partial(_send_in_chunks, send)))
        disconnect = asyncio.ensure_future(request.receive())  # The only message that can follow the body.
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if handler.done():
                handler.result()
        finally:
            handler.cancel()
            disconnect.cancel()
            del handler, scope  # An exception's traceback references this frame, and the cycle would retain the body.


async def _send_in_chunks(send: Send, message: Message) -> None:
    """Send `message` at the client's pace, so that an unread response still counts as a request in progress.

    A single `send` would copy the whole body into the transport's unbounded buffer and return.
    """
    body = message.get("body", b"")
    if len(body) <= _RESPONSE_CHUNK_BYTES:
        return await send(message)
    try:
        for offset in range(0, len(body), _RESPONSE_CHUNK_BYTES):
            async with asyncio.timeout(DOWNLOAD_STALL_SECONDS):
                await send({**message, "body": body[offset : offset + _RESPONSE_CHUNK_BYTES], "more_body": True})
    except TimeoutError:
        raise ClientDisconnect from None
    await send({**message, "body": b""})
