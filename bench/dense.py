"""Benchmark dense encoding against sentence-transformers with its defaults, on texts that neither has cached.

Texts come from the collections in LCERANK_DATA, or are synthetic without it. Tokenization is timed.
"""

import argparse
import os
import statistics
import time
from contextlib import ExitStack
from typing import Any

import numpy as np

from bench.processes import Worker
from bench.tables import print_table
from bench.workloads import load_collection
from lcerank.parallel import resolve_thread_count

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BASELINE = "sentence-transformers"
# Text kind, texts per call, and number of timed calls.
CASES = {
    "1 query": ("queries", 1, 40),
    "10 passages": ("short", 10, 10),
    "256 passages": ("short", 256, 2),
    "128 sections": ("medium", 128, 2),
}


def load_embedder(name: str, model: str, device: str) -> Any:
    if name == BASELINE:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(model, device=device)
    from lcerank.nn.embedder import Embedder

    return Embedder(model, name, device)


def time_encoding(contender: Any, texts: list[str]) -> tuple[float, np.ndarray]:
    start_time = time.perf_counter()
    vectors = contender.encode(texts)
    return time.perf_counter() - start_time, vectors


def load_shuffled_texts(kind: str, rng: np.random.Generator) -> list[str]:
    source = load_collection("medium" if kind == "queries" else kind, not os.environ.get("LCERANK_DATA"))
    texts = (
        list(source.queries.values()) if kind == "queries" else source.corpus.get_texts(np.arange(len(source.corpus)))
    )
    return [texts[index] for index in rng.permutation(len(texts))]


def compare_contenders(workers: dict[str, Worker], calls: list[list[str]]) -> list[list[str]]:
    """Return table rows: median rate, speedup over the baseline, and maximum absolute error against the baseline."""
    measurements = [{name: worker.call(time_encoding, call) for name, worker in workers.items()} for call in calls]
    rates = {
        name: len(calls[0]) / statistics.median(measurement[name][0] for measurement in measurements)
        for name in workers
    }
    errors = {
        name: max(abs(measurement[name][1] - measurement[BASELINE][1]).max() for measurement in measurements)
        for name in workers
    }
    return [
        [name, f"{rate:,.1f}", f"{rate / rates[BASELINE]:.2f}", f"{errors[name]:.0e}"] for name, rate in rates.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.dense", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precisions", nargs="+", metavar="NAME", help="lcerank's precisions (default: auto, and int8 on a CPU)"
    )
    options = parser.parse_args()
    precisions = options.precisions or (["auto", "int8"] if options.device == "cpu" else ["auto"])
    print(f"{options.model} on {options.device}. Cores: {resolve_thread_count()}.\n")
    rng = np.random.default_rng(0)
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(load_embedder, name, options.model, options.device))
            for name in (BASELINE, *precisions)
        }
        unused_texts = {kind: iter(load_shuffled_texts(kind, rng)) for kind in ("queries", "short", "medium")}
        compare_contenders(workers, [[next(unused_texts["medium"]) for _ in range(8)]])  # Compiles, and warms up.
        for title, (kind, call_size, call_count) in CASES.items():
            calls = [[next(unused_texts[kind]) for _ in range(call_size)] for _ in range(call_count)]
            print_table(
                [f"Calls of {title}", "Texts/s", "Speedup", "Maximum absolute error"],
                compare_contenders(workers, calls),
            )


if __name__ == "__main__":
    main()
