"""Builds the HDCT retriever: trains the term weighter, weights the corpus and tunes BM25."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load

from lcerank import progress
from lcerank.data import Qrels, Queries, sample_queries
from lcerank.errors import InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.model_config import Weights
from lcerank.retrieval.hdct.inference import TermWeighter
from lcerank.retrieval.hdct.passages import PassageReader
from lcerank.retrieval.hdct.targets import compute_query_frequencies, get_titles_by_row, group_queries_by_row
from lcerank.retrieval.hdct.task import TermWeightTask, train_weighter
from lcerank.retrieval.hdct.weights import reweight_postings
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.bm25 import BM25
from lcerank.retrieval.lexical.tuning import tune_parameters
from lcerank.retrieval.spec import BuildContext
from lcerank.storage.cache import get_or_create_entry
from lcerank.storage.hashing import compute_content_hash

_COUNT_MULTIPLIERS = 0, 2, 8
_DEFAULT_PARAMETERS = 8, 7.2, 0.4  # The count multiplier, k1 and b. With zero weights, this is default BM25.
_MAX_HELD_OUT_QUERIES = 1_000
_WEIGHTS_FILE = "weighter.safetensors"


def train_hdct(index: InvertedIndex, model_name: str, decay: bool, context: BuildContext) -> BM25:
    """Return BM25 over `index` with learned weights in place of counts. Without labels, it learns from titles."""
    train_queries, qrels = context.labels or ({}, {})
    seed, device, threads = context.seed, context.runtime.device, context.runtime.threads
    if seed < 0:
        raise InputError(f"`seed` must be a non-negative integer; got {seed}.")
    queries = {query_id: text for query_id, text in train_queries.items() if query_id in qrels}
    if context.labels and not queries:
        raise InputError("None of the queries is in the qrels. Pass the training queries with --train-queries.")
    # The weighter overfits its training queries, so k1 and b are tuned on held-out ones.
    held_out_ids = set(sample_queries(queries, min(len(queries) // 3, _MAX_HELD_OUT_QUERIES), seed))
    held_out_qrels = {query_id: grades for query_id, grades in qrels.items() if query_id in held_out_ids}
    train_qrels = {
        query_id: grades for query_id, grades in qrels.items() if query_id in queries and query_id not in held_out_ids
    }
    queries_by_row = (
        group_queries_by_row(index.corpus, queries, train_qrels) if queries else get_titles_by_row(index.corpus)
    )
    checkpoint = load_checkpoint(model_name, per_token_output=True)
    key = compute_content_hash([index.fingerprint, checkpoint.fingerprint, queries_by_row, bool(queries), seed, device])

    def write_weighter(directory: Path) -> None:
        # Titles that are targets are not inputs.
        reader = PassageReader(index, checkpoint, include_titles=bool(queries))
        task = TermWeightTask(checkpoint, index, reader, queries_by_row, seed, context.runtime)
        train_weighter(task, key, directory / _WEIGHTS_FILE)

    trained_checkpoint = replace(
        checkpoint, weights=get_or_create_entry("weighter", key, write_weighter, _read_weights, collective=True)
    )
    backend = select_backend(checkpoint.config, device, "auto", threads)
    query_frequencies = compute_query_frequencies(queries_by_row, index)
    term_weighter = TermWeighter(
        index, trained_checkpoint, backend, query_frequencies, decay, trained_on_titles=not queries
    )
    weights = term_weighter.compute_weights([key, trained_checkpoint.fingerprint])
    multiplier, k1, b = _DEFAULT_PARAMETERS
    if held_out_qrels:
        multiplier, k1, b = _tune_parameters(index, weights, queries, held_out_qrels, seed, threads)
    return BM25(_reweight_index(index, weights, multiplier), k1, b, threads, kind="hdct")


def _read_weights(directory: Path) -> Weights:
    try:
        return load((directory / _WEIGHTS_FILE).read_bytes())
    except (OSError, SafetensorError) as error:
        raise InputError(f"{directory} is damaged ({error}). Remove it.") from error


def _reweight_index(index: InvertedIndex, weights: np.ndarray, multiplier: int) -> InvertedIndex:
    return replace(index, postings=reweight_postings(index.postings, weights, multiplier))


def _tune_parameters(
    index: InvertedIndex, weights: np.ndarray, queries: Queries, qrels: Qrels, seed: int, threads: int | None
) -> tuple[int, float, float]:
    """Return the count multiplier, `k1` and `b` with the best nDCG on `qrels`."""
    results = {
        multiplier: tune_parameters(_reweight_index(index, weights, multiplier), queries, qrels, seed, threads)
        for multiplier in _COUNT_MULTIPLIERS
    }
    multiplier = max(results, key=lambda multiplier: results[multiplier].ndcg)
    k1, b = results[multiplier].k1, results[multiplier].b
    progress.log_message(
        f"Tuned HDCT on {len(qrels):,} training queries: k1={k1:g}, b={b:g}, with {multiplier} times the counts."
    )
    return multiplier, k1, b
