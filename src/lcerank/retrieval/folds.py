"""Two-fold cross-fitting, which gives each training query a retriever that has not trained on it."""

from dataclasses import replace
from typing import NamedTuple

from lcerank.data import sample_queries
from lcerank.data.duplicates import normalize_text
from lcerank.errors import InputError
from lcerank.retrieval.spec import BuildContext, TrainingLabels


class Fold(NamedTuple):
    context: BuildContext  # Its labels exclude `held_out_labels`.
    held_out_labels: TrainingLabels


def create_folds(context: BuildContext) -> list[Fold]:
    """Split the queries that have a relevant document in half. Queries with equal normalised text are in one half.

    Each fold gets half of `context.training_seconds`.
    """
    queries, qrels = context.labels or ({}, {})
    texts = {
        query_id: normalize_text(queries[query_id])
        for query_id, grades in qrels.items()
        if queries.get(query_id, "").strip() and any(grade > 0 for grade in grades.values())
    }
    shuffled_texts = sample_queries(texts.values(), None, context.seed)
    if len(shuffled_texts) < 2:
        raise InputError(
            f"Tuning this retriever requires at least 2 distinct training queries with a relevant document; got "
            f"{len(shuffled_texts)}. Check --qrels, or choose another --retriever."
        )
    first_half, second_half = (
        TrainingLabels(queries, {query_id: qrels[query_id] for query_id, text in texts.items() if text in half})
        for half in (set(shuffled_texts[::2]), set(shuffled_texts[1::2]))
    )
    fold_seconds = context.training_seconds and context.training_seconds / 2
    return [
        Fold(replace(context, labels=labels, training_seconds=fold_seconds), held_out_labels)
        for labels, held_out_labels in ((first_half, second_half), (second_half, first_half))
    ]
