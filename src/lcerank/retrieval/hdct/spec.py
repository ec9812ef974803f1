"""The registry entry `hdct`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lcerank.config.runtime import RuntimeConfig
from lcerank.config.settings import BOOLEAN, MODEL, Config, declare_setting
from lcerank.retrieval.spec import BuildContext, IndexRetriever, RetrieverSpec, SavedIndex

if TYPE_CHECKING:
    from lcerank.retrieval.inverted_index import InvertedIndex

_POSTINGS_DIRECTORY = "hdct"


@dataclass(frozen=True, kw_only=True)
class HdctConfig(Config):
    weighter: str = declare_setting("google/bert_uncased_L-2_H-128_A-2", MODEL, "encoder that learns the term weights")
    decay: bool = declare_setting(False, BOOLEAN, "divide each passage's weights by its position in the document")


def _build_hdct(index: InvertedIndex, config: HdctConfig, context: BuildContext) -> IndexRetriever:
    from lcerank.retrieval.hdct.retriever import train_hdct

    return train_hdct(index, config.weighter, config.decay, context)


def _save_hdct(retriever: IndexRetriever, directory: Path) -> dict[str, Any]:
    (directory / _POSTINGS_DIRECTORY).mkdir()
    retriever.index.postings.write(directory / _POSTINGS_DIRECTORY)
    return {}


def _load_hdct(
    index: InvertedIndex, config: HdctConfig, saved_index: SavedIndex, runtime: RuntimeConfig
) -> IndexRetriever:
    from lcerank.retrieval.lexical.bm25 import BM25
    from lcerank.retrieval.lexical.postings import Postings

    weighted_index = replace(index, postings=Postings.read(saved_index.directory / _POSTINGS_DIRECTORY))
    return BM25(weighted_index, threads=runtime.threads, kind="hdct", **saved_index.retriever_settings)


HDCT_SPEC = RetrieverSpec(
    "hdct",
    HdctConfig,
    _build_hdct,
    _save_hdct,
    _load_hdct,
    learned_settings=("k1", "b"),
    rebuild_settings=("weighter", "decay"),
)
