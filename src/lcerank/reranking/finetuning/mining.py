"""Mines localized negatives: each query's negatives come from the top of its own first-stage results."""

from collections import Counter
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data import Corpus, Groups, Qrels, Queries, Run
from lcerank.data.duplicates import compute_text_hashes, normalize_text
from lcerank.data.ragged import RaggedArray, batch_segments, compute_offsets, compute_segment_ids, find_unique_rows
from lcerank.errors import InputError
from lcerank.progress import log_message

QUERIES_PER_GROUP = 4  # Each group still has a distinct query if mining discards three quarters of them.

_MIN_EXPECTED_GROUPS = 100
_RESULTS_PER_BLOCK = 1 << 20


def mine(
    run: Run,
    qrels: Qrels,
    corpus: Corpus,
    queries: Queries,
    *,
    depth: int = 100,
    positives: str = "retrieved",
    relevance_level: int = 1,
) -> Groups:
    """Return the positive and negative pools of the queries in `qrels`. The result's `counts` explains discarded ones.

    With `positives="retrieved"` both pools come from the top `depth`. With "all", the paper's rule, every positive
    is used, and the negatives are the top `depth` that remain once the positives are removed.

    A document is never a negative if it, or a copy of its text, is relevant to any query with the same text. In a
    corpus of chunks that holds for each chunk of a relevant document, and its best-ranked chunk is the positive.
    A document with the query's own text is not a negative either.
    """
    if positives not in ("retrieved", "all"):
        raise InputError(f"`positives` must be 'retrieved' or 'all'; got {positives!r}.")
    if depth < 1:
        raise InputError(f"`depth` must be at least 1; got {depth}.")
    query_ids = [query for query in qrels if queries.get(query, "").strip()]
    corpus = corpus.match_qrels_granularity(qrels)
    run = run.select(query_ids)
    run = (run.take_top(depth) if positives == "retrieved" else run).bind(corpus)
    relevant = _find_relevant_rows([qrels[query] for query in query_ids], corpus, relevance_level)
    miner = _Miner(corpus, run, relevant, [queries[query] for query in query_ids])

    counts = Counter(dict.fromkeys(("no_positive", "no_results", "not_retrieved", "no_negative", "false_negatives"), 0))
    query_blocks = batch_segments(run.offsets, _RESULTS_PER_BLOCK)
    results = [miner.mine_block(block, depth, positives == "all", counts) for block in query_blocks]
    usable_ids = list(compress(query_ids, (is_usable for mask, _, _ in results for is_usable in mask)))
    positive_pools = RaggedArray.concatenate([pools for _, pools, _ in results])
    negative_pools = RaggedArray.concatenate([pools for _, _, pools in results])
    groups = Groups(corpus, usable_ids, [queries[query] for query in usable_ids], positive_pools, negative_pools)
    groups.counts = {"queries": len(qrels), "kept": len(groups), "no_text": len(qrels) - len(query_ids), **counts}

    if not groups:
        raise InputError(
            f"Nothing to train on: {groups.format_summary()} {_suggest_remedy(groups.counts, depth, relevance_level)}"
        )
    log_message(groups.format_summary())
    if len(groups) < min(_MIN_EXPECTED_GROUPS, 0.8 * len(qrels)) or len(groups) < 0.5 * len(qrels):
        log_message(f"Few training queries remain. {_suggest_remedy(groups.counts, depth, relevance_level)}")
    return groups


def compute_search_depth(qrels: Qrels, depth: int, positives: str) -> int:
    """Return the results per query that `mine` can use: with `positives="all"`, `depth` plus the positives."""
    return depth + (min(max(map(len, qrels.values()), default=0), depth) if positives == "all" else 0)


def _find_relevant_rows(labels: list[dict[str, int]], corpus: Corpus, relevance_level: int) -> RaggedArray:
    """Return each query's relevant corpus rows, including every chunk of a chunked document."""
    ids = [[doc for doc in grades if grades[doc] >= relevance_level] for grades in labels]
    flat_ids = pa.array([doc for docs in ids for doc in docs], pa.large_string())
    document_indices = pc.index_in(flat_ids, corpus.parent_ids).fill_null(-1).to_numpy()
    documents = RaggedArray(compute_offsets([len(docs) for docs in ids]), document_indices).filter_rows(
        document_indices >= 0
    )
    chunks = RaggedArray(
        compute_offsets(np.bincount(corpus.parent_indices)),
        np.argsort(corpus.parent_indices, kind="stable").astype(np.int32),
    )
    rows = chunks.take(documents.rows)
    return RaggedArray(rows.offsets[documents.offsets], rows.rows)


class _Miner:
    """Vectorized over a block of queries, by packing each (query, document) pair of integers into one int64."""

    def __init__(self, corpus: Corpus, run: Run, relevant: RaggedArray, queries: list[str]) -> None:
        self.candidates, self.relevant = RaggedArray(run.offsets, run.docs), relevant
        self.document_indices = corpus.parent_indices  # For each row, the index of its source document.
        rows = find_unique_rows(np.concatenate([run.docs, relevant.rows]), len(corpus))
        self.text_hashes = compute_text_hashes(corpus, rows)  # For each of `rows`, the hash of its normalised text.
        query_texts = [normalize_text(query) for query in queries]
        self.query_hashes = np.array([hash(text) for text in query_texts], np.int64)
        # For each query. Equal for queries with equal normalised text.
        self.query_text_ids = pa.array(query_texts, pa.large_string()).dictionary_encode().indices.to_numpy()
        # For each row. Equal for equal texts, and -1 unless the text is a positive.
        keys = pa.array(self.text_hashes)
        self.positive_text_ids = pc.index_in(keys, keys.take(relevant.rows)).fill_null(-1).to_numpy()
        relevant_query_ids = self.query_text_ids[compute_segment_ids(relevant.offsets)]
        self._positive_keys = pa.array(_pack_keys(relevant_query_ids, self.positive_text_ids[relevant.rows]))

    def mine_block(
        self, block: slice, depth: int, include_unretrieved: bool, counts: Counter[str]
    ) -> tuple[np.ndarray, RaggedArray, RaggedArray]:
        """Return a mask of the usable queries in `block`, and their two pools. Add the others to `counts`."""
        indices = np.arange(block.start, block.stop)
        candidates, relevant = self.candidates.take(indices), self.relevant.take(indices)
        is_excluded = self.positive_text_ids[candidates.rows] >= 0
        possible_positives = candidates.filter_rows(is_excluded)
        candidate_keys = _pack_keys(
            self.query_text_ids[indices][compute_segment_ids(possible_positives.offsets)],
            self.positive_text_ids[possible_positives.rows],
        )
        is_excluded[is_excluded] = np.asarray(pc.is_in(candidate_keys, self._positive_keys))
        is_excluded |= (
            self.text_hashes[candidates.rows] == self.query_hashes[indices][compute_segment_ids(candidates.offsets)]
        )
        excluded, negatives = candidates.filter_rows(is_excluded), candidates.filter_rows(~is_excluded).take_top(depth)
        retrieved = excluded.filter_rows(
            np.isin(self._compute_document_keys(excluded), self._compute_document_keys(relevant))
        )
        counts["false_negatives"] += len(excluded.rows) - len(retrieved.rows)
        positives = self._select_positives(retrieved, relevant if include_unretrieved else None)

        is_usable = np.ones(len(indices), bool)
        required_pools = {
            "no_positive": relevant,
            "no_results": candidates,
            "not_retrieved": positives,
            "no_negative": negatives,
        }
        for reason, pools in required_pools.items():
            counts[reason] += int((is_usable & (pools.sizes == 0)).sum())
            is_usable &= pools.sizes > 0
        return is_usable, positives.take(np.flatnonzero(is_usable)), negatives.take(np.flatnonzero(is_usable))

    def _select_positives(self, retrieved: RaggedArray, relevant: RaggedArray | None) -> RaggedArray:
        """Return each `retrieved` document's best chunk, and every chunk of the unretrieved ones in `relevant`."""
        documents, first_indices = np.unique(self._compute_document_keys(retrieved), return_index=True)
        best = retrieved.filter_rows(np.isin(np.arange(len(retrieved.rows)), first_indices))
        if relevant is None:
            return best
        is_best = np.isin(
            _pack_keys(compute_segment_ids(relevant.offsets), relevant.rows),
            _pack_keys(compute_segment_ids(best.offsets), best.rows),
        )
        return relevant.filter_rows(is_best | ~np.isin(self._compute_document_keys(relevant), documents))

    def _compute_document_keys(self, pools: RaggedArray) -> np.ndarray:
        return _pack_keys(compute_segment_ids(pools.offsets), self.document_indices[pools.rows])


def _pack_keys(high_bits: np.ndarray, low_bits: np.ndarray) -> np.ndarray:
    return high_bits.astype(np.int64) << 32 | low_bits


def _suggest_remedy(counts: dict[str, int], depth: int, relevance_level: int) -> str:
    """Return the remedy for the most frequent reason in `counts` for discarding a query."""
    remedies = {
        "no_positive": f"Check that the qrels assign documents of this corpus a grade of {relevance_level} or more.",
        "no_text": "Pass the queries that match these qrels.",
        "no_results": "Pass a run that covers the training queries, under the ids that the qrels use.",
        "not_retrieved": (
            f"Try a larger --depth than {depth} (the run must be as deep), a better first stage, or --positives all."
        ),
        "no_negative": f"Try a larger --depth than {depth}, or a run with more results for each query.",
    }
    return remedies[max(remedies, key=counts.__getitem__)]
