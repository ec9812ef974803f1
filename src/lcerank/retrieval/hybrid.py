"""The retriever `hybrid`: a weighted fusion of BM25 and dense retrieval."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lcerank.config.runtime import RuntimeConfig
from lcerank.config.settings import FRACTION, declare_setting
from lcerank.retrieval.dense.config import DenseConfig
from lcerank.retrieval.dense.spec import build_dense, load_dense
from lcerank.retrieval.lexical.config import BM25Config
from lcerank.retrieval.lexical.specs import build_bm25
from lcerank.retrieval.spec import BuildContext, RetrieverSpec, SavedIndex, TrainingLabels
from lcerank.retrieval.tags import compute_retriever_tag
from lcerank.storage.hashing import compute_content_hash

if TYPE_CHECKING:
    from lcerank.data import Queries, Run
    from lcerank.retrieval.dense.retriever import DenseRetriever
    from lcerank.retrieval.inverted_index import InvertedIndex

_MIN_DEPTH = 100  # Each retriever returns at least this many, so that a small k does not change the score scale.


@dataclass(frozen=True, kw_only=True)
class HybridConfig(DenseConfig, BM25Config):
    dense_weight: float | None = declare_setting(
        None, FRACTION, "weight of the dense scores (default: tuned on the training labels, or else 0.5)"
    )


class HybridRetriever:
    """Min-max normalises both retrievers' scores, and weights them by `dense_weight` and `1 - dense_weight`."""

    def __init__(self, dense: DenseRetriever, config: HybridConfig, context: BuildContext) -> None:
        self.index, self.dense = dense.index, dense
        self.lexical = build_bm25(self.index, config, context)
        self.dense_weight = 0.5 if config.dense_weight is None else float(config.dense_weight)
        if config.dense_weight is None and context.labels:
            self.dense_weight = self._tune_dense_weight(context.labels, context.seed)
        self.settings = self.lexical.settings | dense.settings | {"dense_weight": self.dense_weight}
        self.tag = compute_retriever_tag("hybrid", self.settings, self.index.language)

    @property
    def fingerprint(self) -> str:
        return compute_content_hash([self.lexical.fingerprint, self.dense.fingerprint, self.dense_weight])

    def search(self, queries: Queries, k: int = 100) -> Run:
        from lcerank.retrieval.fusion import fuse
        from lcerank.retrieval.retriever import check_k

        check_k(k)
        runs = self._search_both(queries, max(k, _MIN_DEPTH))
        return fuse(runs, weights=[1 - self.dense_weight, self.dense_weight], k=k).with_tag(self.tag)

    def _tune_dense_weight(self, labels: TrainingLabels, seed: int) -> float:
        from lcerank.retrieval.arrays import get_or_compute_arrays
        from lcerank.retrieval.fusion import fit_weights
        from lcerank.retrieval.lexical.tuning import sample_training_labels

        queries, qrels = sample_training_labels(*labels, seed)
        corpus = self.index.corpus.match_qrels_granularity(qrels)
        _, dense_weight = get_or_compute_arrays(
            "tuning",
            [self.lexical.fingerprint, self.dense.fingerprint, queries, qrels],
            lambda: fit_weights(
                [run.by_document(corpus) for run in self._search_both(queries, _MIN_DEPTH)], qrels, "training"
            ),
        )
        return float(dense_weight)

    def _search_both(self, queries: Queries, depth: int) -> list[Run]:
        return [self.lexical.search(queries, depth), self.dense.search(queries, depth)]


def _build_hybrid(index: InvertedIndex, config: HybridConfig, context: BuildContext) -> HybridRetriever:
    return HybridRetriever(build_dense(index, config, context), config, context)


def _load_hybrid(
    index: InvertedIndex, config: HybridConfig, saved: SavedIndex, runtime: RuntimeConfig
) -> HybridRetriever:
    return HybridRetriever(load_dense(index, config, saved, runtime), config, BuildContext(runtime))


HYBRID_SPEC = RetrieverSpec(
    "hybrid",
    HybridConfig,
    _build_hybrid,
    lambda retriever, directory: retriever.dense.save(directory),
    _load_hybrid,
    learned_settings=("dense_weight",),
    rebuild_settings=("dense_model",),
)
