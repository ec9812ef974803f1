"""Benchmark the server against the library and Infinity with concurrent clients, then at ten times its capacity.

python -m bench.serve --infinity .venv-infinity/bin/infinity_emb

Infinity needs a separate environment, from bench/requirements-infinity.txt. Texts come from LCERANK_DATA, or are
synthetic without it.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from bench.models import find_model
from bench.processes import Worker
from bench.rerankers import Call
from bench.serve_clients import Response, ServerClient, start_server
from bench.tables import print_table
from bench.workloads import load_collection

LCERANK_SERVER, LIBRARY = "lcerank serve", "The library, in one call"
OVERLOAD_FACTOR = 10
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "int8": 0.05}  # Absolute, on a pair's probability.


def _load_reranker(model_directory: Path, precision: str) -> Any:
    from lcerank import Reranker

    return Reranker.load(model_directory, device="cpu", precision=precision)


def _time_library(reranker: Any, calls: list[Call]) -> tuple[float, np.ndarray]:
    """Score all pairs of `calls` in one library call, its fastest mode. Return the seconds and probabilities."""
    start_time = time.perf_counter()
    logits = reranker.score([(query, text) for query, texts in calls for text in texts])
    return time.perf_counter() - start_time, reranker.probabilities(logits).reshape(len(calls), -1)


def _build_calls(options: argparse.Namespace, count: int) -> list[Call]:
    """Return `count` calls. Each text is prefixed with its call's index, to prevent cache hits."""
    source_calls = load_collection(options.texts, options.synthetic).build_calls(options.documents, count)
    selected_calls = (source_calls[index % len(source_calls)] for index in range(count))
    return [(query, [f"{index} {text}" for text in texts]) for index, (query, texts) in enumerate(selected_calls)]


def _encode_bodies(calls: list[Call]) -> list[bytes]:
    return [json.dumps({"query": query, "documents": texts}).encode() for query, texts in calls]


def _is_correct(response: Response, scores: np.ndarray, tolerance: float) -> bool:
    return response.status == 200 and np.allclose(response.parse_scores(), scores, rtol=0, atol=tolerance)


def _measure_contenders(
    library: Worker, servers: dict[str, ServerClient], rounds: list[list[Call]], client_count: int
) -> tuple[dict, list]:
    """Run `rounds` interleaved. Return each contender's seconds and responses, and the library's scores."""
    measurements: dict[str, dict[str, Any]] = {name: {"seconds": 0.0, "responses": []} for name in (LIBRARY, *servers)}
    expected_scores = []
    for calls in rounds:
        seconds, scores = library.call(_time_library, calls)
        measurements[LIBRARY]["seconds"] += seconds
        expected_scores.extend(scores)
        bodies = _encode_bodies(calls)
        for name, server in servers.items():
            start_time = time.perf_counter()
            measurements[name]["responses"] += server.send_closed_loop(bodies, client_count)
            measurements[name]["seconds"] += time.perf_counter() - start_time
    return measurements, expected_scores


def _report_rates(measurements: dict, expected_scores: list, tolerance: float) -> dict[str, dict[str, float]]:
    metrics = {
        name: {"pairs_per_second": np.size(expected_scores) / measurement["seconds"]}
        for name, measurement in measurements.items()
    }
    rows = []
    for name, contender_metrics in metrics.items():
        rate, responses = contender_metrics["pairs_per_second"], measurements[name]["responses"]
        rows.append([name, f"{rate:,.0f}", f"{rate / metrics[LIBRARY]['pairs_per_second']:.0%}", "", "", ""])
        if responses:
            median, p99 = np.percentile([response.seconds for response in responses], [50, 99])
            correct_count = sum(_is_correct(*pair, tolerance) for pair in zip(responses, expected_scores, strict=True))
            contender_metrics |= {"median_seconds": median, "p99_seconds": p99, "agreeing": correct_count}
            rows[-1][3:] = f"{median:.2f}", f"{p99:.2f}", f"{correct_count}/{len(responses)}"
    print_table(["Contender", "Pairs/s", "Of the library", "Median s", "99th percentile s", "Same scores"], rows)
    return metrics


def _measure_overload(
    server: ServerClient, bodies: list[bytes], expected_scores: list, rate: float, seconds: float, tolerance: float
) -> dict:
    """Send `rate` requests per second for `seconds`. Recovery is timed from the last overload response."""
    body_indices = [index % len(bodies) for index in range(round(rate * seconds))]
    before, memory = server.send_request(bodies[0]), [server.get_resident_megabytes()]
    with ThreadPoolExecutor(1) as pool:
        start_time = time.perf_counter()
        load_future = pool.submit(server.send_open_loop, [bodies[index] for index in body_indices], rate)
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(server.get_resident_megabytes())
        responses = load_future.result()
    drain_seconds = time.perf_counter() - start_time - seconds
    after = server.send_request(bodies[0])
    correct_count = sum(
        _is_correct(response, expected_scores[index], tolerance)
        for response, index in zip(responses, body_indices, strict=True)
    )
    rejection_latencies = [
        response.seconds for response in responses if response.status == 429 and response.retry_after
    ]
    rejection_percentiles = np.percentile(rejection_latencies, [50, 99]) if rejection_latencies else []
    metrics = {
        "Requests per second": round(rate, 1),
        "Correct responses": correct_count,
        "429 with Retry-After": len(rejection_latencies),
        "Other responses": len(responses) - correct_count - len(rejection_latencies) + (after.status != 200),
        "429 latency, median and 99th percentile, ms": [round(seconds * 1e3) for seconds in rejection_percentiles],
        "Resident MB, before and after each tenth": [round(megabytes) for megabytes in memory],
        "Seconds to drain accepted requests": round(drain_seconds, 1),
        "Latency before and immediately after, ms": [round(response.seconds * 1e3) for response in (before, after)],
    }
    print_table(
        [f"{OVERLOAD_FACTOR} times capacity for {seconds:g} s", ""], [[*map(str, row)] for row in metrics.items()]
    )
    return metrics


def _measure_fairness(server: ServerClient, calls: list[Call]) -> dict[str, float]:
    """Time sequential ten-document requests while one request of up to 5,000 documents is in progress."""
    query, texts = calls[0][0], [text for _, texts in calls for text in texts]
    small_body, large_body = _encode_bodies([(query, texts[:10]), (query, [text[:500] for text in texts[:5000]])])
    idle_latencies, concurrent_latencies = [server.send_request(small_body).seconds for _ in range(10)], []
    with ThreadPoolExecutor(1) as pool:
        large_request = pool.submit(server.send_request, large_body)
        while not concurrent_latencies or not large_request.done():
            concurrent_latencies.append(server.send_request(small_body).seconds)
    metrics = {
        "Ten documents, idle server, median ms": round(np.median(idle_latencies) * 1e3),
        "Ten documents, concurrent, median ms": round(np.median(concurrent_latencies) * 1e3),
        "Ten documents, concurrent, maximum ms": round(max(concurrent_latencies) * 1e3),
        "Large request, ms": round(large_request.result().seconds * 1e3),
    }
    header = [f"One request of {len(large_request.result().parse_scores()):,} documents", ""]
    print_table(header, [[*map(str, row)] for row in metrics.items()])
    return metrics


def run_benchmark(options: argparse.Namespace) -> dict:
    model_directory = find_model(options.model, options.synthetic).directory
    calls = _build_calls(options, options.rounds * options.calls + 4)
    timed_calls, warm_up_calls = calls[:-4], calls[-4:]
    with ExitStack() as stack:
        library = stack.enter_context(Worker(_load_reranker, model_directory, options.precision))
        lcerank_command = [
            sys.executable,
            "-m",
            "lcerank",
            "serve",
            model_directory,
            "--device",
            "cpu",
            "--precision",
            options.precision,
        ]
        servers = {LCERANK_SERVER: stack.enter_context(start_server(lcerank_command))}
        for batch in options.infinity_batches if options.infinity else ():
            infinity_command = [
                options.infinity,
                "v2",
                "--model-id",
                model_directory,
                "--device",
                "cpu",
                "--batch-size",
                batch,
            ]
            infinity_command += ["--no-model-warmup", "--log-level", "warning"]
            servers[f"Infinity, batches of {batch}"] = stack.enter_context(start_server(infinity_command))
        for name, server in servers.items():
            server.wait_until_ready("/ready" if name == LCERANK_SERVER else "/health")
        _measure_contenders(library, servers, [warm_up_calls], options.clients)
        rounds = [timed_calls[start : start + options.calls] for start in range(0, len(timed_calls), options.calls)]
        measurements, expected_scores = _measure_contenders(library, servers, rounds, options.clients)
        tolerance = _TOLERANCE[library.call(getattr, "precision")]
        print(
            f"{options.model}: {options.clients} clients, {options.documents} {options.texts} documents per request.\n"
        )
        metrics: dict[str, Any] = {"rates": _report_rates(measurements, expected_scores, tolerance)}
        if options.overload:
            rate = OVERLOAD_FACTOR * len(timed_calls) / measurements[LCERANK_SERVER]["seconds"]
            metrics["overload"] = _measure_overload(
                servers[LCERANK_SERVER], _encode_bodies(timed_calls), expected_scores, rate, options.overload, tolerance
            )
            metrics["fairness"] = _measure_fairness(servers[LCERANK_SERVER], timed_calls)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.serve", description=__doc__.partition("\n")[0])
    add_argument = parser.add_argument
    add_argument("--model", default="minilm", help="tiny, minilm, base, a Hub name or a directory")
    add_argument(
        "--precision",
        choices=["auto", *_TOLERANCE],
        default="auto",
        help="lcerank's precision; Infinity keeps its default",
    )
    add_argument(
        "--texts", choices=["short", "medium", "long"], default="short", help="passages, sections or full stories"
    )
    add_argument("--documents", type=int, default=16, help="documents per request")
    add_argument("--clients", type=int, default=16)
    add_argument("--calls", type=int, default=32, help="requests per round")
    add_argument("--rounds", type=int, default=2)
    add_argument(
        "--overload", type=float, default=20, metavar="SECONDS", help="0 skips the overload and fairness tests"
    )
    add_argument("--infinity", type=Path, metavar="PROGRAM", help="the infinity_emb in Infinity's own environment")
    add_argument(
        "--infinity-batches",
        type=int,
        nargs="+",
        default=[4, 8, 32],
        metavar="N",
        help="one contender for each batch size",
    )
    add_argument("--json", type=Path, metavar="FILE", help="also write all results to this file")
    options = parser.parse_args()
    options.synthetic = not os.environ.get("LCERANK_DATA")
    metrics = run_benchmark(options)
    if options.json:
        options.json.write_text(json.dumps(metrics, indent=2) + "\n")


if __name__ == "__main__":
    main()
