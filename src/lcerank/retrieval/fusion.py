"""Run fusion, by reciprocal rank or by a weighted sum of min-max normalised scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pyarrow as pa

from lcerank.data import Qrels, Run, sample_queries
from lcerank.data.ragged import compute_offsets, compute_segment_ids
from lcerank.errors import InputError
from lcerank.evaluation import evaluate
from lcerank.progress import log_message

_RANK_OFFSET = 60  # From Cormack, Clarke and Büttcher (SIGIR 2009).
_MEASURE = "nDCG@10"
_MAX_TUNING_QUERIES = 2000
_WEIGHT_GRID = np.linspace(0, 1, 11)
_ROUND_COUNT = 3
_QUERY_BATCH_SIZE = 8192

_Normalizer = Callable[[Run], np.ndarray]


def fuse(
    runs: Sequence[Run],
    *,
    method: str | None = None,
    weights: Sequence[float] | None = None,
    dev_qrels: Qrels | None = None,
    depth: int | None = None,
    k: int | None = None,
) -> Run:
    """Fuse the top `depth` results of each run, and return the top `k` for each query. None means no limit.

    `method` is "rrf" or "scores". The default is "scores" if `weights` or `dev_qrels` to fit them on are passed.
    """
    if not isinstance(runs, Sequence) or len(runs) < 2 or not all(isinstance(run, Run) for run in runs):
        raise InputError("`runs` must be a list of at least two `Run` objects.")
    if weights is not None and dev_qrels is not None:
        raise InputError("`weights` and `dev_qrels` are mutually exclusive. Pass only one.")
    method = method or ("rrf" if weights is None and dev_qrels is None else "scores")
    if method not in _NORMALIZERS:
        raise InputError(f"`method` must be one of {', '.join(_NORMALIZERS)}; got {method!r}.")
    run_weights = np.ones(len(runs)) if weights is None else np.asarray(weights, np.float64)
    if run_weights.shape != (len(runs),) or not (run_weights.min() >= 0 and 0 < run_weights.sum() < np.inf):
        raise InputError(f"`weights` must be {len(runs)} non-negative numbers, one per run, not all 0; got {weights}.")

    runs = _unify_document_ids(runs if depth is None else [run.take_top(depth) for run in runs])
    query_ids = list(dict.fromkeys(query_id for run in runs for query_id in run.query_ids))
    for run_number, run in enumerate(runs, 1):
        if missing_count := len(query_ids) - len(run.query_ids):
            log_message(
                f"Run {run_number} lacks {missing_count:,} of {len(query_ids):,} queries; other runs rank them."
            )
    if dev_qrels is not None:
        run_weights = fit_weights(runs, dev_qrels, "dev", method)
    query_batches = (
        query_ids[start : start + _QUERY_BATCH_SIZE] for start in range(0, len(query_ids) or 1, _QUERY_BATCH_SIZE)
    )
    fused_runs = (
        _CandidatePool.from_runs(runs, batch, _NORMALIZERS[method]).apply_weights(run_weights)
        for batch in query_batches
    )
    return concatenate_runs([run if k is None else run.take_top(k) for run in fused_runs])


def concatenate_runs(runs: Sequence[Run]) -> Run:
    """Join `runs`, which have the same `doc_ids` and disjoint queries."""
    offsets = compute_offsets(np.concatenate([np.diff(run.offsets) for run in runs]))
    docs, scores = np.concatenate([run.docs for run in runs]), np.concatenate([run.scores for run in runs])
    return Run([query_id for run in runs for query_id in run.query_ids], offsets, docs, scores, runs[0].doc_ids)


def _unify_document_ids(runs: Sequence[Run]) -> Sequence[Run]:
    if all(run.doc_ids is runs[0].doc_ids for run in runs):
        return runs
    ids = pa.concat_arrays([run.doc_ids.cast(pa.large_string()) for run in runs]).dictionary_encode()
    id_indices, distinct_ids = ids.indices.to_numpy(), ids.dictionary
    starts = compute_offsets([len(run.doc_ids) for run in runs])[:-1]
    return [
        Run(run.query_ids, run.offsets, id_indices[start:][run.docs], run.scores, distinct_ids)
        for run, start in zip(runs, starts, strict=True)
    ]


def _compute_reciprocal_ranks(run: Run) -> np.ndarray:
    ranks = np.arange(1, len(run.docs) + 1) - run.offsets[compute_segment_ids(run.offsets)]
    return 1 / (_RANK_OFFSET + ranks)


def _normalize_min_max(run: Run) -> np.ndarray:
    """Scale each query's scores to the range 0 to 1. If they are all equal, they become 1."""
    query_indices = compute_segment_ids(run.offsets)
    maxima, minima = run.scores[run.offsets[query_indices]], run.scores[run.offsets[query_indices + 1] - 1]
    return np.divide(run.scores - minima, maxima - minima, out=np.ones(len(query_indices)), where=maxima > minima)


_NORMALIZERS: dict[str, _Normalizer] = {"rrf": _compute_reciprocal_ranks, "scores": _normalize_min_max}


@dataclass(frozen=True)
class _CandidatePool:
    """The union of the runs' results for each query. `run_scores` has one column per run, 0 if absent."""

    query_ids: list[str]
    offsets: np.ndarray
    docs: np.ndarray
    run_scores: np.ndarray
    doc_ids: pa.Array

    @classmethod
    def from_runs(cls, runs: Sequence[Run], query_ids: list[str], normalize: _Normalizer) -> _CandidatePool:
        runs = [run.select(query_ids) for run in runs]
        query_indices = np.concatenate([compute_segment_ids(run.offsets) for run in runs])
        pair_keys, rows = np.unique(
            query_indices << 32 | np.concatenate([run.docs for run in runs]), return_inverse=True
        )
        columns = np.repeat(np.arange(len(runs)), [len(run.docs) for run in runs])
        run_scores = np.zeros((len(pair_keys), len(runs)))
        run_scores[rows, columns] = np.concatenate([normalize(run) for run in runs])
        offsets = compute_offsets(np.bincount(pair_keys >> 32, minlength=len(query_ids)))
        return cls(query_ids, offsets, pair_keys & 0xFFFFFFFF, run_scores, runs[0].doc_ids)

    def apply_weights(self, weights: np.ndarray) -> Run:
        # Summing in ascending order makes rounding, and therefore ties, independent of the order of the runs.
        scores = np.sort(self.run_scores * weights, axis=1).sum(axis=1)
        return Run.from_arrays(self.query_ids, self.offsets, self.docs, scores, self.doc_ids)


def fit_weights(runs: Sequence[Run], qrels: Qrels, split: str, method: str = "scores") -> np.ndarray:
    """Return the run weights that maximise nDCG@10 on `qrels`, by coordinate ascent over `_WEIGHT_GRID`.

    The search starts from equal weights, which win a tie. `split` names the queries in messages.
    """
    judged_ids = sample_queries(
        (query_id for run in runs for query_id in run.query_ids if qrels.get(query_id)), _MAX_TUNING_QUERIES, seed=0
    )
    if not judged_ids:
        raise InputError(f"The runs contain none of the {split} queries. Pass runs that cover them, or `weights`.")
    pool = _CandidatePool.from_runs(_unify_document_ids(runs), judged_ids, _NORMALIZERS[method])
    sampled_qrels = {query_id: qrels[query_id] for query_id in judged_ids}
    ndcg_by_weights: dict[tuple[float, ...], float] = {}

    def evaluate_candidates(candidates: list[np.ndarray]) -> tuple[float, ...]:
        for candidate in (tuple(weights.round(3).tolist()) for weights in candidates):
            if candidate not in ndcg_by_weights:
                run = pool.apply_weights(np.array(candidate))
                ndcg_by_weights[candidate] = evaluate(sampled_qrels, run, _MEASURE).mean[_MEASURE]
        return max(ndcg_by_weights, key=ndcg_by_weights.__getitem__)

    best_weights = equal_weights = evaluate_candidates([np.full(len(runs), 1 / len(runs))])
    for _, one_hot in product(range(_ROUND_COUNT), np.eye(len(runs))):
        other_weights = (1 - one_hot) * best_weights if ((1 - one_hot) * best_weights).any() else 1 - one_hot
        best_weights = evaluate_candidates(
            [weight * one_hot + (1 - weight) * other_weights / other_weights.sum() for weight in _WEIGHT_GRID]
        )
    if not ndcg_by_weights[best_weights]:
        raise InputError(f"No weights rank a relevant document in any {split} query's top 10. Check the qrels' ids.")
    log_message(
        f"Fitted the weights {','.join(f'{weight:g}' for weight in best_weights)} on {len(judged_ids):,} {split} "
        f"queries. Their {_MEASURE} is {ndcg_by_weights[best_weights]:.4f}, against "
        f"{ndcg_by_weights[equal_weights]:.4f} with equal weights."
    )
    return np.array(best_weights)
