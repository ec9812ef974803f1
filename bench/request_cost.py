"""The cost of expensive requests within the server's limits, relative to prose, against a server on loopback.

    python -m bench.request_cost

Each case is compared with prose of the same size, on the same route, in the same number of documents. The targets are
at most 10 times the server's CPU time, and under 1 s of added latency for a concurrent small request.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench.serve_clients import ServerClient, start_server
from bench.tables import print_table
from lcerank import Corpus, Index

MAX_CPU_RATIO, MAX_DELAY_SECONDS = 10, 1.0

_SMALL_BODY = json.dumps({"query": "what do otters eat", "documents": ["Otters eat fish.", "Camels store fat."]})
_SENTENCES = "Otters eat fish and crabs. ", "The river floods every spring. ", "A camel stores fat in its hump. "
_MAX_VALUES, _MAX_QUERY_LENGTH = 149_000, 10_000


class Case(NamedTuple):
    name: str
    path: str
    body: dict[str, Any]


def generate_cases(size: int) -> Iterator[Case]:
    """Yield requests whose bodies have at most about `size` bytes."""
    texts = {
        "no spaces": "a" * size,
        "only spaces": " " * size,
        "combining marks": "\u0301" * (size // 2),
        "escaped quotes": '"' * (size // 2),
        "brackets": "[{," * (size // 3),
        "emoji": "\U0001f9a6" * (size // 4),
    }
    for name, text in texts.items():
        yield Case(f"document: {name}", "/v2/rerank", {"documents": [text]})
        yield Case(f"returned document: {name}", "/v1/rerank", {"documents": [text], "return_documents": True})
        yield Case(f"query: {name}", "/v2/rerank", {"query": text, "documents": [f"Otter {i}" for i in range(100)]})
        yield Case(f"left truncation: {name}", "/rerank", {"texts": [text], "truncation_direction": "left"})
        yield Case(f"no truncation: {name}", "/rerank", {"texts": [text], "truncate": False})
        yield Case(f"search: {name}", "/search", {"query": text[: _MAX_QUERY_LENGTH - 6] + " otter"})
        yield Case(
            f"100 documents: {name}", "/v2/rerank", {"documents": [text[: len(text) // 100 - i] for i in range(100)]}
        )
    values = {
        "nested objects over the limit": [{"a": {}}] * (size // 9),
        "nested objects": [{"a": {}}] * (_MAX_VALUES // 3),
        "keys": dict.fromkeys(map(str, range(_MAX_VALUES)), 0),
        "floats": [1.2345678901234567e-300] * _MAX_VALUES,
        "long integers": [10**99] * min(size // 101, _MAX_VALUES),
    }
    for name, value in values.items():
        document = {"text": "Otters eat fish.", "metadata": {"vector": value}}
        yield Case(f"unused field: {name}", "/v2/rerank", {"documents": ["Otters eat fish."], "unused": value})
        yield Case(f"returned object: {name}", "/v1/rerank", {"documents": [document], "return_documents": True})
        yield Case(f"search: {name}", "/search", value if isinstance(value, dict) else {"unused": value})
    yield Case("text as lists", "/v1/rerank", {"documents": [{"text": [i] * 4_900} for i in range(30)]})
    fields = list(map(str, range(100)))
    documents = [dict.fromkeys(fields, i) for i in range(1_400)]
    yield Case("100 fields", "/v1/rerank", {"documents": [{"text": f"Otter {d['0']}"} | d for d in documents]})
    yield Case("100 rank_fields", "/v1/rerank", {"documents": documents, "rank_fields": fields})


def encode_body(body: dict[str, Any]) -> bytes:
    return json.dumps({"query": "what do otters eat"} | body, ensure_ascii=False, separators=(",", ":")).encode()


def build_prose_body(case: Case, size: int, generator: random.Random) -> bytes:
    """Return a body of about `size` bytes with the options and the document count of `case`."""

    def write_prose(length: int) -> str:
        return ("".join(generator.choices(_SENTENCES, k=200)) * (length // 5_000 + 1))[:length]

    if case.path == "/search":
        return encode_body({"query": write_prose(min(size, _MAX_QUERY_LENGTH))}).ljust(size)
    key = "texts" if "texts" in case.body else "documents"
    count = len(case.body[key])
    options = {name: value for name, value in case.body.items() if isinstance(value, bool) or value == "left"}
    return encode_body(options | {key: [write_prose(size // count) for _ in range(count)]})


def measure_cpu_seconds(server: ServerClient, body: bytes, path: str) -> tuple[float, int]:
    """Return the server's CPU time for one request, and the response's status."""
    before = server.get_cpu_seconds()
    status = server.send_request(body, path).status
    return server.get_cpu_seconds() - before, status


def measure_small_latency(server: ServerClient, body: bytes, path: str) -> float:
    """Return the highest latency of small requests, sent one after another while `body` is in progress."""
    with ThreadPoolExecutor(1) as executor:
        request, latencies = executor.submit(server.send_request, body, path), []
        while not latencies or not request.done():
            latencies.append(server.send_request(_SMALL_BODY.encode()).seconds)
    return max(latencies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="cross-encoder/ms-marco-TinyBERT-L2-v2")
    parser.add_argument("--megabytes", type=float, default=15)
    parser.add_argument("--only", default="", help="run only the cases whose name contains this text")
    options, generator = parser.parse_args(), random.Random(0)
    rows, failure_count = [], 0
    with tempfile.TemporaryDirectory() as directory:
        documents = {str(i): "".join(generator.choices(_SENTENCES, k=10)) for i in range(1_000)}
        index_path = Path(directory, "index")
        Index.build(Corpus.from_documents(documents), output=index_path)
        with start_server([sys.executable, "-m", "lcerank", "serve", options.model, "--index", index_path]) as server:
            server.wait_until_ready("/ready")
            idle_latency = min(server.send_request(_SMALL_BODY.encode()).seconds for _ in range(10))
            for case in generate_cases(int(options.megabytes * 1e6)):
                if options.only not in case.name:
                    continue
                body = encode_body(case.body)
                prose_seconds, _ = measure_cpu_seconds(server, build_prose_body(case, len(body), generator), case.path)
                seconds, status = measure_cpu_seconds(server, body, case.path)
                # CPU time has a resolution of 10 ms.
                ratio, delay = (
                    seconds / max(prose_seconds, 0.01),
                    measure_small_latency(server, body, case.path) - idle_latency,
                )
                failure_count += ratio > MAX_CPU_RATIO or delay >= MAX_DELAY_SECONDS or status >= 500
                figures = [f"{figure:.2f}" for figure in (len(body) / 1e6, seconds, prose_seconds, ratio, delay)]
                rows.append([case.name, case.path, str(status), *figures])
    print_table(["Case", "Route", "Status", "MB", "CPU s", "Prose CPU s", "Ratio", "Delay s"], rows)
    sys.exit(f"{failure_count} of {len(rows)} cases missed a target." if failure_count else 0)


if __name__ == "__main__":
    main()
