"""Batched searches over the `_msearch` route of OpenSearch and Elasticsearch. Partial results are errors."""

import base64
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from lcerank.errors import InputError, LcerankError
from lcerank.http_client import (
    MAX_ATTEMPTS,
    HttpClient,
    TransientError,
    UnreachableError,
    is_transient_status,
    parse_http_url,
    read_api_key,
)
from lcerank.storage.artifacts import StrPath

USER_VARIABLE = "LCERANK_ENGINE_USER"
PASSWORD_VARIABLE = "LCERANK_ENGINE_PASSWORD"
API_KEY_VARIABLE = "LCERANK_ENGINE_API_KEY"

_CREDENTIALS_REMEDY = f"Set {USER_VARIABLE} and {PASSWORD_VARIABLE}, or only {API_KEY_VARIABLE}"
# The response is filtered, instead of sending `_source: false`, because search pipelines read the source of each hit.
_FILTER_PATH = ",".join(
    ["error"]
    + [f"responses.{key}" for key in ("error", "status", "timed_out", "_shards", "_clusters")]
    + [f"responses.hits.hits.{key}" for key in ("_id", "_score", "fields")]
)

JsonObject = dict[str, Any]


class EngineError(LcerankError):
    """The search engine is unreachable, rejects a search, or returns partial results."""


def validate_url(url: str) -> str:
    """Return `url` without a trailing slash. Errors do not quote it, because it can contain a secret."""
    if any(delimiter in url for delimiter in "@?#"):
        raise InputError(
            f"The engine's URL contains a user, a password or parameters. Pass only its address. {_CREDENTIALS_REMEDY}."
        )
    if not parse_http_url(url):
        raise InputError("The engine's URL is not an http or https address. Pass one such as http://localhost:9200.")
    return url.rstrip("/")


class EngineConnection:
    """Searches `index_name` at `url`, with credentials from the environment."""

    def __init__(self, url: str, index_name: str, ca_file: StrPath | None) -> None:
        self._url, self._index_name = url, index_name
        headers = {"Content-Type": "application/x-ndjson"}
        if authorization := _build_authorization_header():
            headers["Authorization"] = authorization
        self._client = HttpClient(url, headers, None if ca_file is None else os.fspath(ca_file))

    def close(self) -> None:
        self._client.close()

    def search(self, bodies: Mapping[str, JsonObject]) -> dict[str, list[JsonObject]]:
        """Return the hits of each search in `bodies`, by query id. A retry resends only the searches that failed."""
        hits: dict[str, list[JsonObject]] = {}

        def send_pending_searches() -> None:
            pending = {query_id: body for query_id, body in bodies.items() if query_id not in hits}
            errors = []
            for query_id, response in zip(pending, self._post_batch(list(pending.values())), strict=True):
                if error := self._find_error(query_id, response):
                    errors.append(error)
                else:
                    hits[query_id] = response.get("hits", {}).get("hits", [])  # filter_path omits an empty list.
            if errors:
                raise min(errors, key=lambda error: isinstance(error, TransientError))

        try:
            if bodies:
                self._client.call_with_retries(send_pending_searches)
        except UnreachableError as error:
            remedy = "Check the address, http or https, and --engine-ca if the certificate is a private one."
            raise EngineError(f"{error} {remedy}") from None
        except TransientError as error:
            raise EngineError(f"{error} All {MAX_ATTEMPTS} attempts failed. Check the cluster's health.") from None
        return hits

    def _post_batch(self, bodies: list[JsonObject]) -> list[JsonObject]:
        response = self._client.post(
            f"{self._url}/{quote(self._index_name, safe=',*:')}/_msearch?filter_path={_FILTER_PATH}",
            content="".join(f"{{}}\n{json.dumps(body)}\n" for body in bodies),
        )
        try:
            content = dict(response.json())
        except ValueError, TypeError:
            content = {}
        if not response.is_success:
            retry_after = response.headers.get("Retry-After", "")
            raise self._create_status_error(response.status_code, content, "a batch", retry_after)
        if len(content.get("responses", ())) != len(bodies):
            raise EngineError(f"{self._url} did not return an OpenSearch or Elasticsearch response. Check the address.")
        return content["responses"]

    def _find_error(self, query_id: str, response: JsonObject) -> Exception | None:
        if "error" in response:
            return self._create_status_error(response.get("status", 400), response, f"query {query_id!r}")
        shards, clusters = response["_shards"], response.get("_clusters", {})
        if response.get("timed_out"):
            cause = "the search timed out"
        elif shards["failed"] or shards["successful"] < shards["total"]:
            cause = f"{shards['successful']} of {shards['total']} shards succeeded"
            if failures := shards.get("failures"):
                cause += f" ({_format_reason(failures[0].get('reason'))})"
        elif any(clusters.get(state) for state in ("skipped", "partial", "failed")):
            cause = "a remote cluster was skipped or failed"
        elif not shards["total"]:
            return EngineError(f"{self._url} has no index that matches {self._index_name!r}. Check its name.")
        else:
            return None
        return TransientError(f"{self._url} returned partial results for query {query_id!r}: {cause}.")

    def _create_status_error(self, status: int, content: JsonObject, subject: str, retry_after: str = "") -> Exception:
        message = f"{self._url} responded to {subject} with status {status}"
        if status in (401, 403):  # The engine's reason is omitted because it contains the user name.
            return EngineError(f"{message}. {_CREDENTIALS_REMEDY}, to credentials that may read {self._index_name!r}.")
        message += f" ({_format_reason(content['error'])})." if "error" in content else "."
        if is_transient_status(status):
            return TransientError(message, retry_after)
        return EngineError(f"{message} Check the address, the index {self._index_name!r} and the template.")


def _format_reason(error: Any) -> str:
    """Return the root cause of the engine's `error`, with any credential that it or a proxy echoed redacted."""
    if isinstance(error, Mapping):
        error = (error.get("root_cause") or [error])[0]
        error = error.get("reason") or error.get("type")
    reason = str(error)
    for secret in filter(None, [_build_authorization_header().partition(" ")[2], os.environ.get(PASSWORD_VARIABLE)]):
        reason = reason.replace(secret, "…")
    return " ".join(reason.split())[:300]


def _build_authorization_header() -> str:
    """Return the header's value, which is empty without credentials."""
    user, password = os.environ.get(USER_VARIABLE), os.environ.get(PASSWORD_VARIABLE)
    api_key = read_api_key(API_KEY_VARIABLE)
    if bool(user) != bool(password) or (user and api_key):
        raise InputError(f"{_CREDENTIALS_REMEDY}.")
    if user:
        return "Basic " + base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
    return api_key and f"ApiKey {api_key}"
