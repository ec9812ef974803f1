"""The public index: an inverted index that builds retrievers by name."""

from typing import Any

from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Queries, Run
from lcerank.errors import InputError
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.registry import DEFAULT_RETRIEVER, RetrieverConfig, build_retriever
from lcerank.retrieval.spec import BuildContext, IndexRetriever, TrainingLabels


class Index(InvertedIndex):
    """A searchable corpus. Create one with `Index.build` or `Index.load`."""

    def retriever(self, name: str = DEFAULT_RETRIEVER, **settings: Any) -> IndexRetriever:
        """Build the retriever `name`. One that learns from labels also takes `train_queries`, `qrels` and `seed`."""
        return build_retriever(self, name, *parse_retriever_keywords(settings))

    def search(self, queries: Queries, k: int = 100, retriever: str = DEFAULT_RETRIEVER, **settings: Any) -> Run:
        """Build `retriever` and search with it. For many small calls, reuse the result of `Index.retriever`."""
        if "qrels" in settings:
            settings.setdefault("train_queries", queries)
        return self.retriever(retriever, **settings).search(queries, k)


def parse_retriever_keywords(keywords: dict[str, Any]) -> tuple[RetrieverConfig, BuildContext]:
    """Parse the `keywords` of `Index.retriever` or `open_index`, removing all but the retriever's settings."""
    queries, qrels = keywords.pop("train_queries", None), keywords.pop("qrels", None)
    if (queries is None) != (qrels is None):
        raise InputError("Training labels require both --qrels and --train-queries. Pass both or neither.")
    labels = None if qrels is None else TrainingLabels(queries, qrels)
    context = BuildContext(RuntimeConfig.pop_from(keywords), keywords.pop("seed", None) or 0, labels)
    return RetrieverConfig(keywords), context
