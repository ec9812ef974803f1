"""Selection of the model and its policy on dev, before any test query is scored."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Run
from lcerank.evaluation.grades import grade_run
from lcerank.progress import log_message
from lcerank.reranking.calibration import Calibration, ThresholdMetrics
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.policy import Policy
from lcerank.workflows.fit.models import FitModels
from lcerank.workflows.fit.selection_rule import (
    DISPLAY_NAMES,
    PRIOR_BLEND,
    RerankingCandidate,
    compute_gains,
    list_depths,
    select_candidate,
)

_MIN_CALIBRATION_EXAMPLES = 5  # Required of both relevant and non-relevant results.


@dataclass(frozen=True)
class DepthResult:
    """The selected model's dev nDCG@10 at one depth, without and with its blend, and its latency per query."""

    depth: int
    unblended_ndcg: float
    blended_ndcg: float
    seconds: float


@dataclass(frozen=True)
class ModelSelection:
    """`candidate` is the model to save, at its greatest evaluated depth, with no blend. `policy` is how to use it."""

    candidate: RerankingCandidate
    policy: Policy
    query_count: int  # The number of queries on which `candidate` was evaluated.
    first_stage_ndcg: float  # The baseline on those queries.
    depth_results: list[DepthResult]
    threshold_metrics: ThresholdMetrics | None


def label_results(run: Run, split: Dev, recipe: Recipe) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the score, the binary relevance and the rank of each of `run`'s results for the queries of `split`."""
    run = run.by_document(split.corpus).select(split.qrels)
    graded, _ = grade_run(split.qrels, run)
    return run.scores, graded.grades >= recipe.relevance_level, graded.ranks


def select_model(
    models: FitModels,
    splits: dict[str, Dev],
    recipe: Recipe,
    depth: int,
    windowed_depth: int,
    has_generated_labels: bool,
) -> ModelSelection:
    """Evaluate each model on `splits[name]`, and the best one in windows at `windowed_depth`, unless that is 0."""
    max_candidates = max(np.diff(split.run.offsets).max() for split in splits.values())
    depth = next((step for step in list_depths(depth) if step >= max_candidates), depth)
    evaluated: list[RerankingCandidate] = []
    gains: dict[RerankingCandidate, np.ndarray] = {}

    def evaluate_candidate(candidate: RerankingCandidate) -> None:
        split, suffix = splits[candidate.model], ", with long documents in windows" * candidate.windowed
        source = "dev and training" if any(len(split.qrels) > len(other.qrels) for other in splits.values()) else "dev"
        log_message(f"Evaluating {DISPLAY_NAMES[candidate.model]} on {len(split.qrels):,} {source} queries{suffix}.")
        logits = models.compute_logits(candidate, split.run)
        gains.update(compute_gains(candidate, split.run, logits, partial(split.compute_query_metrics, recipe=recipe)))
        evaluated.append(candidate)

    def find_best_unblended() -> RerankingCandidate:
        shared_count = min(len(gains[candidate]) for candidate in evaluated)
        return max(evaluated, key=lambda candidate: gains[candidate][:shared_count].mean())

    for model_name in models.checkpoints:
        evaluate_candidate(RerankingCandidate(model_name, depth, 0.0))
    if windowed_depth and not has_generated_labels:
        best_model_name = (select_candidate(gains) or find_best_unblended()).model
        evaluate_candidate(RerankingCandidate(best_model_name, min(windowed_depth, depth), 0.0, windowed=True))
    best = find_best_unblended()
    if has_generated_labels:  # Generated labels favour their generator, so use them to select only the model.
        policy = Policy(depth, PRIOR_BLEND)
    elif selected := select_candidate(gains):
        best = next(each for each in evaluated if (each.model, each.windowed) == (selected.model, selected.windowed))
        policy = Policy(selected.depth, selected.blend)
    else:
        policy = Policy(best.depth, 1.0, advised=False)
    split = splits[best.model]
    calibration, metrics = (None, None) if has_generated_labels else _fit_calibration(best, models, split, recipe)
    policy = policy.replace(calibration=calibration, threshold=metrics and metrics.threshold)
    baseline, depth_results = split.compute_metric(split.run, recipe), []
    for candidate in (replace(best, depth=step) for step in list_depths(best.depth)):
        blended_gain = gains[replace(candidate, blend=policy.blend)].mean() if policy.blend < 1 else 0
        ndcgs = baseline + float(gains[candidate].mean()), baseline + float(blended_gain)
        depth_results.append(DepthResult(candidate.depth, *ndcgs, models.measure_latency(candidate, split.run)))
    return ModelSelection(best, policy, len(split.qrels), baseline, depth_results, metrics)


def _fit_calibration(
    candidate: RerankingCandidate, models: FitModels, split: Dev, recipe: Recipe
) -> tuple[Calibration | None, ThresholdMetrics | None]:
    run = Policy(candidate.depth).reorder_run(
        split.run.take_top(candidate.depth), models.compute_logits(candidate, split.run)
    )
    logits, is_relevant, _ = label_results(run, split, recipe)
    if min(is_relevant.sum(), (~is_relevant).sum()) < _MIN_CALIBRATION_EXAMPLES:
        return None, None
    calibration = Calibration.fit(logits, is_relevant)
    return calibration, ThresholdMetrics.maximize_f1(calibration(logits), is_relevant)
