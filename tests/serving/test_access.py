import pytest
from serving.examples import KEY, REQUEST, post_json, read_status, send_request, start_request

from lcerank import Server
from lcerank.errors import InputError
from lcerank.serving.access import AccessPolicy

SEARCH = {"query": "otter"}


def test_server_listens_on_loopback_by_default(server):
    assert server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("key", [None, "", " "])
def test_server_rejects_public_address_without_key_before_loading_model(key, monkeypatch, tmp_path):
    if key is not None:
        monkeypatch.setenv("LCERANK_API_KEY", key)

    with pytest.raises(InputError, match=r"set LCERANK_API_KEY\..*--no-key"):
        Server(tmp_path / "no-model", host="0.0.0.0")


def test_access_policy_allows_public_address_with_key_or_no_key_flag(monkeypatch):
    assert not AccessPolicy.from_environment("0.0.0.0", no_key=True).key
    monkeypatch.setenv("LCERANK_API_KEY", KEY + "\n")
    assert (
        AccessPolicy.from_environment("::", no_key=False).key
        == AccessPolicy.from_environment("::", no_key=True).key
        == KEY
    )


@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/rerank", "/rerank", "/search"])
def test_routes_accept_only_valid_bearer_key(keyed_server, path):
    body = SEARCH if path == "/search" else REQUEST
    for authorization in None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", b"Bearer \xe9":
        assert (
            post_json(keyed_server, body, path, authorization and {"Authorization": authorization}).status_code == 401
        )
    assert (
        post_json(keyed_server, body, path, {"Authorization": f"bearer {KEY}", "Host": "reranker"}).status_code == 200
    )


def test_key_is_required_for_metrics_and_info_but_not_probes_or_pages(keyed_server):
    for path in "/health", "/ready", "/", "/docs", "/openapi.json":
        response = send_request(keyed_server, "GET", path)
        assert response.status_code == 200
        assert KEY not in response.text
    for path in "/metrics", "/info":
        assert send_request(keyed_server, "GET", path).status_code == 401


def test_missing_key_is_rejected_before_body_is_read(keyed_server):
    assert read_status(start_request(keyed_server, content_length=1000)) == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Authorization": "Bearer whatever-the-client-insists-on"}, 200),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "site.example:8000", "Origin": "http://site.example:8000"}, 403),  # DNS rebinding.
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),  # A form can send this without a preflight request.
    ],
)
def test_search_rejects_cross_site_requests_without_key(server, headers, status):
    response = post_json(server, SEARCH, "/search", headers)

    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_no_key_flag_allows_any_host_but_rejects_foreign_origin(pipeline):
    with Server(pipeline, port=0, no_key=True) as server:
        assert post_json(server, SEARCH, "/search", {"Host": "reranker:8000"}).status_code == 200
        assert post_json(server, SEARCH, "/search", {"Origin": "https://site.example"}).status_code == 403
