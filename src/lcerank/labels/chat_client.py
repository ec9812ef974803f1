"""A client for OpenAI-compatible chat endpoints, with retries and an on-disk response cache."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import httpx2

from lcerank.errors import InputError
from lcerank.http_client import HttpClient, TransientError, is_transient_status, parse_http_url, read_api_key
from lcerank.parallel import map_parallel
from lcerank.storage.cache import get_cache_directory
from lcerank.storage.hashing import compute_content_hash

_CONCURRENT_REQUESTS = 8
# Content filters and length limits reject single prompts with these statuses, but so does an invalid model name.
_REJECTED_STATUSES = 400, 413, 422
_MAX_CONSECUTIVE_REJECTIONS = 20


class ChatClient:
    """Sends prompts to `model_name` at `url`. Responses are cached on arrival, so a repeated job resends no prompt.

    `key_variable` is the environment variable with the API key. Messages call the endpoint `flag`, the option that
    supplied `url`, and never quote `url`, which can contain a secret.
    """

    def __init__(self, url: str, model_name: str, key_variable: str, flag: str) -> None:
        if not (base_url := parse_http_url(url)):
            raise InputError(
                f"{flag} must be a URL such as http://localhost:8000/v1. For a local model, use {flag}-model."
            )
        path = base_url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._url = base_url.copy_with(path=path)
        self._model_name, self._key_variable, self._flag = model_name, key_variable, flag
        key = read_api_key(key_variable)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        if key and "api-version" in base_url.params:  # Azure's versioned API reads keys from its own header.
            headers["api-key"] = key
        self._client = HttpClient(f"the {flag} endpoint", headers)
        self._cache_directory = get_cache_directory() / f"chat-{compute_content_hash([str(self._url), model_name])}"
        self._cache_directory.mkdir(exist_ok=True)
        self._cache_directory.touch()  # The cache evicts by modification time.
        self._consecutive_rejections = 0

    def close(self) -> None:
        self._client.close()

    def complete_prompts(self, instruction: str, prompts: Sequence[str]) -> list[str]:
        """Return the response to each prompt under the system message `instruction`, or "" if it was rejected."""
        unique_prompts = list(dict.fromkeys(prompts))
        responses = map_parallel(partial(self._complete_prompt, instruction), unique_prompts, _CONCURRENT_REQUESTS)
        return list(map(dict(zip(unique_prompts, responses, strict=True)).__getitem__, prompts))

    def _complete_prompt(self, instruction: str, prompt: str) -> str:
        cache_path = self._cache_directory / f"{compute_content_hash([instruction, prompt])}.json"
        content = None
        with suppress(FileNotFoundError, ValueError):  # An interrupted write leaves invalid JSON.
            content = json.loads(cache_path.read_bytes())
        if content is None:
            messages = [{"role": "system", "content": instruction}, {"role": "user", "content": prompt}]
            try:
                response = self._client.call_with_retries(partial(self._post_messages, messages))
            except TransientError as error:
                raise InputError(f"{error} Check its URL, then run again: the responses so far are cached.") from None
            if response.status_code in _REJECTED_STATUSES:
                self._consecutive_rejections += 1
                if self._consecutive_rejections < _MAX_CONSECUTIVE_REJECTIONS:
                    return ""
            content = self._read_content(response)
            cache_path.write_text(json.dumps(content), encoding="ascii")
        self._consecutive_rejections = 0
        return content

    def _post_messages(self, messages: list[dict[str, str]]) -> httpx2.Response:
        response = self._client.post(self._url, json={"model": self._model_name, "messages": messages})
        if is_transient_status(response.status_code):
            raise TransientError(self._describe_status(response), response.headers.get("Retry-After", ""))
        return response

    def _read_content(self, response: httpx2.Response) -> str:
        """Return the message in `response` without its reasoning trace. A filtered completion has no content."""
        if response.status_code in (401, 403):
            raise InputError(f"{self._describe_status(response)} Set {self._key_variable} to its key.")
        if not response.is_success:
            raise InputError(f"{self._describe_status(response)} Check its URL and {self._flag}-model.")
        try:
            content = response.json()["choices"][0].get("message", {}).get("content") or ""
            return content.rpartition("</think>")[2].strip()
        except ValueError, LookupError, TypeError, AttributeError:
            raise InputError(f"The {self._flag} response is not a chat completion. Pass a URL ending in /v1.") from None

    def _describe_status(self, response: httpx2.Response) -> str:
        return f"The {self._flag} endpoint responded with {response.status_code} {response.reason_phrase}."
