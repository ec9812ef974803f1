"""Relevance labels for real queries, from teacher rerankers."""

import numpy as np

from lcerank import progress
from lcerank.data import Qrels, Queries, sample_queries
from lcerank.data.ragged import compute_segment_ids
from lcerank.errors import InputError
from lcerank.labels.source import LabellingTask, LabelSet, LabelSource, Provenance
from lcerank.nn.hub import get_public_name
from lcerank.reranking.finetuning.distillation import Teacher

DEFAULT_TEACHER = "cross-encoder/ms-marco-MiniLM-L12-v2"

_CANDIDATE_COUNT, _QUERY_BATCH_SIZE = 10, 50
_LOGIT_MARGIN = 0.5  # A document this close to the top score is as likely to be relevant, and must not be a negative.


def judge_queries(task: LabellingTask, queries: Queries, model_names: tuple[str, ...]) -> LabelSet:
    """Label as relevant each query's BM25 candidates with the highest mean score from `model_names`."""
    corpus, teachers = task.corpus, [Teacher(name, task.runtime) for name in model_names]
    sample = {query_id: queries[query_id] for query_id in sample_queries(queries, task.max_queries, task.seed)}
    candidates = task.search_bm25(sample, _CANDIDATE_COUNT)
    query_ids = [candidates.query_ids[index] for index in np.flatnonzero(np.diff(candidates.offsets))]
    if not query_ids:
        raise InputError("No query shares a term with any document, so none can be labelled. Check both files.")
    progress.log_message(f"Labelling up to {len(query_ids):,} queries with the teacher.")
    qrels: Qrels = {}
    for batch in task.iterate_batches(query_ids, _QUERY_BATCH_SIZE):
        run = candidates.select(batch)
        query_indices, rows = compute_segment_ids(run.offsets), run.docs.astype(np.int64)
        texts = np.array([queries[query_id] for query_id in batch], object)[query_indices]
        scores = np.mean([teacher.score_pairs(corpus, texts, rows) for teacher in teachers], axis=0)
        is_relevant = scores >= np.maximum.reduceat(scores, run.offsets[:-1])[query_indices] - _LOGIT_MARGIN
        doc_ids = corpus.parent_ids.take(corpus.parent_indices[rows[is_relevant]]).to_pylist()
        for query_index, doc_id in zip(query_indices[is_relevant], doc_ids, strict=True):
            qrels.setdefault(batch[query_index], {})[doc_id] = 1
        if len(qrels) % (4 * _QUERY_BATCH_SIZE) == 0:
            progress.log_message(f"Labelled {len(qrels):,} of {len(query_ids):,} queries.")
    public_names = " and ".join(map(get_public_name, model_names))
    note = f"The labels are model-made: {public_names} chose the relevant documents of {len(qrels):,} of your queries."
    return LabelSet(queries, qrels, Provenance(LabelSource.TEACHER_JUDGE, model_names), note)
