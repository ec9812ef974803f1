"""The HTTP client and retry policy for search engines and chat endpoints."""

import os
import ssl
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception_type

from lcerank.errors import InputError
from lcerank.progress import log_message

MAX_ATTEMPTS = 7

_MAX_ATTEMPTS_IF_UNREACHABLE = 3  # An address that has never accepted a connection is probably mistyped.
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60
_TIMEOUT = httpx2.Timeout(120, connect=10)


class TransientError(Exception):
    """A failure that a retry may resolve. `retry_after` is the response's Retry-After header."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.retry_after_seconds = int(retry_after) if retry_after.isdecimal() else 0


class UnreachableError(TransientError):
    """No connection to the server has succeeded yet."""


class HttpClient:
    """A thread-safe client for one server. It follows no redirects, so the credentials in `headers` stay private.

    `server_name` identifies the server in messages. `ca_file` is a PEM file with a private certificate authority.
    """

    def __init__(self, server_name: str, headers: Mapping[str, str], ca_file: str | None = None) -> None:
        self._server_name = server_name
        self._has_connected = False
        self._client = httpx2.Client(headers=headers, verify=_load_ssl_context(ca_file), timeout=_TIMEOUT)

    def close(self) -> None:
        self._client.close()

    def post(self, url: str | httpx2.URL, **request_options: Any) -> httpx2.Response:
        """Send one request. A timeout or a connection failure raises `TransientError`."""
        try:
            response = self._client.post(url, **request_options)
        except httpx2.RequestError as error:
            is_connect_error = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            # Other messages can quote the bytes that were sent or received.
            reason = f"{type(error).__name__}: {error}" if is_connect_error else type(error).__name__
            error_type = UnreachableError if is_connect_error and not self._has_connected else TransientError
            raise error_type(f"No response from {self._server_name} ({reason}).") from None
        self._has_connected = True
        return response

    def call_with_retries[T](self, function: Callable[[], T]) -> T:
        """Call `function` until it raises no `TransientError`, with exponential backoff. Re-raise the last error."""

        def log_retry(state: RetryCallState) -> None:
            # The error is omitted: it can quote a query, and this line can reach a server's log.
            log_message(f"A request to {self._server_name} failed. Retrying in {state.upcoming_sleep:g} s.")

        return Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=_should_stop,
            wait=_compute_backoff,
            before_sleep=log_retry,
            sleep=time.sleep,
            reraise=True,
        )(function)


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def parse_http_url(url: str) -> httpx2.URL | None:
    """Return `url` parsed, or None unless it is an http or https URL with a host."""
    try:
        parsed_url = httpx2.URL(url)
    except httpx2.InvalidURL:
        return None
    return parsed_url if parsed_url.scheme in ("http", "https") and parsed_url.host else None


def read_api_key(variable_name: str) -> str:
    """Return the environment variable `variable_name`, validated for use in a header. Errors omit its value."""
    key = os.environ.get(variable_name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable_name} contains a line break or a non-ASCII character. Set it to the key only.")
    return key


def _get_error(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _should_stop(state: RetryCallState) -> bool:
    is_unreachable = isinstance(_get_error(state), UnreachableError)
    return state.attempt_number >= (_MAX_ATTEMPTS_IF_UNREACHABLE if is_unreachable else MAX_ATTEMPTS)


def _compute_backoff(state: RetryCallState) -> float:
    backoff = _INITIAL_BACKOFF_SECONDS * 2 ** (state.attempt_number - 1)
    return min(max(backoff, _get_error(state).retry_after_seconds), _MAX_BACKOFF_SECONDS)


@cache  # Loading the certificates takes longer than a search.
def _load_ssl_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return httpx2.create_ssl_context() if ca_file is None else ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise InputError(f"{ca_file} is missing or contains no certificate. Pass the CA as a PEM file.") from None
