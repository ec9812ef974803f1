"""Evaluation of the selection on the test queries: runs, metrics, and the queries that changed most."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Run
from lcerank.evaluation import Comparison, compare
from lcerank.progress import log_message
from lcerank.reranking.calibration import Reliability, ThresholdMetrics
from lcerank.reranking.finetuning.dev import DEV_MEASURE, Dev
from lcerank.reranking.policy import Policy
from lcerank.workflows.fit.model_selection import ModelSelection, label_results
from lcerank.workflows.fit.models import FitModels
from lcerank.workflows.fit.selection_rule import DISPLAY_NAMES, FINAL, FIRST_STAGE, MODEL_ALONE, RerankingCandidate

_EXAMPLE_COUNT, _EXCERPT_CHARACTERS = 5, 400


@dataclass(frozen=True)
class CalibrationResults:
    """The saved model's probabilities, evaluated against the test labels."""

    all_candidates: Reliability
    top_10: Reliability
    threshold_metrics: ThresholdMetrics


@dataclass(frozen=True)
class RankedExcerpt:
    id: str
    text: str
    grade: int | None
    rank_before: int
    rank_after: int


@dataclass(frozen=True)
class QueryChange:
    """A query's nDCG@10 before and after reranking, with the top and the best relevant document of each ranking."""

    id: str
    text: str
    ndcg_before: float
    ndcg_after: float
    documents: list[RankedExcerpt]


@dataclass(frozen=True)
class EvaluationResults:
    comparison: Comparison
    model_alone: Comparison  # The saved model without first-stage scores, against the first stage.
    calibration: CalibrationResults | None
    improved_queries: list[QueryChange]
    degraded_queries: list[QueryChange]


def evaluate_selection(
    models: FitModels, selection: ModelSelection, test: Dev, recipe: Recipe, depth: int
) -> tuple[dict[str, Run], EvaluationResults]:
    """Return the runs on `test` by name, and their metrics. The unblended runs are reranked to `depth`."""
    policy, selected, runs = selection.policy, selection.candidate, {FIRST_STAGE: test.run}

    def rerank_test(candidate: RerankingCandidate) -> Run:
        return Policy(candidate.depth, candidate.blend).reorder_run(
            test.run, models.compute_logits(candidate, test.run)
        )

    for model_name in models.checkpoints:
        log_message(f"Reranking {len(test.qrels):,} test queries with {DISPLAY_NAMES[model_name]}.")
        runs[model_name] = rerank_test(RerankingCandidate(model_name, depth, 0.0))
    # Scored at its own depth, not truncated from a deeper list, so that `rerank` reproduces it bit for bit.
    runs[FINAL] = rerank_test(replace(selected, depth=policy.depth, blend=policy.blend)) if policy.advised else test.run
    unblended_run, calibration = rerank_test(selected), None
    if policy.calibration is not None and policy.threshold is not None:
        logits, is_relevant, ranks = label_results(unblended_run.take_top(selected.depth), test, recipe)
        probabilities = policy.calibration(logits)
        calibration = CalibrationResults(
            Reliability.from_probabilities(probabilities, is_relevant),
            Reliability.from_probabilities(probabilities[ranks <= 10], is_relevant[ranks <= 10]),
            ThresholdMetrics.from_threshold(policy.threshold, probabilities, is_relevant),
        )
    compare_runs = partial(compare, test.qrels, relevance_level=recipe.relevance_level, corpus=test.corpus)
    model_alone = compare_runs({FIRST_STAGE: test.run, MODEL_ALONE: unblended_run}, DEV_MEASURE)
    changes = _find_largest_changes(runs[FINAL] if policy.advised else unblended_run, test, recipe)
    return runs, EvaluationResults(compare_runs(runs), model_alone, calibration, *changes)


def _find_largest_changes(reranked: Run, test: Dev, recipe: Recipe) -> tuple[list[QueryChange], list[QueryChange]]:
    """Return the most improved queries and the most degraded ones."""
    query_ids = list(test.qrels)
    old_ndcgs, new_ndcgs = (test.compute_query_metrics(run, recipe) for run in (test.run, reranked))

    def describe_query(index: int) -> QueryChange:
        query_id = query_ids[index]
        documents = _create_excerpts(query_id, reranked, test, recipe)
        return QueryChange(
            query_id, _truncate_text(test.queries[query_id]), old_ndcgs[index], new_ndcgs[index], documents
        )

    def select_largest(changes: np.ndarray) -> list[QueryChange]:
        indices = np.argsort(-changes, kind="stable")[:_EXAMPLE_COUNT]
        return [describe_query(index) for index in indices if changes[index] > 1e-9]

    return select_largest(new_ndcgs - old_ndcgs), select_largest(old_ndcgs - new_ndcgs)


def _create_excerpts(query_id: str, reranked: Run, test: Dev, recipe: Recipe) -> list[RankedExcerpt]:
    corpus = test.corpus
    old_rows, new_rows = (run.select([query_id]).docs.tolist() for run in (test.run, reranked))
    parent_ids = corpus.parent_ids.take(corpus.parent_indices[old_rows]).to_pylist()
    grades = {row: test.qrels[query_id].get(parent_id) for row, parent_id in zip(old_rows, parent_ids, strict=True)}
    relevant_rows = {row for row, grade in grades.items() if (grade or 0) >= recipe.relevance_level}
    best_rows = [next((row for row in ranking if row in relevant_rows), ranking[0]) for ranking in (old_rows, new_rows)]
    rows = sorted({old_rows[0], new_rows[0], *best_rows}, key=new_rows.index)
    texts = map(_truncate_text, corpus.get_texts(rows))
    return [
        RankedExcerpt(corpus.ids[row].as_py(), text, grades[row], old_rows.index(row) + 1, new_rows.index(row) + 1)
        for row, text in zip(rows, texts, strict=True)
    ]


def _truncate_text(text: str) -> str:
    return text[:_EXCERPT_CHARACTERS] + "…" * (len(text) > _EXCERPT_CHARACTERS)
