"""Fits and measures, on dev, the two approximate scoring modes (`shortcuts` in the report): int8 and early exits."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import kendalltau

from lcerank import progress
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME, RuntimeConfig
from lcerank.data import Groups
from lcerank.nn.backends.cpu.ops import fits_kernels
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import Checkpoint, load_checkpoint
from lcerank.nn.exit_heads import ExitCascade, ExitStage, compute_exit_scores
from lcerank.nn.model_config import Weights
from lcerank.nn.saving import save_model
from lcerank.reranking.early_exit import Scores
from lcerank.reranking.finetuning.dev import DEV_MEASURE, Dev
from lcerank.reranking.finetuning.exit_heads import (
    CandidateScores,
    compute_relative_cost,
    enumerate_exit_schedules,
    extract_exit_features,
    select_exit_layers,
    train_exit_head,
)
from lcerank.reranking.scorer import Scorer, TextPairs
from lcerank.storage.artifacts import StrPath

EXIT_HEAD_PAIRS_PER_DEV_QUERY = (
    96  # Training pairs for the exit heads, per dev query. Each dev query is also reranked twice.
)

_MAX_CANDIDATES = 100  # At inference, a longer list is partitioned into lists of this size.
_GROUP_SIZE, _GROUPS_PER_CHUNK = 8, 32
_MIN_DEV_QUERIES = 30
# Tolerances on dev. New queries lose slightly more, because the cheapest schedule that passes is selected.
_MAX_MEASURED_LOSS, _MAX_EXPECTED_LOSS, _MAX_DROPPED_FRACTION, _MAX_RELATIVE_COST = 0.002, 0.0025, 0.1, 0.9
_MAX_INT8_LOSS, _MIN_INT8_TAU = 0.005, 0.98
_MIN_SPEEDUP = 1.1

type _ModeEvaluation = tuple[dict[str, Any] | None, str]  # The measurements for report.json, and a recommendation.


@dataclass(frozen=True)
class Shortcuts:
    dev_queries: int
    exact: float  # The full model's dev metric on these queries.
    int8: dict[str, Any] | None
    adaptive: dict[str, Any] | None
    advice: list[str]


def fit_shortcuts(
    model: StrPath,
    groups: Groups,
    dev: Dev,
    recipe: Recipe,
    *,
    max_queries: int = 100,
    runtime: RuntimeConfig = DEFAULT_RUNTIME,
) -> Shortcuts:
    """Measure int8, and add exit heads to the directory `model` if some exit schedule is within the tolerances."""
    checkpoint = replace(load_checkpoint(Path(model)), manifest={})
    scorer = Scorer(checkpoint, select_backend(checkpoint.config, runtime.device, recipe.precision, runtime.threads))
    evaluator = _ShortcutEvaluator(checkpoint, scorer, groups, dev.sample(max_queries, recipe.seed), recipe)
    (int8, int8_advice), (adaptive, adaptive_advice) = evaluator.evaluate_int8(), evaluator.fit_early_exits()
    if scorer.exits:
        save_model(checkpoint, model, overwrite=True, exits=scorer.exits)
    return Shortcuts(len(evaluator.query_pairs), evaluator.exact_metric, int8, adaptive, [int8_advice, adaptive_advice])


class _ShortcutEvaluator:
    """Trains the exit heads, and scores the dev queries with them and with the full model."""

    def __init__(self, checkpoint: Checkpoint, scorer: Scorer, groups: Groups, dev: Dev, recipe: Recipe) -> None:
        self._checkpoint, self._scorer, self._dev, self._recipe = checkpoint, scorer, dev, recipe
        self._depth = min(recipe.depth, _MAX_CANDIDATES)
        run = dev.run.take_top(self._depth)
        read_documents = scorer.pair_tokenizer.read_documents
        self.query_pairs = [
            [(dev.queries[query_id], text) for text in read_documents(dev.corpus, run.docs[start:stop])]
            for query_id, (start, stop) in zip(run.query_ids, itertools.pairwise(run.offsets), strict=True)
            if stop > start
        ]
        query_count = len(self.query_pairs)
        progress.log_message(f"Measuring int8 and early exits on {query_count:,} dev queries.")
        self._unsupported_reason = _get_unsupported_reason(checkpoint, query_count)
        self._heads = {} if self._unsupported_reason else _train_heads(scorer, groups, query_count, recipe.seed)
        self._scores = self._map_queries("Scoring dev", self._score_candidates)
        self.exact_metric = self._compute_metric([scores.final for scores in self._scores])

    def evaluate_int8(self) -> _ModeEvaluation:
        backend = self._scorer.backend
        if not backend.limits.supports_int8:
            reason = (
                "it requires the CPU"
                if fits_kernels(backend.config)
                else "its kernels do not support the model's dimensions"
            )
            return None, f"int8 was not measured: {reason}."
        int8_backend = select_backend(backend.config, "cpu", "int8", backend.threads)
        int8_scorer = Scorer(self._checkpoint, int8_backend, self._scorer.pair_tokenizer)
        int8_scores = self._map_queries("Scoring dev in int8", int8_scorer.score_pairs)
        score_pairs = zip(int8_scores, (scores.final for scores in self._scores), strict=True)
        taus = [kendalltau(approximate, exact).statistic for approximate, exact in score_pairs if np.ptp(exact)]
        tau = float(np.nan_to_num(taus).mean()) if taus else 0.0
        change = self._compute_metric(int8_scores) - self.exact_metric
        speedup = self._measure_speedup(int8_scorer.score_pairs)
        is_advised = change >= -_MAX_INT8_LOSS and tau >= _MIN_INT8_TAU and speedup >= _MIN_SPEEDUP
        return {"advised": is_advised, "speed": speedup, "tau": tau, "change": change}, (
            f"int8 (--precision int8) is {'advised' if is_advised else 'not advised'}: {speedup:.1f} times the speed "
            f"of {backend.precision}, rank agreement τ {tau:.3f}, dev {DEV_MEASURE} {change:+.4f}."
        )

    def fit_early_exits(self) -> _ModeEvaluation:
        """Set the scorer's exits to the cheapest schedule within the tolerances, if there is one."""
        config, depth, heads = self._checkpoint.config, self._depth, self._heads
        schedules = enumerate_exit_schedules(list(heads), depth)
        costs = {schedule: compute_relative_cost(schedule, config, depth) for schedule in schedules}
        for schedule, cost in sorted(costs.items(), key=lambda item: item[1]):
            if cost > _MAX_RELATIVE_COST:
                break
            estimates = [scores.estimate_ndcg_loss(schedule) for scores in self._scores]
            expected_loss, dropped_fraction = np.mean(estimates, axis=0).tolist()
            if expected_loss > _MAX_EXPECTED_LOSS or dropped_fraction > _MAX_DROPPED_FRACTION:
                continue
            metric = self._compute_metric([scores.simulate_exits(schedule)[0] for scores in self._scores])
            if (change := metric - self.exact_metric) < -_MAX_MEASURED_LOSS:
                continue
            self._scorer.exits = ExitCascade(
                depth, [ExitStage(layer, keep_count, heads[layer]) for layer, keep_count in schedule]
            )
            speedup = self._measure_speedup(self._scorer.score_adaptively)
            is_advised = speedup >= _MIN_SPEEDUP
            measurements = {"speed": speedup, "work": cost, "change": change, "dropped": dropped_fraction}
            return {"advised": is_advised, **measurements, **self._scorer.exits.to_json()}, (
                f"Adaptive reranking (--adaptive) is {'advised' if is_advised else 'not advised'}: {speedup:.1f} times "
                f"the speed, {1 - dropped_fraction:.0%} of the top 10 kept, dev {DEV_MEASURE} {change:+.4f}."
            )
        reason = self._unsupported_reason or "no early exit both saved computation and kept the quality on dev"
        return None, f"Adaptive reranking is not available: {reason}."

    def _map_queries[T](self, title: str, function: Callable[[TextPairs], T]) -> list[T]:
        results = []
        with progress.show_progress_bar(title, len(self.query_pairs), "queries") as advance:
            for pairs in self.query_pairs:
                results.append(function(pairs))
                advance(1)
        return results

    def _score_candidates(self, pairs: TextPairs) -> CandidateScores:
        scorer, layers = self._scorer, list(self._heads)
        if not layers:
            return CandidateScores({}, scorer.score_pairs(pairs))
        features, logits = extract_exit_features(
            scorer, scorer.pair_tokenizer.encode_pairs(pairs, scorer.backend.threads), layers
        )
        by_layer = {
            layer: compute_exit_scores(self._heads[layer], features[:, i]).cpu().numpy()
            for i, layer in enumerate(layers)
        }
        return CandidateScores(by_layer, logits.cpu().numpy())

    def _compute_metric(self, scores: Sequence[Scores]) -> float:
        return self._dev.compute_metric(self._dev.run.rescore_top(self._depth, np.concatenate(scores)), self._recipe)

    def _measure_speedup(self, score_approximately: Callable[[TextPairs], Scores]) -> float:
        """Return the speed of `score_approximately` relative to exact scoring, interleaved over a few queries."""
        seconds = {score_approximately: 0.0, self._scorer.score_pairs: 0.0}
        for pairs, score in itertools.product(self.query_pairs[-5:], seconds):
            start_time = time.perf_counter()
            score(pairs)
            seconds[score] += time.perf_counter() - start_time
        return seconds[self._scorer.score_pairs] / seconds[score_approximately]


def _get_unsupported_reason(checkpoint: Checkpoint, query_count: int) -> str | None:
    """Return why early exits cannot be fitted, or None if they can."""
    if not checkpoint.config.is_packed:
        return "the model runs through transformers"
    if checkpoint.config.layer_count <= 2:
        return "the model has too few layers to skip one"
    if checkpoint.input_format.windows == "max":
        return "it does not work with --windows max"
    return f"it requires {_MIN_DEV_QUERIES} dev queries" if query_count < _MIN_DEV_QUERIES else None


def _train_heads(scorer: Scorer, groups: Groups, dev_query_count: int, seed: int) -> dict[int, Weights]:
    backend, tokenizer, layers = scorer.backend, scorer.pair_tokenizer, select_exit_layers(scorer.backend.config)
    samples = groups.sample_groups(
        seed + 1, 0, EXIT_HEAD_PAIRS_PER_DEV_QUERY * dev_query_count // _GROUP_SIZE, _GROUP_SIZE
    )
    outputs = []
    with progress.show_progress_bar("Extracting features for the exit heads", len(samples), "groups") as advance:
        for chunk in itertools.batched(samples, _GROUPS_PER_CHUNK, strict=False):
            texts = [(query, text) for query, rows in chunk for text in tokenizer.read_documents(groups.corpus, rows)]
            outputs.append(extract_exit_features(scorer, tokenizer.encode_pairs(texts, backend.threads), layers))
            advance(len(chunk))
    features, logits = (torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True))
    group_sizes = [len(rows) for _, rows in samples]
    heads = backend.map_batches(
        lambda i: train_exit_head(features[:, i], logits, group_sizes, seed), range(len(layers))
    )
    return {
        layer: {name: weight.to(backend.device) for name, weight in head.items()}
        for layer, head in zip(layers, heads, strict=True)
    }
