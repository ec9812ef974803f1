"""Shared test data, reference scores and HTTP helpers for the server's tests."""

import json
import socket
import threading
import time
from functools import cache

import httpx2
import torch
from models import TINY, load_reference
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import expit

from lcerank import Reranker

KEY = "a-key-for-tests"
QUERY = "what do otters eat"
TEXTS = ["Camels store fat in their humps.", "Otters eat fish and crabs.", "", "An otter sleeps on its back."]
REQUEST = {"query": QUERY, "documents": TEXTS}
MARKUP = "<img src=x onerror='document.title=1'><script>document.title=1</script><b>otters</b> eat &amp; swim"

_load_reference = cache(load_reference)


def compute_logits(texts, query=QUERY):
    """Return the reference logits from transformers."""
    with torch.no_grad():
        return _load_reference(TINY)[1]([(query, text) for text in texts])[:, 0].numpy()


def compute_expected_ranking(texts=TEXTS):
    """Return the indices by descending score, and their probabilities."""
    scores = compute_logits(texts)
    order = (-scores).argsort(kind="stable")
    return order.tolist(), expit(scores[order]).tolist()


def get_ranking(results):
    return [result["index"] for result in results], [result["relevance_score"] for result in results]


def read_metric(server, name, **labels):
    families = text_string_to_metric_families(send_request(server, "GET", "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def send_request(server, method, path, **options):
    # Plain HTTP uses no certificates, and loading them would cost more than the request.
    return httpx2.request(method, server.url + path, verify=False, timeout=300, **options)


def post_json(server, body=REQUEST, path="/v2/rerank", headers=None):
    """Post `body`, which is serialised if it is a dict."""
    headers = {"Content-Type": "application/json"} | (headers or {})
    content = json.dumps(body) if isinstance(body, dict) else body
    return send_request(server, "POST", path, content=content, headers=headers)


def start_request(server, body=b"", content_length=None, path="/v2/rerank"):
    """Return a socket on which `body` was sent. The request is incomplete if `content_length` exceeds its size."""
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), timeout=300)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {content_length or len(body)}"
    connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    return connection


def read_status(connection):
    with connection:
        return int(connection.recv(100).split()[1])


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


class BlockingReranker(Reranker):
    """Scores as `reranker` does, but only while `unblocked` is set."""

    def __init__(self, reranker):
        super().__init__(*reranker.members)
        self.unblocked = threading.Event()
        self.unblocked.set()

    def score(self, pairs):
        assert self.unblocked.wait(300)
        return super().score(pairs)
