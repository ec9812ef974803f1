from types import SimpleNamespace

import pytest
from chat_endpoint import MockChatEndpoint

from lcerank import http_client


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """A mock endpoint, with an empty response cache and no backoff between retries."""
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path))
    monkeypatch.setattr(http_client, "time", SimpleNamespace(sleep=lambda _: None))
    with MockChatEndpoint() as endpoint:
        yield endpoint
