from contextlib import closing

import httpx2
import pytest

from lcerank import http_client
from lcerank.errors import InputError
from lcerank.labels.chat_client import ChatClient

PROMPTS = [f"prompt {index}" for index in range(60)]
RESPONSES = [f'Here is one:\n"{prompt}"' for prompt in PROMPTS]


def complete_prompts(url, prompts=PROMPTS, model="model", instruction="Repeat."):
    with closing(ChatClient(url, model, "LCERANK_WRITER_KEY", "--writer")) as client:
        return client.complete_prompts(instruction, prompts)


def test_client_retries_dropped_connections_and_any_server_error(endpoint):
    endpoint.statuses = [408, 429, 507, 529, None, None]

    assert complete_prompts(endpoint.url, PROMPTS[:1]) == RESPONSES[:1]
    assert len(endpoint.requests) == http_client.MAX_ATTEMPTS


def test_client_retries_timeout(endpoint, monkeypatch):
    errors, post = [httpx2.ReadTimeout("timed out")] * 4, httpx2.Client.post

    def post_or_time_out(*arguments, **keywords):
        if errors:
            raise errors.pop()
        return post(*arguments, **keywords)

    monkeypatch.setattr(httpx2.Client, "post", post_or_time_out)

    assert complete_prompts(endpoint.url, PROMPTS[:1]) == RESPONSES[:1]


def test_client_skips_prompts_that_content_filter_rejects_on_every_run(endpoint):
    endpoint.get_status = lambda prompt: 400 if prompt in PROMPTS[::3] else 200
    expected = [response if index % 3 else "" for index, response in enumerate(RESPONSES)]

    assert complete_prompts(endpoint.url) == complete_prompts(endpoint.url) == expected


@pytest.mark.parametrize(("status", "remedy"), [(400, "--writer-model"), (401, "Set LCERANK_WRITER_KEY")])
def test_client_raises_early_when_every_prompt_is_rejected(endpoint, status, remedy):
    endpoint.get_status = lambda _: status

    with pytest.raises(InputError, match=f"{status} .*{remedy}"):
        complete_prompts(endpoint.url, list(map(str, range(300))))
    assert len(endpoint.requests) < 100


def test_client_repeats_no_successful_request_after_failure(endpoint):
    endpoint.get_status = lambda prompt: 503 if prompt == PROMPTS[30] else 200
    with pytest.raises(InputError, match=r"503 .*run again"):
        complete_prompts(endpoint.url)
    endpoint.get_status = lambda _: 200

    assert complete_prompts(endpoint.url) == RESPONSES
    assert len(endpoint.requests) == len(PROMPTS) + http_client.MAX_ATTEMPTS


def test_cache_key_includes_model_and_instruction(endpoint):
    for options in {}, {}, {"model": "other"}, {"instruction": "Other."}:
        complete_prompts(endpoint.url, PROMPTS[:1], **options)

    assert len(endpoint.requests) == 3


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions"])
def test_client_keeps_azure_query_string_and_sends_api_key_header(endpoint, monkeypatch, suffix):
    monkeypatch.setenv("LCERANK_WRITER_KEY", "key")

    complete_prompts(f"{endpoint.url}/deployments/d{suffix}?api-version=2024-10-21", PROMPTS[:1])

    (request,) = endpoint.requests
    assert request.path == "/v1/deployments/d/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == "key"
