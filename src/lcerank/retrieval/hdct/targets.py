"""The term weighter's targets: the fraction of a document's queries that contain each term."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data import Corpus, Qrels, Queries
from lcerank.errors import InputError
from lcerank.retrieval.hdct.passages import Passage
from lcerank.retrieval.inverted_index import InvertedIndex

QueriesByRow = Mapping[int, Sequence[str]]  # Maps a corpus row to its relevant queries, or to its title.


def group_queries_by_row(corpus: Corpus, queries: Queries, qrels: Qrels) -> QueriesByRow:
    corpus, queries_by_id = corpus.match_qrels_granularity(qrels), defaultdict(list)
    for query_id, grades in qrels.items():
        for document_id in (document_id for document_id, grade in grades.items() if grade > 0):
            queries_by_id[document_id].append(queries[query_id])
    ids = corpus.parent_ids.take(corpus.parent_indices)
    rows = np.flatnonzero(pc.is_in(ids, pa.array(queries_by_id, ids.type)))
    if not len(rows):
        raise InputError("No relevant document of the qrels is in the corpus. Pass the qrels of this corpus.")
    return {
        row: queries_by_id[document_id]
        for row, document_id in zip(rows.tolist(), ids.take(rows).to_pylist(), strict=True)
    }


def get_titles_by_row(corpus: Corpus) -> QueriesByRow:
    titles = corpus.get_texts(np.arange(len(corpus)), ["title"])
    queries_by_row = {row: [title] for row, title in enumerate(titles) if title.strip()}
    if not queries_by_row:
        raise InputError("hdct requires labelled queries or document titles; found neither. Pass --qrels.")
    return queries_by_row


def compute_query_frequencies(queries_by_row: QueriesByRow, index: InvertedIndex) -> np.ndarray:
    """Return, for each term, the fraction of all distinct queries that contain it."""
    texts = {text: text for queries in queries_by_row.values() for text in queries}
    return np.bincount(index.match(texts).terms, minlength=len(index.postings.terms)) / len(texts)


def compute_targets(
    passages: Sequence[Passage], queries_by_row: QueriesByRow, index: InvertedIndex
) -> list[np.ndarray]:
    """Return a target from 0 to 1 for each word of each passage."""
    texts = list(dict.fromkeys(text for passage in passages for text in queries_by_row[passage.row]))
    matches = index.match(dict(zip(texts, texts, strict=True)))
    terms_by_query = dict(zip(texts, np.split(matches.terms, matches.starts[1:-1]), strict=True))
    targets = []
    for passage in passages:
        queries = queries_by_row[passage.row]
        query_counts = Counter(term for query in queries for term in terms_by_query[query].tolist())
        targets.append(np.array([query_counts[term] for term in passage.terms.tolist()], np.float32) / len(queries))
    return targets
