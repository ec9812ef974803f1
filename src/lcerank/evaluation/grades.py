"""Ranked lists as flat arrays of relevance grades, the input of every measure."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data import Qrels, Run

UNJUDGED = -1  # trec_eval treats any negative grade as unjudged.


@dataclass(frozen=True)
class GradedRanking:
    """One entry per ranked document, ordered by query and then by rank. `ranks` start at 1."""

    query_count: int
    query_indices: np.ndarray
    ranks: np.ndarray
    grades: np.ndarray

    @classmethod
    def from_sizes(cls, sizes: np.ndarray, grades: np.ndarray) -> GradedRanking:
        """Assign consecutive `grades` to queries, `sizes[i]` of them to query i."""
        query_indices = np.repeat(np.arange(len(sizes)), sizes)
        return cls(len(sizes), query_indices, compute_cumulative_counts(query_indices), grades)

    def filter_by_rank(self, max_rank: int | None) -> GradedRanking:
        return self if max_rank is None else self._apply_mask(self.ranks <= max_rank)

    def filter_by_grade(self, min_grade: int) -> GradedRanking:
        """Return the entries with at least `min_grade`, which keep their original ranks."""
        return self._apply_mask(self.grades >= min_grade)

    def sum_by_query(self, values: np.ndarray | None = None) -> np.ndarray:
        """Return each query's sum of `values`, or its entry count if `values` is None."""
        return np.bincount(self.query_indices, values, minlength=self.query_count).astype(np.float64)

    def _apply_mask(self, mask: np.ndarray) -> GradedRanking:
        return GradedRanking(self.query_count, self.query_indices[mask], self.ranks[mask], self.grades[mask])


def compute_cumulative_counts(query_indices: np.ndarray) -> np.ndarray:
    """Number the entries of each query from 1. `query_indices` is sorted."""
    sizes = np.bincount(query_indices)
    return np.arange(1, len(query_indices) + 1) - (np.cumsum(sizes) - sizes)[query_indices]


def grade_run(qrels: Qrels, run: Run) -> tuple[GradedRanking, GradedRanking]:
    """Return the ranking of `run` and the ideal ranking, for the queries of the non-empty `qrels` in their order."""
    sizes = np.array([len(labels) for labels in qrels.values()])
    query_indices = np.repeat(np.arange(len(qrels)), sizes)
    grades = np.array([grade for labels in qrels.values() for grade in labels.values()])
    ideal = GradedRanking.from_sizes(sizes, grades[np.lexsort((-grades, query_indices))])

    # Dictionary-encode the judged documents, so that a (query, document) pair is one integer key.
    judged = pa.array([doc for labels in qrels.values() for doc in labels], run.doc_ids.type).dictionary_encode()
    judged_keys = query_indices * len(judged.dictionary) + judged.indices.to_numpy()
    order = np.argsort(judged_keys)
    judged_keys, grades = judged_keys[order], grades[order]

    run = run.select(list(qrels))
    ranking = GradedRanking.from_sizes(np.diff(run.offsets), np.full(len(run.docs), UNJUDGED, grades.dtype))
    document_codes = pc.index_in(run.doc_ids, value_set=judged.dictionary).fill_null(-1).to_numpy()[run.docs]
    result_indices = np.flatnonzero(document_codes >= 0)
    result_keys = ranking.query_indices[result_indices] * len(judged.dictionary) + document_codes[result_indices]
    key_indices = np.minimum(np.searchsorted(judged_keys, result_keys), len(judged_keys) - 1)
    ranking.grades[result_indices] = np.where(judged_keys[key_indices] == result_keys, grades[key_indices], UNJUDGED)
    return ranking, ideal
