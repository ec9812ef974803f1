"""Grid search for BM25's `k1` and `b` on training queries."""

from itertools import product
from typing import NamedTuple

from lcerank import progress
from lcerank.data import Qrels, Queries, sample_queries
from lcerank.errors import InputError
from lcerank.evaluation import evaluate
from lcerank.retrieval.arrays import get_or_compute_arrays
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.bm25 import BM25
from lcerank.retrieval.lexical.config import BM25Config

_MAX_QUERIES = 1000
_DEPTH = 100
_MEASURE = f"nDCG@{_DEPTH}"  # It rewards the order at the top, and also the recall that a reranker depends on.
_DEFAULTS = BM25Config.k1, BM25Config.b
_GRID = list(product((0.25, 0.5, 1, 2, 4, 8, 16, 32), (0, 0.25, 0.5, 0.75, 1)))
_REFINEMENTS = ((2**0.5, 0.12), (2**0.25, 0.06))  # For each local search round: a factor for k1 and a step for b.
_NEIGHBOR_OFFSETS = [offset for offset in product((-1, 0, 1), repeat=2) if any(offset)]


class TuningResult(NamedTuple):
    k1: float
    b: float
    ndcg: float
    default_ndcg: float
    query_count: int


def tune_bm25(
    index: InvertedIndex, train_queries: Queries, qrels: Qrels, seed: int = 0, threads: int | None = None
) -> BM25:
    """Return BM25 with the `k1` and `b` that score best on a sample of `qrels`. The defaults win a tie."""
    best = tune_parameters(index, train_queries, qrels, seed, threads)
    progress.log_message(
        f"Tuned BM25 on {best.query_count:,} of {len(qrels):,} training queries: k1={best.k1:g}, b={best.b:g}. "
        f"Their {_MEASURE} is {best.ndcg:.4f}, against {best.default_ndcg:.4f} with the defaults."
    )
    return BM25(index, best.k1, best.b, threads)


def tune_parameters(
    index: InvertedIndex, train_queries: Queries, qrels: Qrels, seed: int, threads: int | None
) -> TuningResult:
    """Return the cached result of the grid search on a sample of `qrels`."""
    queries, sampled_qrels = sample_training_labels(train_queries, qrels, seed)
    key = [index.fingerprint, queries, sampled_qrels]
    values = get_or_compute_arrays("tuning", key, lambda: _search_grid(index, queries, sampled_qrels, threads))
    k1, b, ndcg, default_ndcg = map(float, values)
    return TuningResult(k1, b, ndcg, default_ndcg, len(sampled_qrels))


def sample_training_labels(train_queries: Queries, qrels: Qrels, seed: int) -> tuple[Queries, Qrels]:
    """Return up to `_MAX_QUERIES` queries that have a relevant document, and their qrels."""
    labelled_ids = [
        query_id
        for query_id, grades in qrels.items()
        if query_id in train_queries and max(grades.values(), default=0) > 0
    ]
    if not labelled_ids:
        raise InputError(
            "None of the queries has a relevant document in the qrels, so the retriever cannot be tuned. "
            "Pass the training qrels, and their queries with --train-queries if those are in another file."
        )
    sampled_ids = sample_queries(labelled_ids, _MAX_QUERIES, seed)
    labels = {query_id: {doc: int(grade) for doc, grade in qrels[query_id].items()} for query_id in sampled_ids}
    return {query_id: train_queries[query_id] for query_id in sampled_ids}, labels


def _search_grid(
    index: InvertedIndex, queries: Queries, sampled_qrels: Qrels, threads: int | None
) -> tuple[float, float, float, float]:
    """Return the best `k1` and `b`, their nDCG, and the nDCG of the defaults."""
    matches, corpus = index.match(queries), index.corpus.match_qrels_granularity(sampled_qrels)
    ndcg_by_point: dict[tuple[float, float], float] = {}
    trial_count = 1 + len(_GRID) + len(_REFINEMENTS) * len(_NEIGHBOR_OFFSETS)

    with progress.show_progress_bar("Tuning BM25", trial_count * len(sampled_qrels), "searches") as advance:

        def evaluate_points(points: list[tuple[float, float]]) -> tuple[float, float]:
            for point in points:
                if point in ndcg_by_point:
                    advance(len(sampled_qrels))
                else:
                    run = BM25(index, *point, threads).search_matches(list(sampled_qrels), matches, _DEPTH, advance)
                    ndcg_by_point[point] = evaluate(sampled_qrels, run.by_document(corpus), _MEASURE).mean[_MEASURE]
            return max(ndcg_by_point, key=ndcg_by_point.__getitem__)

        k1, b = evaluate_points([_DEFAULTS, *_GRID])
        for factor, step in _REFINEMENTS:
            k1, b = evaluate_points(
                [(round(k1 * factor**i, 2), round(min(max(b + step * j, 0), 1), 2)) for i, j in _NEIGHBOR_OFFSETS]
            )

    if not ndcg_by_point[k1, b]:
        raise InputError(
            f"BM25 finds no relevant document for any of {len(sampled_qrels):,} training queries. To tune it, "
            f"pass qrels for this corpus, whose ids look like {index.doc_ids[0].as_py()!r}."
        )
    return k1, b, ndcg_by_point[k1, b], ndcg_by_point[_DEFAULTS]
