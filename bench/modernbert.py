"""Benchmark ModernBERT against sentence-transformers: speed on passages, and memory on a long context.

LCERANK_DATA=/path/to/collections python -m bench.modernbert
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from bench.cache import get_or_create_directory
from bench.models import Model
from bench.processes import Worker, run_in_subprocess
from bench.rerankers import LcerankContender, SentenceTransformers, time_call
from bench.tables import print_table
from bench.workloads import load_collection

BASE_MODEL = "answerdotai/ModernBERT-base"
SMALL_SIZES = {"num_hidden_layers": 7, "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
CONTENDERS = {
    "lcerank, float32": (LcerankContender, "cpu", "fp32"),
    "lcerank, int8": (LcerankContender, "cpu", "int8"),
    "sentence-transformers, defaults": (SentenceTransformers, "cpu"),
    "sentence-transformers, batches of 1": (SentenceTransformers, "cpu", "fp32", 1),
}


def _write_random_model(sizes: dict[str, int], directory: Path) -> None:
    """Write a ModernBERT with the config overrides `sizes`. Its weights are random, which does not affect timing."""
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    config = AutoConfig.for_model("modernbert", num_labels=1, classifier_pooling="mean", **sizes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    AutoTokenizer.from_pretrained(BASE_MODEL).save_pretrained(directory)


def _compare_contenders(
    title: str, sizes: dict[str, int], calls: list[tuple[str, list[str]]], names: list[str]
) -> None:
    model = Model(
        title, get_or_create_directory("modernbert", sizes, partial(run_in_subprocess, _write_random_model, sizes))
    )
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(CONTENDERS[name][0], model, *CONTENDERS[name][1:])) for name in names]
        for worker in workers:
            worker.call(time_call, ("warm up", ["a first text", "and another"]))
        seconds = np.sum([[worker.call(time_call, call)[0] for worker in workers] for call in calls], axis=0)
        rates = sum(len(texts) for _, texts in calls) / seconds
        rows = zip(names, rates, workers, strict=True)
        rows = [(name, f"{rate:.2f}", f"{worker.get_peak_megabytes('cpu'):,.0f}") for name, rate, worker in rows]
    print_table([title, "Pairs/s", "Peak MB"], rows)


def main() -> None:
    calls = load_collection("medium", synthetic=False).build_calls(10, 2)
    _compare_contenders("The size of ModernBERT-base, passages", {}, calls, list(CONTENDERS))
    long_calls = [(query, [" ".join(10 * texts), " ".join(10 * texts[::-1])]) for query, texts in calls[:1]]
    _compare_contenders("7 layers of 256, 8,192 tokens", SMALL_SIZES, long_calls, [*CONTENDERS][::3])


if __name__ == "__main__":
    main()
