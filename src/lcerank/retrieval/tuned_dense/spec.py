"""The registry entries `dense-tuned` and `hybrid-tuned`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError
from lcerank.retrieval.hybrid import HybridRetriever
from lcerank.retrieval.spec import BuildContext, RetrieverSpec, SavedIndex
from lcerank.retrieval.tuned_dense.config import BiEncoderTrainingConfig, TunedDenseConfig, TunedHybridConfig

if TYPE_CHECKING:
    from lcerank.retrieval.inverted_index import InvertedIndex
    from lcerank.retrieval.tuned_dense.retriever import TunedDenseRetriever

_REBUILD_SETTINGS = ("dense_model", *BiEncoderTrainingConfig.get_setting_names())


def _build_dense(index: InvertedIndex, config: TunedDenseConfig, context: BuildContext) -> TunedDenseRetriever:
    if not context.labels:
        raise InputError("A tuned dense retriever needs labels to train on: pass training queries and their --qrels.")
    from lcerank.retrieval.tuned_dense.retriever import TunedDenseRetriever
    from lcerank.retrieval.tuned_dense.training import get_or_train_model

    model_directory = get_or_train_model(index, config, context.labels, context)
    return TunedDenseRetriever(index, config, context.runtime, model_directory)


def _load_dense(
    index: InvertedIndex, config: TunedDenseConfig, saved: SavedIndex, runtime: RuntimeConfig
) -> TunedDenseRetriever:
    from lcerank.retrieval.tuned_dense.retriever import MODEL_DIRECTORY, TunedDenseRetriever

    return TunedDenseRetriever(index, config, runtime, saved.directory / MODEL_DIRECTORY, saved)


def _build_hybrid(index: InvertedIndex, config: TunedHybridConfig, context: BuildContext) -> HybridRetriever:
    from lcerank.retrieval.folds import create_folds

    if config.dense_weight is None and context.labels:
        # A bi-encoder overfits its training queries, so the weight is fitted with one that has not trained on them.
        fold = create_folds(context)[0]
        fold_dense = _build_dense(index, config, fold.context)
        fold_hybrid = HybridRetriever(fold_dense, config, replace(context, labels=fold.held_out_labels))
        config = config.replace(dense_weight=fold_hybrid.dense_weight)
    return HybridRetriever(_build_dense(index, config, context), config, context)


def _load_hybrid(
    index: InvertedIndex, config: TunedHybridConfig, saved: SavedIndex, runtime: RuntimeConfig
) -> HybridRetriever:
    return HybridRetriever(_load_dense(index, config, saved, runtime), config, BuildContext(runtime))


TUNED_DENSE_SPEC = RetrieverSpec(
    "dense-tuned",
    TunedDenseConfig,
    _build_dense,
    lambda retriever, directory: retriever.save(directory),
    _load_dense,
    learned_settings=("tuned_model",),
    rebuild_settings=_REBUILD_SETTINGS,
    tag_kind="dense",
    requires_cross_fitting=True,
)
TUNED_HYBRID_SPEC = RetrieverSpec(
    "hybrid-tuned",
    TunedHybridConfig,
    _build_hybrid,
    lambda retriever, directory: retriever.dense.save(directory),
    _load_hybrid,
    learned_settings=("tuned_model", "dense_weight"),
    rebuild_settings=_REBUILD_SETTINGS,
    tag_kind="hybrid",
    requires_cross_fitting=True,
)
