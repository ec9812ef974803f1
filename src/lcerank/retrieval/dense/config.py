"""Settings of the dense retriever."""

from dataclasses import dataclass
from typing import Literal

from lcerank.config.settings import MODEL, Config, Constraint, declare_setting, require_choice

DensePrecision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
DenseSearch = Literal["auto", "exact", "faiss"]

_PREFIX = Constraint(lambda value: isinstance(value, str), "a string", {"metavar": "TEXT"})


@dataclass(frozen=True, kw_only=True)
class DenseConfig(Config):
    dense_model: str = declare_setting("sentence-transformers/all-MiniLM-L6-v2", MODEL, "a sentence-transformers model")
    dense_precision: DensePrecision = declare_setting("auto", require_choice(DensePrecision), "numeric precision")
    dense_search: DenseSearch = declare_setting(
        "auto", require_choice(DenseSearch), "auto is exact, except faiss for a million documents or more on a CPU"
    )
    query_prefix: str | None = declare_setting(None, _PREFIX, "text before each query (default: the model's)")
    document_prefix: str | None = declare_setting(None, _PREFIX, "text before each document (default: the model's)")
