"""Detection of unjudged candidates that are near-duplicates of a positive."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset, Qrels, Run
from lcerank.data.duplicates import normalize_text
from lcerank.workflows.check.diagnostic import DataDiagnostic, format_example
from lcerank.workflows.check.labels import get_relevant_ids

_SEARCH_DEPTH = 10  # A near-duplicate ranks close to its positive, and affects the measures only in the top ranks.
_MAX_POSITIVES_PER_QUERY = 10
_MAX_COMPARED_CHARACTERS = 2000
_BIGRAM_OVERLAP_THRESHOLD = 0.7
_WORD_PATTERN = re.compile(r"[^\W\u3040-\u9fff]+|\w")  # Each Chinese or Japanese character is one word.


def split_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(normalize_text(text))


class _TextFeatures(NamedTuple):
    words: set[str]
    bigrams: set[tuple[str, str]]

    @classmethod
    def from_text(cls, text: str) -> _TextFeatures:
        words = split_words(text[:_MAX_COMPARED_CHARACTERS])
        return cls(set(words), set(itertools.pairwise(words)))

    def is_near_duplicate(self, positive: _TextFeatures, query_words: set[str]) -> bool:
        """Compare bigrams, and require the `query_words` of `positive`: templated pages differ only in those words."""
        has_overlap = len(self.bigrams & positive.bigrams) > _BIGRAM_OVERLAP_THRESHOLD * len(positive.bigrams)
        return has_overlap and query_words & positive.words <= self.words


def find_unlabelled_positives(dataset: Dataset, qrels: Qrels, run: Run, recipe: Recipe) -> Iterator[DataDiagnostic]:
    """Report likely false negatives in `run`, which is bound to the corpus and has a subset of the `qrels` queries."""
    corpus, run = dataset.corpus, run.take_top(_SEARCH_DEPTH)
    positives = _collect_positives(dataset, qrels, run.query_ids, recipe)
    positive_ids = list({doc for docs in positives.values() for doc in docs})
    row_by_id = dict(zip(positive_ids, corpus.find_rows(positive_ids).tolist(), strict=True))
    result_parent_ids = corpus.parent_ids.take(corpus.parent_indices[run.docs]).to_pylist()
    get_features = cache(lambda row: _TextFeatures.from_text(corpus.get_texts([row])[0]))

    matches = {}
    for query, (start, stop) in zip(run.query_ids, itertools.pairwise(run.offsets), strict=True):
        candidates = dict(zip(run.docs[start:stop].tolist(), result_parent_ids[start:stop], strict=True))
        # A chunked document has no row of its own, so its retrieved chunks represent it.
        positive_rows = [row for row, doc in candidates.items() if doc in positives[query]]
        positive_rows += [
            row_by_id[doc] for doc in positives[query] if row_by_id[doc] >= 0 and row_by_id[doc] not in positive_rows
        ]
        unjudged_rows = [row for row, doc in candidates.items() if doc not in qrels[query]]
        query_words = set(split_words(dataset.queries[query]))
        for row, positive in itertools.product(unjudged_rows, positive_rows[:_MAX_POSITIVES_PER_QUERY]):
            if get_features(row).is_near_duplicate(get_features(positive), query_words):
                matches[query] = row, positive
                break
    if matches:
        total, (query, matched_rows) = len(run.query_ids), next(iter(matches.items()))
        candidate_id, positive_id = corpus.ids.take(np.array(matched_rows)).to_pylist()
        reason = f"is a near-duplicate of {positive_id!r}"
        if candidate_id == positive_id:
            reason = "is relevant to another query with the same text"
        yield DataDiagnostic(
            "unlabelled_positives",
            len(matches),
            total,
            f"{len(matches):,} of {total:,} sampled queries have an unjudged document in their top {_SEARCH_DEPTH} "
            "that is probably relevant.",
            f"for query {format_example(query, dataset.queries[query])}, {candidate_id!r} {reason}",
            "Evaluation counts it as not relevant, and training may use it as a negative. "
            "Label it, or remove near-duplicates.",
            warning=len(matches) > 0.1 * total,
        )


def _collect_positives(dataset: Dataset, qrels: Qrels, query_ids: list[str], recipe: Recipe) -> dict[str, list[str]]:
    """Return, for each of `query_ids`, the relevant document ids of all queries with the same normalized text."""
    texts = {query: normalize_text(dataset.queries[query]) for query in qrels}
    requested_texts = {texts[query] for query in query_ids}
    positives_by_text: dict[str, list[str]] = defaultdict(list)
    for query, text in texts.items():
        if text in requested_texts:
            positives_by_text[text] += get_relevant_ids(qrels[query], recipe)
    return {query: positives_by_text[texts[query]] for query in query_ids}
