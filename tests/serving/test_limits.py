import gc
import json
import logging
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from serving.examples import (
    QUERY,
    REQUEST,
    BlockingReranker,
    compute_expected_ranking,
    get_ranking,
    post_json,
    read_metric,
    read_status,
    send_request,
    start_request,
    wait_until,
)

from lcerank import Server
from lcerank.errors import InputError
from lcerank.serving import admission, json_body

BODY = json.dumps(REQUEST).encode()
MB = 2**20


@pytest.fixture(scope="module")
def limited_server(reranker):
    with Server(reranker, port=0, max_documents=5, max_tokens=600, max_megabytes=1) as server:
        yield server


def wait_for_request_count(server, count):
    wait_until(lambda: read_metric(server, "lcerank_requests_in_progress") == count)


def test_oversized_body_is_rejected_before_upload(limited_server):
    assert read_status(start_request(limited_server, content_length=MB + 1)) == 413
    assert read_status(start_request(limited_server, BODY.ljust(MB))) == 200


def test_chunked_body_is_rejected_over_size_limit(limited_server):
    def post_chunked(size):
        chunks = iter([BODY, b" " * size])
        return send_request(
            limited_server, "POST", "/v2/rerank", content=chunks, headers={"Content-Type": "application/json"}
        )

    assert post_chunked(1000).status_code == 200
    assert "limit of 1 MB" in post_chunked(MB).json()["message"]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v2/rerank", {"documents": ["a"] * 6}, "6 documents are over the limit of 5"),
        ("/rerank", {"texts": ["a"] * 6}, "6 documents are over the limit of 5"),
        ("/v1/rerank", {"documents": ["a " * 400, "b " * 400]}, "limit of 600 tokens"),
    ],
)
def test_document_and_token_limits_reject_before_scoring(limited_server, path, body, message):
    before = read_metric(limited_server, "lcerank_pairs_total")

    response = post_json(limited_server, {"query": QUERY} | body, path)

    assert response.status_code == 413
    assert message in response.json()["message"]
    assert read_metric(limited_server, "lcerank_pairs_total") == before


def test_stalled_uploads_do_not_block_other_requests(reranker):
    with Server(reranker, port=0, max_requests=2, max_megabytes=1) as server, ExitStack() as stack:
        for _ in range(70):
            stack.enter_context(start_request(server, b"{", content_length=MB))
        wait_until(lambda: read_metric(server, "lcerank_upload_bytes") == 70)

        assert post_json(server).status_code == send_request(server, "GET", "/ready").status_code == 200
        assert read_status(start_request(server, BODY.ljust(MB))) == 200


def test_oldest_upload_is_evicted_when_buffers_exceed_budget(limited_server):
    def wait_for_upload_bytes(count):
        wait_until(lambda: read_metric(limited_server, "lcerank_upload_bytes") == count)

    with ExitStack() as stack:
        uploads = []
        for count in range(1, 9):
            uploads.append(stack.enter_context(start_request(limited_server, BODY.ljust(MB - 1), content_length=MB)))
            wait_for_upload_bytes(count * (MB - 1))

        assert post_json(limited_server).status_code == 200
        assert read_status(uploads[0]) == 429
        wait_for_upload_bytes(7 * (MB - 1))
        uploads[1].sendall(b" ")
        assert read_status(uploads[1]) == 200
    wait_for_upload_bytes(0)


def test_large_request_is_rejected_and_small_admitted_when_byte_budget_is_used(reranker):
    model = BlockingReranker(reranker)
    with Server(model, port=0, max_megabytes=1) as server:
        model.unblocked.clear()
        connections = [start_request(server, BODY.ljust(MB)) for _ in range(8)]
        wait_for_request_count(server, 8)
        large_status = read_status(start_request(server, content_length=MB))
        connections.append(start_request(server, BODY))
        wait_for_request_count(server, 9)
        model.unblocked.set()

        assert (large_status, set(map(read_status, connections))) == (429, {200})


@pytest.mark.parametrize(("chunk_size", "chunk_count", "status"), [(1, 13_000, 400), (50, 13_000, 200)])
def test_chunked_body_is_rejected_only_if_chunks_are_many_and_small(limited_server, chunk_size, chunk_count, status):
    chunks = [BODY, *[b" " * chunk_size] * chunk_count, b""]
    headers = b"Host: localhost\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked"
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(limited_server.url).port), timeout=300)

    encoded = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    connection.sendall(b"POST /v2/rerank HTTP/1.1\r\n%s\r\n\r\n%s" % (headers, encoded))

    assert read_status(connection) == status


@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/rerank", "/rerank", "/search"])
def test_body_over_value_limit_is_rejected_without_parsing(server, path, monkeypatch):
    monkeypatch.setattr(json_body, "json", None)

    response = post_json(server, '{"query": "q", "unused": [' + '{"a":{}},' * 100_000 + "0]}", path)

    assert response.status_code == 413
    assert "300,003 JSON values, over the limit of 150,000" in response.json()["message"]


def test_rank_fields_count_towards_value_limit(server):
    body = {"query": QUERY, "documents": [{"0": "a"}] * 3000, "rank_fields": list(map(str, range(100)))}

    assert "selects 300,000 values" in post_json(server, body, "/v1/rerank").json()["message"]


@pytest.mark.parametrize(
    ("documents", "status"), [('["a"]', 200), ('["a", "b", "c", "d", "e", "f"]', 413), ("[1]", 422), ("[", 400)]
)
def test_request_body_is_freed_without_garbage_collection(limited_server, documents, status):
    body = f'{{"query": "q", "padding": "{"x" * (MB // 2)}", "documents": {documents}}}'.encode()
    gc.disable()
    tracemalloc.start()
    try:
        statuses = {read_status(start_request(limited_server, body)) for _ in range(10)}
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()

    assert statuses == {status}
    assert retained_bytes < 3 * MB  # The last request may not be freed yet.


def test_stalled_upload_times_out(limited_server, monkeypatch):
    monkeypatch.setattr(admission, "UPLOAD_TIMEOUT_SECONDS", 0.05)

    assert read_status(start_request(limited_server, BODY[:10], len(BODY))) == 408


def test_unread_response_is_dropped_and_read_response_is_complete(reranker, monkeypatch):
    request = {"query": QUERY, "documents": ["otters " * 2 * MB], "return_documents": True}
    with Server(reranker, port=0) as server:
        (result,) = post_json(server, request, "/v1/rerank").json()["results"]
        monkeypatch.setattr(admission, "DOWNLOAD_STALL_SECONDS", 0.05)
        with start_request(server, json.dumps(request).encode(), path="/v1/rerank") as connection:
            wait_until(lambda: read_metric(server, "lcerank_requests_total", route="/v1/rerank", status="200") == 2)
            received_bytes = len(connection.makefile("rb").read())

    assert result["document"]["text"] == request["documents"][0]
    assert received_bytes < len(request["documents"][0])


def test_overloaded_server_returns_retry_after_and_recovers(reranker):
    model = BlockingReranker(reranker)
    with Server(model, port=0, max_requests=3) as server, ThreadPoolExecutor(3) as clients:
        model.unblocked.clear()
        accepted = [clients.submit(post_json, server) for _ in range(3)]
        wait_for_request_count(server, 3)

        rejected = post_json(server)
        probes = [send_request(server, "GET", path).status_code for path in ("/health", "/ready")]
        model.unblocked.set()

        assert (rejected.status_code, rejected.headers["Retry-After"], probes) == (429, "1", [200, 200])
        assert rejected.json()["error_type"] == "Overloaded"
        for response in [*(future.result() for future in accepted), post_json(server)]:
            assert get_ranking(response.json()["results"])[0] == compute_expected_ranking()[0]
        assert read_metric(server, "lcerank_requests_total", route="/v2/rerank", status="429") == 1


def test_disconnect_drops_queued_pairs(reranker):
    model = BlockingReranker(reranker)
    documents = [f"{number} " + "word " * 200 for number in range(300)]
    with Server(model, port=0) as server:
        model.unblocked.clear()
        with start_request(server, json.dumps(REQUEST | {"documents": documents}).encode()):
            wait_until(lambda: read_metric(server, "lcerank_queued_tokens"))
        wait_for_request_count(server, 0)
        model.unblocked.set()

        assert post_json(server).status_code == 200
        assert read_metric(server, "lcerank_pairs_total") < 100
        assert read_metric(server, "lcerank_dropped_pairs_total") > 200
        assert read_metric(server, "lcerank_requests_total", status="499") == 1


def test_server_is_healthy_during_warm_up_and_ready_after(reranker):
    model = BlockingReranker(reranker)
    model.unblocked.clear()
    server = Server(model, port=0)
    startup_thread = threading.Thread(target=server.__enter__)
    startup_thread.start()
    wait_until(lambda: hasattr(server, "url"))

    before = [send_request(server, "GET", path).status_code for path in ("/health", "/ready")]
    model.unblocked.set()
    startup_thread.join()
    after = send_request(server, "GET", "/ready").status_code
    server.__exit__()

    assert (before, after) == ([200, 503], 200)


def test_shutdown_rejects_new_requests_and_completes_admitted(reranker):
    def is_closed():
        try:
            return not send_request(server, "GET", "/ready")
        except httpx2.TransportError:
            return True

    model = BlockingReranker(reranker)
    with ThreadPoolExecutor(2) as executor:
        with Server(model, port=0) as server:
            model.unblocked.clear()
            accepted = executor.submit(post_json, server)
            wait_for_request_count(server, 1)
            executor.submit(lambda: (wait_until(is_closed), model.unblocked.set()))

        assert model.unblocked.is_set()
        assert get_ranking(accepted.result().json()["results"])[0] == compute_expected_ranking()[0]


def test_logs_and_metrics_omit_request_text_when_model_fails(reranker, caplog, capfd):
    secret = "hunter" + "2"

    class FailingReranker(BlockingReranker):
        def score(self, pairs):
            if pairs[0][0] == secret:
                raise KeyError(pairs)
            return super().score(pairs)

    caplog.set_level(logging.INFO)
    caplog.set_level(logging.WARNING, "httpx2")
    caplog.handler.setLevel(logging.INFO)
    with Server(FailingReranker(reranker), port=0) as server:
        statuses = [
            post_json(server, {"query": QUERY, "documents": [secret]}, f"/v2/rerank?q={secret}").status_code,
            post_json(server, {"query": [secret]}).status_code,
            send_request(server, "GET", f"/{secret}").status_code,
            post_json(server, {"query": secret, "documents": [secret]}).status_code,
        ]
        metrics = send_request(server, "GET", "/metrics").text

    assert statuses == [200, 422, 404, 500]
    assert "/v2/rerank failed with KeyError" in caplog.text
    assert secret not in caplog.text + "".join(capfd.readouterr()) + metrics


def test_server_raises_input_error_on_used_port_or_invalid_setting(limited_server, reranker):
    with (
        pytest.raises(InputError, match="Use another port"),
        Server(reranker, port=httpx2.URL(limited_server.url).port),
    ):
        pass
    with pytest.raises(InputError, match=r"`max_requests` must be .*; got 0"):
        Server(reranker, max_requests=0)
    with pytest.raises(InputError, match="`depth` is not a model setting"):
        Server("some/model", depth=5)
