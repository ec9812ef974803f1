"""JSON responses, and the error that ends a request."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import JSONResponse

_MAX_MESSAGE_LENGTH = 500
_ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        serialized = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        # JavaScript clients send lone surrogates. UTF-8 cannot encode them, and their backslash form is valid JSON.
        return serialized.encode(errors="backslashreplace")


class Error(BaseModel):
    """One message, repeated under the key that each client reads."""

    message: str = Field(description="For Cohere clients.")
    detail: str = Field(description="For Jina and Voyage clients.")
    error: str = Field(description="For text-embeddings-inference clients.")
    error_type: str = Field(description="Validation, Overloaded, Unhealthy or Backend.")


class RequestError(Exception):
    """Ends a request with `status`. The message is sent to the client and is never logged."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def to_response(self) -> JsonResponse:
        content = dict.fromkeys(("message", "detail", "error"), str(self)[:_MAX_MESSAGE_LENGTH])
        content["error_type"] = _ERROR_TYPES.get(self.status, "Validation")
        return JsonResponse(content, self.status, self.headers)
