"""Settings of the tuned dense retrievers."""

from dataclasses import dataclass

from lcerank.config.settings import POSITIVE, Config, declare_setting, require_integer
from lcerank.retrieval.dense.config import DenseConfig
from lcerank.retrieval.hybrid import HybridConfig


@dataclass(frozen=True, kw_only=True)
class BiEncoderTrainingConfig(Config):
    dense_epochs: float | None = declare_setting(
        None, POSITIVE, "passes over the query-positive pairs (default: 3, capped by the device)"
    )
    dense_learning_rate: float | None = declare_setting(None, POSITIVE, "peak learning rate (default: by model width)")
    dense_batch_size: int = declare_setting(64, require_integer(2), "query-positive pairs per step")
    dense_negatives: int = declare_setting(1, require_integer(0), "hard negatives from BM25 per pair")


@dataclass(frozen=True, kw_only=True)
class TunedDenseConfig(BiEncoderTrainingConfig, DenseConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class TunedHybridConfig(TunedDenseConfig, HybridConfig):
    pass
