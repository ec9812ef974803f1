"""The input and the output of a label source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from lcerank.config.runtime import DEFAULT_RUNTIME, RuntimeConfig
from lcerank.data import Corpus, Qrels, Queries, Run
from lcerank.retrieval import BM25, Index
from lcerank.retrieval.lexical.analysis import ENGLISH


class LabelSource(StrEnum):
    QUERY_GENERATION = auto()
    TEACHER_JUDGE = auto()


class Provenance(NamedTuple):
    source: LabelSource
    models: tuple[str, ...]


class LabelSet(NamedTuple):
    queries: Queries
    qrels: Qrels
    provenance: Provenance
    note: str  # Tells the user how the labels were generated.


@dataclass(frozen=True)
class LabellingTask:
    corpus: Corpus
    max_queries: int
    seed: int = 0
    language: str = ENGLISH
    runtime: RuntimeConfig = DEFAULT_RUNTIME
    is_out_of_time: Callable[[], bool] = lambda: False

    def search_bm25(self, queries: Queries, k: int) -> Run:
        index = Index.get_or_build_cached(self.corpus, self.runtime.threads, language=self.language)
        return BM25(index, threads=self.runtime.threads).search(queries, k)

    def iterate_batches[T](self, items: Sequence[T], batch_size: int) -> Iterator[Sequence[T]]:
        """Yield the first batch of `items`, and further batches until the time budget is used."""
        for start in range(0, len(items), batch_size):
            if start and self.is_out_of_time():
                return
            yield items[start : start + batch_size]
