"""Parsing of request bodies at a bounded cost.

Parsing, validation and serialisation take time for each JSON value, and hold the GIL. So the values are counted
first, by vectorised operations whose cost depends only on the body's size.
"""

import json
import math
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from lcerank.config.server import ServerConfig
from lcerank.serving.responses import RequestError

JSON_SCOPE_KEY = "lcerank.json"

_MAX_DEPTH = 100
_MAX_INTEGER_DIGITS = 100  # Converting an integer to or from text takes quadratic time.
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'",[]{}'))


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope[JSON_SCOPE_KEY]


class ParsedBodyRoute(APIRoute):
    """A route that validates the value at `JSON_SCOPE_KEY` in the ASGI scope, instead of parsing the body itself."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            return await handler(_ParsedRequest(request.scope, request.receive))

        return handle_request


def parse_body(body: bytes, config: ServerConfig) -> Any:
    """Return the JSON value in `body`, or raise `RequestError` if it is invalid or exceeds a limit in `config`.

    NaN and infinite numbers become None: Python clients send NaN for a missing value, and JSON cannot return it.
    """
    _check_structure(body, config.max_json_values)
    try:
        text = body.decode("utf-8-sig", "surrogatepass") or "null"
        content = json.loads(text, parse_int=_parse_integer, parse_float=_parse_float, parse_constant=_parse_float)
    except UnicodeDecodeError as error:
        raise RequestError(400, f"The body is not UTF-8: see byte {error.start}.") from None
    except json.JSONDecodeError as error:
        raise RequestError(400, f"The body is not JSON: see character {error.pos}.") from None
    for documents in (content.get("documents"), content.get("texts")) if isinstance(content, dict) else ():
        if isinstance(documents, list) and len(documents) > config.max_documents:
            message = f"{len(documents):,} documents are over the limit of {config.max_documents:,}. Send fewer."
            raise RequestError(413, message)
    return content


def _check_structure(body: bytes, max_values: int) -> None:
    """Check the nesting depth, and the number of array items and object members. An empty container counts as one."""
    # Once escaped backslashes and escaped quotes are removed, each remaining quote opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    symbols = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = symbols == ord('"')
    symbols = symbols[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    is_opening, is_comma = (symbols == ord("[")) | (symbols == ord("{")), symbols == ord(",")
    if (value_count := np.count_nonzero(is_opening | is_comma)) > max_values:
        raise RequestError(
            413,
            f"The body has {value_count:,} JSON values, over the limit of {max_values:,}. "
            "Omit fields that are not scored, such as vectors, or raise --max-json-values.",
        )
    # Any brackets past this prefix are unmatched, and the parser stops at the first of those.
    depth_changes = np.where(is_opening[~is_comma][: 2 * max_values], 1, -1)
    if depth_changes.cumsum().max(initial=0) > _MAX_DEPTH:
        raise RequestError(400, f"The body is nested more than {_MAX_DEPTH} levels deep.")


def _parse_integer(literal: str) -> int:
    if len(literal) > _MAX_INTEGER_DIGITS:
        raise RequestError(400, f"The body has an integer of over {_MAX_INTEGER_DIGITS} digits. Send it as a string.")
    return int(literal)


def _parse_float(literal: str) -> float | None:
    return value if math.isfinite(value := float(literal)) else None
