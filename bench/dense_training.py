"""Benchmark bi-encoder training against sentence-transformers' fastest batch setting.

Both train with AdamW on the same query-positive pairs, each with one BM25 negative. lcerank encodes a document that
occurs twice in a batch once. It applies no dropout, so dropout is disabled in both. Tokenization is timed; loading,
mining, saving and the first step are not.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.dense import MODEL
from bench.processes import run_in_subprocess
from bench.tables import print_table
from bench.workloads import load_collection
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset
from lcerank.retrieval import Index
from lcerank.retrieval.spec import BuildContext, TrainingLabels
from lcerank.retrieval.tuned_dense.config import TunedDenseConfig

TARGET_SPEEDUP = 3
LEARNING_RATE = 2e-5

type Triplets = list[tuple[str, str, str]]  # One step's queries, each with its positive and its negative.


def measure_rate(run_step: Callable[[int], float], batches: list[Triplets]) -> float:
    """Return the pairs per second of all steps but the first. `run_step` returns the loss, so it awaits the device."""
    run_step(0)
    start_time = time.perf_counter()
    for index in range(1, len(batches)):
        run_step(index)
    return sum(map(len, batches[1:])) / (time.perf_counter() - start_time)


def measure_lcerank(options: argparse.Namespace) -> tuple[float, str, list[Triplets]]:
    """Return the rate, the selected precision and the batches."""
    from lcerank.retrieval.tuned_dense.training import BiEncoderTrainer
    from lcerank.training.loop import train_step

    dataset = Dataset.read(options.data or load_collection("medium", not os.environ.get("LCERANK_DATA")).directory)
    config = TunedDenseConfig(dense_model=options.model, dense_batch_size=options.batch_size)
    labels, context = TrainingLabels(dataset.queries, dataset.train), BuildContext(RuntimeConfig(device=options.device))
    task = BiEncoderTrainer(Index.build(dataset.corpus), config, labels, context).create_task()
    pairs, rng = task.pairs, np.random.default_rng(0)

    def create_triplet(pair_index: int) -> tuple[str, str, str]:
        query_index = pairs.query_indices[pair_index]
        candidates = pairs.negative_rows[query_index]
        negative_row = rng.choice(candidates if len(candidates) else len(pairs.corpus))
        positive, negative = pairs.corpus.get_texts(np.array([pairs.positive_rows[pair_index], negative_row]))
        return pairs.queries[query_index], positive, negative

    batches = [list(map(create_triplet, task.sample_pair_indices(index + 1))) for index in range(options.steps + 1)]
    rate = measure_rate(lambda index: train_step(task, task.sample_batch(index + 1), LEARNING_RATE).item(), batches)
    return rate, task.model.backend.precision, batches


def measure_sentence_transformers(
    options: argparse.Namespace, batches: list[Triplets], precision: str, cache_settings: dict[str, Any]
) -> float:
    """Return the rate of MultipleNegativesRankingLoss, or of its cached form if there are `cache_settings`."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(options.model, device=options.device).eval()
    loss_class = losses.CachedMultipleNegativesRankingLoss if cache_settings else losses.MultipleNegativesRankingLoss
    compute_loss = loss_class(model, **cache_settings)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def run_step(index: int) -> float:
        columns = zip(*batches[index], strict=True)
        features = [batch_to_device(model.preprocess(list(column)), model.device) for column in columns]
        # The cached loss repeats the forward pass during the backward pass, so autocast covers both.
        with torch.autocast(options.device, torch.bfloat16, enabled=precision == "bf16"):
            loss = compute_loss(features, None)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return measure_rate(run_step, batches)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.dense_training", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, help="a dataset (default: fairytaleqa in LCERANK_DATA, or synthetic text)")
    parser.add_argument("--batch-size", type=int, default=64, help="pairs per step (default: 64)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps (default: 3)")
    parser.add_argument("--mini-batches", type=int, nargs="*", default=[8, 32], help="texts, for the cached loss")
    parser.add_argument("--mini-batch-tokens", type=int, nargs="*", default=[2048], help="tokens, for the cached loss")
    options = parser.parse_args()
    rate, selected_precision, batches = run_in_subprocess(measure_lcerank, options)
    settings = {
        "whole batch": {},
        **{f"cached, {size} texts": {"mini_batch_size": size} for size in options.mini_batches},
        **{f"cached, {size} tokens": {"mini_batch_num_tokens": size} for size in options.mini_batch_tokens},
    }
    baseline_rates = {
        f"sentence-transformers, {precision}, {name}": run_in_subprocess(
            measure_sentence_transformers, options, batches, precision, cache_settings
        )
        for precision in (["fp32", "bf16"] if selected_precision == "bf16" else ["fp32"])
        for name, cache_settings in settings.items()
    }
    best_rate, rates = max(baseline_rates.values()), baseline_rates | {f"lcerank, {selected_precision}": rate}
    print_table(
        [f"{options.model} on {options.device}", "Pairs/s", "Speedup"],
        [[name, f"{value:,.1f}", f"{value / best_rate:.2f}"] for name, value in rates.items()],
    )
    print(f"The target speedup of {TARGET_SPEEDUP} is {'met' if rate >= TARGET_SPEEDUP * best_rate else 'missed'}.")


if __name__ == "__main__":
    main()
