"""The registry entry `dense`."""

from typing import TYPE_CHECKING

from lcerank.config.runtime import RuntimeConfig
from lcerank.retrieval.dense.config import DenseConfig
from lcerank.retrieval.spec import BuildContext, RetrieverSpec, SavedIndex

if TYPE_CHECKING:
    from lcerank.retrieval.dense.retriever import DenseRetriever
    from lcerank.retrieval.inverted_index import InvertedIndex


def build_dense(index: InvertedIndex, config: DenseConfig, context: BuildContext) -> DenseRetriever:
    from lcerank.retrieval.dense.retriever import DenseRetriever

    return DenseRetriever(index, config, context.runtime, context.saved_index)


def load_dense(
    index: InvertedIndex, config: DenseConfig, saved_index: SavedIndex, runtime: RuntimeConfig
) -> DenseRetriever:
    from lcerank.retrieval.dense.retriever import DenseRetriever

    return DenseRetriever(index, config, runtime, saved_index, require_same_model=True)


DENSE_SPEC = RetrieverSpec(
    "dense",
    DenseConfig,
    build_dense,
    lambda retriever, directory: retriever.save(directory),
    load_dense,
    rebuild_settings=("dense_model",),
)
