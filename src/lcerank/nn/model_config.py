"""The dimensions of a model, and the names and shapes of its weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

Weights = dict[str, Tensor]
JsonObject = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    model_type: str  # As in config.json.
    vocab_size: int
    max_sequence_length: int
    embedding_size: int  # ELECTRA's may be less than `hidden_size`, and is then projected.
    hidden_size: int
    layer_count: int
    per_token_output: bool = False  # Whether the head takes every token's state, not one vector per pair.

    @property
    def is_packed(self) -> bool:
        """Whether the forward pass runs on unpadded `PackedBatch`es, as the kernels and the exit heads require."""
        return isinstance(self, PackedConfig)

    @property
    def splits_on_spaces(self) -> bool:
        """Whether the tokenizer encodes each space-separated word independently."""
        return False

    @abstractmethod
    def get_linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Return (output size, input size) of each linear layer, by module name."""

    @abstractmethod
    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight, by internal name. Training states store tensors under these names."""

    @abstractmethod
    def get_checkpoint_names(self, internal_name: str) -> list[str]:
        """Return the weights of transformers' sequence classifier that are concatenated in `internal_name`."""

    @abstractmethod
    def is_head_weight(self, internal_name: str) -> bool:
        """Return whether a checkpoint that is not a reranker may lack this weight."""

    @abstractmethod
    def requires_float32(self, module_name: str) -> bool:
        """Return whether the module needs full precision, or does too little work to gain from less."""

    @abstractmethod
    def format_fingerprint(self) -> str:
        """Return the settings that affect the output. Stored cache keys hash this text, so it must never change."""


@dataclass(frozen=True, kw_only=True)
class PackedConfig(ModelConfig):
    """The config of an architecture whose forward pass runs on packed batches."""

    intermediate_size: int
    head_count: int
    norm_epsilon: float

    def is_head_weight(self, internal_name: str) -> bool:
        return internal_name.startswith(("pooler", "classifier"))

    @abstractmethod
    def build_settings_files(self, tokenizer: Tokenizer) -> tuple[JsonObject, JsonObject]:
        """Return the content of config.json and of tokenizer_config.json for saving the model."""

    def _get_fingerprint_fields(self) -> JsonObject:
        return {
            "vocabulary": self.vocab_size,
            "longest": self.max_sequence_length,
            "embedding": self.embedding_size,
            "hidden": self.hidden_size,
            "layers": self.layer_count,
            "every_token": self.per_token_output,
            "inner": self.intermediate_size,
            "heads": self.head_count,
            "epsilon": self.norm_epsilon,
        }


class FingerprintRecord(str):
    """The text `tag(key=value, ...)`, from explicit keys. Values are built-in types or other records."""

    def __new__(cls, tag: str, fields: JsonObject) -> FingerprintRecord:
        items = (f"{key}={value if isinstance(value, cls) else repr(value)}" for key, value in fields.items())
        return super().__new__(cls, f"{tag}({', '.join(items)})")
