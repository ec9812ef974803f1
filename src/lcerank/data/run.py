"""Ranked results for many queries, as arrays."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from lcerank.config.data import Columns, ReadOptions
from lcerank.data.corpus import Corpus
from lcerank.data.ragged import (
    batch_segments,
    compute_offsets,
    compute_segment_ids,
    concatenate_ranges,
    find_unique_rows,
)
from lcerank.data.readers.records import Source
from lcerank.data.readers.run_files import DEFAULT_TAG, read_run, write_run
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath, write_file

_RESULT_BATCH_SIZE = 1 << 20


class Run:
    """Query i's results are `docs[offsets[i] : offsets[i + 1]]`: indices into `doc_ids`, aligned with `scores`.

    They are in trec_eval's order: score descending, then document id descending. The constructor assumes this
    order; `from_arrays` sorts. `tag` identifies the retriever that produced the scores, as in a TREC run's last column.
    """

    def __init__(
        self,
        query_ids: Sequence[str],
        offsets: ArrayLike,
        docs: ArrayLike,
        scores: ArrayLike,
        doc_ids: pa.Array,
        tag: str | None = None,
    ) -> None:
        self.query_ids = list(query_ids)
        self.offsets = np.asarray(offsets, np.int64)
        self.docs = np.asarray(docs, np.int32)
        self.scores = np.asarray(scores, np.float64)
        self.doc_ids = doc_ids
        self.tag = tag

    def with_tag(self, tag: str | None) -> Run:
        return Run(self.query_ids, self.offsets, self.docs, self.scores, self.doc_ids, tag)

    @classmethod
    def from_arrays(
        cls, query_ids: Sequence[str], offsets: ArrayLike, docs: ArrayLike, scores: ArrayLike, doc_ids: pa.Array
    ) -> Run:
        """Create a run from results in any order within each query."""
        run = cls(query_ids, offsets, docs, scores, doc_ids)
        for index in np.flatnonzero(~np.isfinite(run.scores))[:1]:
            query, document = run.query_ids[compute_segment_ids(run.offsets)[index]], doc_ids[run.docs[index]].as_py()
            raise InputError(f"Query {query!r} scores {document!r} as {run.scores[index]}. Scores must be finite.")
        sorted_run = cls(query_ids, offsets, run.docs.copy(), run.scores.copy(), doc_ids)
        for block in batch_segments(run.offsets, _RESULT_BATCH_SIZE):
            result_slice = slice(run.offsets[block.start], run.offsets[block.stop])
            query_indices = compute_segment_ids(run.offsets[block.start : block.stop + 1])
            _sort_results(query_indices, sorted_run.docs[result_slice], sorted_run.scores[result_slice], doc_ids)
        return sorted_run

    @classmethod
    def from_dict(cls, results: Mapping[str, Mapping[str, float]]) -> Run:
        """Create a run from `{query id: {document id: score}}`."""
        ids = pa.array([str(doc) for hits in results.values() for doc in hits], pa.large_string()).dictionary_encode()
        scores = [score for hits in results.values() for score in hits.values()]
        offsets = compute_offsets([len(hits) for hits in results.values()])
        return cls.from_arrays(list(map(str, results)), offsets, ids.indices.to_numpy(), scores, ids.dictionary)

    @classmethod
    def read(cls, source: Source, columns: Columns | None = None, **read_options: Any) -> Run:
        """Read a TREC run or a table. If `source` has only ranks, as in MS MARCO, a score is the negated rank."""
        arrays, tag = read_run(source, ReadOptions.convert(columns, **read_options))
        return cls.from_arrays(*arrays).with_tag(tag)

    @property
    def fingerprint(self) -> str:
        """A hash of the queries, their documents and the scores."""
        hasher = hashlib.sha256(repr(self.query_ids).encode())
        for array in self.offsets, self.scores:
            hasher.update(np.ascontiguousarray(array).data)
        for start in range(0, len(self.docs), _RESULT_BATCH_SIZE):
            ids = self.doc_ids.take(self.docs[start : start + _RESULT_BATCH_SIZE]).cast(pa.large_string())
            id_offsets = np.frombuffer(ids.buffers()[1], np.int64, len(ids) + 1)
            hasher.update(id_offsets.data)
            hasher.update(ids.buffers()[2][: id_offsets[-1]])
        return hasher.hexdigest()

    def to_dict(self) -> dict[str, dict[str, float]]:
        """Return `{query id: {document id: score}}`, in rank order."""
        hits = list(zip(self.doc_ids.take(self.docs).to_pylist(), self.scores.tolist(), strict=True))
        return {query: dict(hits[self.offsets[i] : self.offsets[i + 1]]) for i, query in enumerate(self.query_ids)}

    def write(self, path: StrPath, tag: str | None = None, overwrite: bool = False, *, format: str = "trec") -> None:
        """Write a TREC run that trec_eval reads in this order or, with the format "msmarco", an MS MARCO ranking."""
        tag = tag or self.tag or DEFAULT_TAG
        with write_file(path, overwrite) as stream:
            write_run(stream, (self.query_ids, self.offsets, self.docs, self.scores, self.doc_ids), tag, format)

    def bind(self, corpus: Corpus) -> Run:
        """Return the run with `docs` as row indices of `corpus`, which must contain every listed document."""
        if self.doc_ids is corpus.ids:
            return self
        listed_docs = find_unique_rows(self.docs, len(self.doc_ids))
        rows = np.zeros(len(self.doc_ids), np.int32)
        rows[listed_docs] = corpus.get_rows(self.doc_ids.take(listed_docs))
        return Run(self.query_ids, self.offsets, rows[self.docs], self.scores, corpus.ids, self.tag)

    def by_document(self, corpus: Corpus) -> Run:
        """Return each document's best chunk under the document's id, or this run if `corpus` is not chunked."""
        if not corpus.is_chunked or self.doc_ids is corpus.parent_ids:
            return self
        try:
            docs, document_count = corpus.parent_indices[self.bind(corpus).docs], len(corpus.parent_ids)
        except InputError:
            listed_docs = self.doc_ids.take(find_unique_rows(self.docs, len(self.doc_ids)))
            if pc.all(pc.is_in(listed_docs, corpus.parent_ids)).as_py():  # The run already has parent ids.
                return self
            raise
        query_indices = compute_segment_ids(self.offsets)
        best_indices = np.sort(np.unique(query_indices * document_count + docs, return_index=True)[1])
        offsets = compute_offsets(np.bincount(query_indices[best_indices], minlength=len(self.query_ids)))
        return Run.from_arrays(
            self.query_ids, offsets, docs[best_indices], self.scores[best_indices], corpus.parent_ids
        )

    def select(self, query_ids: Iterable[str]) -> Run:
        """Return the results of `query_ids`, in that order. A query that is not in the run has no results."""
        query_ids = list(query_ids)
        if query_ids == self.query_ids:
            return self
        index_by_id = {query: i for i, query in enumerate(self.query_ids)}
        query_indices = np.array([index_by_id.get(query, -1) for query in query_ids], np.int64)
        sizes = np.append(np.diff(self.offsets), 0)[query_indices]
        return self._gather_results(query_ids, self.offsets[query_indices], sizes)

    def take_top(self, k: int) -> Run:
        """Return each query's top `k` results."""
        if k < 1:
            raise InputError(f"The depth `k` must be at least 1; got {k}.")
        sizes = np.diff(self.offsets)
        if k >= sizes.max(initial=0):
            return self
        return self._gather_results(self.query_ids, self.offsets[:-1], np.minimum(sizes, k))

    def drop_identical_ids(self) -> Run:
        """Return the run without the results whose document id equals their query's id, as BEIR evaluates."""
        identical_id_indices = (
            pc.index_in(pa.array(self.query_ids, self.doc_ids.type), self.doc_ids).fill_null(-1).to_numpy()
        )
        keep_mask = self.docs != np.repeat(identical_id_indices, np.diff(self.offsets))
        offsets = compute_offsets(keep_mask)[self.offsets]
        return Run(self.query_ids, offsets, self.docs[keep_mask], self.scores[keep_mask], self.doc_ids, self.tag)

    def search(self, queries: Mapping[str, str], k: int = 100) -> Run:
        """Return the top `k` stored results for the ids of `queries`, so that a run can be used as a retriever."""
        return self.select(queries).take_top(k)

    def rescore_top(self, depth: int, scores: ArrayLike) -> Run:
        """Return the run with new `scores` for `take_top(depth).docs`. Other results follow in their old order."""
        query_indices = compute_segment_ids(self.offsets)
        tail_ranks = np.arange(len(self.docs)) - self.offsets[query_indices] - depth + 1
        head_mask = tail_ranks <= 0
        new_scores = np.empty(len(self.docs))
        new_scores[head_mask] = np.asarray(scores, np.float64).reshape(head_mask.sum())
        min_head_scores = np.full(len(self.query_ids), np.inf)
        np.fmin.at(min_head_scores, query_indices[head_mask], new_scores[head_mask])
        tail_ceilings = min_head_scores[query_indices[~head_mask]]
        # The step between tail scores must be representable in float32, which trec_eval uses.
        steps = np.maximum(1, np.abs(tail_ceilings) * 2.0**-20)
        new_scores[~head_mask] = tail_ceilings - tail_ranks[~head_mask] * steps
        return Run.from_arrays(self.query_ids, self.offsets, self.docs, new_scores, self.doc_ids)

    def _gather_results(self, query_ids: list[str], starts: np.ndarray, sizes: np.ndarray) -> Run:
        offsets = compute_offsets(sizes)
        docs, scores = np.empty(offsets[-1], np.int32), np.empty(offsets[-1])
        for block in batch_segments(offsets, _RESULT_BATCH_SIZE):
            source_indices = concatenate_ranges(starts[block], sizes[block])
            result_slice = slice(offsets[block.start], offsets[block.stop])
            docs[result_slice], scores[result_slice] = self.docs[source_indices], self.scores[source_indices]
        return Run(query_ids, offsets, docs, scores, self.doc_ids, self.tag)

    def __repr__(self) -> str:
        return f"Run({len(self.query_ids):,} queries, {len(self.docs):,} results)"


def _sort_results(query_indices: np.ndarray, docs: np.ndarray, scores: np.ndarray, doc_ids: pa.Array) -> None:
    """Sort each query's `docs` and `scores` in place. Most runs are already sorted except for ties, a cheaper case."""
    same_query = query_indices[:-1] == query_indices[1:]
    if ((scores[:-1] < scores[1:]) & same_query).any():
        order = np.lexsort((-scores, query_indices))
        docs[:], scores[:] = docs[order], scores[order]
    follows_tie = np.append(False, (scores[:-1] == scores[1:]) & same_query)
    tied_indices = np.flatnonzero(follows_tie | np.roll(follows_tie, -1))
    if len(tied_indices):
        table = pa.table({"tie": np.cumsum(~follows_tie[tied_indices]), "id": doc_ids.take(docs[tied_indices])})
        order = pc.sort_indices(table, [("tie", "ascending"), ("id", "descending")]).to_numpy()
        docs[tied_indices] = docs[tied_indices[order]]
