"""The benchmark's inputs: collections and their BM25 candidates."""

import os
from functools import cache, partial
from pathlib import Path

from bench.cache import get_or_create_directory
from bench.rerankers import Call
from bench.synthetic import write_collection
from lcerank.data import Corpus, Queries, Run, read_qrels, read_queries, sample_queries
from lcerank.retrieval import Index

# The directory in LCERANK_DATA, and the mean word count and document count of its synthetic substitute.
_COLLECTIONS = {
    "short": ("trec-dl19", 55, 10000),
    "medium": ("fairytaleqa", 145, 4000),
    "long": ("fairytaleqa-stories", 2000, 300),
}


class Collection:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.corpus = Corpus.read(directory)
        self.queries = read_queries(directory / "queries.jsonl")
        self._index = Index.build(self.corpus)

    def sample_queries(self, split: str, limit: int) -> Queries:
        """Return up to `limit` queries in a seeded order, from `split` if the collection has splits."""
        qrels_path = self.directory / f"qrels/{split}.tsv"
        ids = list(read_qrels(qrels_path) if qrels_path.exists() else self.queries)
        return {query: self.queries[query] for query in sample_queries(ids, limit, 0)}

    def search(self, queries: Queries, k: int) -> Run:
        return self._index.search(queries, k=k).bind(self.corpus)

    def build_calls(self, call_size: int, call_count: int, split: str = "dev") -> list[Call]:
        """Return up to `call_count` calls of exactly `call_size` candidates, each for a different query."""
        run = self.search(self.sample_queries(split, 750), call_size)
        query_ranges = zip(run.query_ids, run.offsets[:-1], run.offsets[1:], strict=True)
        rows_by_query = {
            self.queries[query]: run.docs[start:end] for query, start, end in query_ranges if end - start == call_size
        }
        return [(query, self.corpus.get_texts(rows)) for query, rows in list(rows_by_query.items())[:call_count]]


@cache
def load_collection(text_kind: str, synthetic: bool) -> Collection:
    name, *size = _COLLECTIONS[text_kind]
    if synthetic:
        return Collection(get_or_create_directory(f"synthetic-{text_kind}", size, partial(write_collection, *size)))
    return Collection(Path(os.environ["LCERANK_DATA"], name))
