"""The registry entries `bm25`, `bm25-tuned` and `ql`."""

from typing import TYPE_CHECKING

from lcerank.config.runtime import RuntimeConfig
from lcerank.config.settings import Config
from lcerank.errors import InputError
from lcerank.retrieval.lexical.config import BM25Config, QueryLikelihoodConfig
from lcerank.retrieval.spec import BuildContext, IndexRetriever, RetrieverSpec, SavedIndex

if TYPE_CHECKING:
    from lcerank.retrieval.inverted_index import InvertedIndex


def build_bm25(index: InvertedIndex, config: BM25Config, context: BuildContext) -> IndexRetriever:
    from lcerank.retrieval.lexical.bm25 import BM25

    return BM25(index, config.k1, config.b, context.runtime.threads)


def _build_tuned_bm25(index: InvertedIndex, config: Config, context: BuildContext) -> IndexRetriever:
    from lcerank.retrieval.lexical.tuning import tune_bm25

    if not context.labels:
        raise InputError("The retriever bm25-tuned requires labels. Pass training queries and their --qrels.")
    return tune_bm25(index, *context.labels, context.seed, context.runtime.threads)


def _load_tuned_bm25(
    index: InvertedIndex, config: Config, saved_index: SavedIndex, runtime: RuntimeConfig
) -> IndexRetriever:
    return build_bm25(index, BM25Config(**saved_index.retriever_settings), BuildContext(runtime))


def _build_query_likelihood(
    index: InvertedIndex, config: QueryLikelihoodConfig, context: BuildContext
) -> IndexRetriever:
    from lcerank.retrieval.lexical.query_likelihood import QueryLikelihood

    return QueryLikelihood(index, config.mu, context.runtime.threads)


BM25_SPEC = RetrieverSpec("bm25", BM25Config, build_bm25)
TUNED_BM25_SPEC = RetrieverSpec(
    "bm25-tuned", Config, _build_tuned_bm25, load=_load_tuned_bm25, learned_settings=("k1", "b"), tag_kind="bm25"
)
QUERY_LIKELIHOOD_SPEC = RetrieverSpec("ql", QueryLikelihoodConfig, _build_query_likelihood)
