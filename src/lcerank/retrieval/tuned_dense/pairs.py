"""A bi-encoder's training data: query-positive pairs, their hard negatives, and the mask of false negatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data import Corpus, Run
from lcerank.data.duplicates import compute_text_hashes, normalize_text
from lcerank.data.ragged import RaggedArray, compute_offsets, find_unique_rows
from lcerank.errors import InputError
from lcerank.retrieval.spec import TrainingLabels

type PositivesByQuery = Mapping[str, Sequence[str]]  # Relevant document ids by query text.


def collect_positives(labels: TrainingLabels) -> PositivesByQuery:
    """Return the relevant documents of each query that has any. Queries with equal normalised text are merged."""
    text_by_key: dict[str, str] = {}
    positives: dict[str, set[str]] = {}
    for query_id, grades in labels.qrels.items():
        text = labels.queries.get(query_id, "")
        if text.strip() and (document_ids := {document_id for document_id, grade in grades.items() if grade > 0}):
            positives.setdefault(text_by_key.setdefault(normalize_text(text), text), set()).update(document_ids)
    return {text: sorted(document_ids) for text, document_ids in positives.items()}


@dataclass(frozen=True)
class TrainingPairs:
    """Pair `i` is `queries[query_indices[i]]` with the corpus row `positive_rows[i]`."""

    corpus: Corpus
    queries: list[str]
    query_indices: np.ndarray
    positive_rows: np.ndarray
    negative_rows: list[np.ndarray]  # For each query.
    excluded_keys: list[np.ndarray]  # For each query: the text keys that must not be its negatives.
    row_keys: np.ndarray  # The text key of each corpus row that is in use. Copies have equal keys.

    def __len__(self) -> int:
        return len(self.positive_rows)

    @classmethod
    def create(cls, corpus: Corpus, positives: PositivesByQuery, run: Run) -> Self:
        """Take hard negatives from `run`, which has results for the queries of `positives` in the same order.

        A relevant document of several chunks is represented by its best-ranked chunk, or else by its first.
        """
        document_ids = pa.array([document for documents in positives.values() for document in documents], pa.string())
        indices = pc.index_in(document_ids, corpus.parent_ids).fill_null(-1).to_numpy()
        documents = RaggedArray(compute_offsets(list(map(len, positives.values()))), indices).filter_rows(indices >= 0)
        if not len(documents.rows):
            raise InputError("No training query has a relevant document in the corpus. Check the ids in --qrels.")
        chunks = RaggedArray(
            compute_offsets(np.bincount(corpus.parent_indices)), np.argsort(corpus.parent_indices, kind="stable")
        )
        row_keys = compute_text_hashes(
            corpus, find_unique_rows(np.concatenate([run.docs, chunks.take(documents.rows).rows]), len(corpus))
        )
        positive_rows, negative_rows, excluded_keys = [], [], []
        for query, relevant, candidates in zip(positives, documents, RaggedArray(run.offsets, run.docs), strict=True):
            excluded_keys.append(np.append(row_keys[chunks.take(relevant).rows], hash(normalize_text(query))))
            negative_rows.append(candidates[~np.isin(row_keys[candidates], excluded_keys[-1])])
            parents = corpus.parent_indices[candidates]
            positive_rows += [[*candidates[parents == document], chunks[document][0]][0] for document in relevant]
        query_indices = np.repeat(np.arange(len(positives)), documents.sizes)
        return cls(
            corpus, list(positives), query_indices, np.array(positive_rows), negative_rows, excluded_keys, row_keys
        )

    def sample_documents(
        self, pair_indices: np.ndarray, negative_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct rows of a batch, each pair's target index in them, and a [pairs, rows] mask.

        The mask is true for a row that is neither the pair's target nor a valid negative of its query.
        """
        query_indices = self.query_indices[pair_indices]
        negatives = [rng.permutation(self.negative_rows[index])[:negative_count] for index in query_indices]
        rows, inverse = np.unique(np.concatenate([self.positive_rows[pair_indices], *negatives]), return_inverse=True)
        targets = inverse[: len(pair_indices)]
        mask = np.stack([np.isin(self.row_keys[rows], self.excluded_keys[index]) for index in query_indices])
        mask[np.arange(len(targets)), targets] = False
        return rows, targets, mask
