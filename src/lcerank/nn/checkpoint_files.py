"""The files of a Hugging Face checkpoint, which each architecture's `parse_checkpoint` receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from tokenizers import Tokenizer

from lcerank.errors import ModelError
from lcerank.nn.hub import WEIGHT_FILES, list_weight_files, read_json
from lcerank.nn.label_order import reduce_to_relevance_logit
from lcerank.nn.model_config import JsonObject, ModelConfig, Weights
from lcerank.nn.prompts import Prompt
from lcerank.nn.sentence_config import ModuleConfig, read_modules, read_settings

_UNSUPPORTED_SETTINGS = "do_lower_case", "config_args", "config_kwargs"


class ParsedCheckpoint(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer
    read_tensors: Callable[[], Weights]  # Keyed by checkpoint name; the classifier is reduced to one logit.
    prompt: Prompt | None = None


@dataclass(frozen=True)
class CheckpointFiles:
    """A model's directory, with its settings files parsed."""

    directory: Path
    per_token_output: bool
    config: JsonObject
    tokenizer_config: JsonObject
    sentence_settings: JsonObject  # Empty unless sentence-transformers saved the model as a reranker.
    head_modules: list[ModuleConfig]  # The modules after the transformer, if it is such a reranker.

    @classmethod
    def read(cls, directory: Path, per_token_output: bool) -> CheckpointFiles:
        config, tokenizer_config = (read_json(directory / name) for name in ("config.json", "tokenizer_config.json"))
        settings, modules = read_settings(directory), read_modules(directory)
        if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
            raise ModelError(
                "its auto_map requires code from the checkpoint, which is never run. Choose another model or, if "
                "transformers has this architecture built in, remove auto_map from config.json."
            )
        if config.get("quantization_config"):
            raise ModelError("it has a quantization_config. Choose the model that it was quantised from.")
        outputs_scores = any(module.kind == "LogitScore" or "scores" in module.config.values() for module in modules)
        if per_token_output or not (outputs_scores or settings.get("model_type") == "CrossEncoder"):
            settings, modules = {}, []
        unsupported = [key for key in _UNSUPPORTED_SETTINGS if settings.get(key)]
        unsupported += [
            f"processing_kwargs.{key}" for key in settings.get("processing_kwargs") or () if key != "chat_template"
        ]
        if unsupported:
            raise ModelError(
                f"it sets {unsupported[0]} for sentence-transformers, which is not supported. Choose another model."
            )
        return cls(directory, per_token_output, config, tokenizer_config, settings, modules)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", "bert"))

    @property
    def instruction(self) -> str:
        """The prompt that sentence-transformers adds by default."""
        settings = self.sentence_settings
        return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""

    @property
    def declares_chat_template(self) -> bool:
        return "message" in self.sentence_settings.get("modality_config", ())

    def has_config_values(self, expected: JsonObject) -> bool:
        """Return whether config.json omits each key of `expected` or sets it to that value."""
        return all(self.config.get(key, value) == value for key, value in expected.items())

    def tokenizes_plain_pairs_with(self, class_names: Sequence[str]) -> bool:
        """Return whether pairs have no prompt and the tokenizer class is in `class_names`. The first is the default."""
        class_name = (self.tokenizer_config.get("tokenizer_class") or class_names[0]).removesuffix("Fast")
        return class_name in class_names and not self.instruction and not self.declares_chat_template

    def read_tokenizer(self, fallback: Callable[[], Tokenizer] | None = None) -> Tokenizer:
        """Return the tokenizer in tokenizer.json, or `fallback()` if that is not None and the file is absent."""
        path = self.directory / "tokenizer.json"
        try:
            return fallback() if fallback and not path.exists() else Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ModelError(f"it has no readable tokenizer.json ({error}). Save its tokeniser there.") from None

    def read_classifier_tensors(self, config: ModelConfig, head_tensors: Weights | None = None) -> Weights:
        """Return the tensors under the names of transformers' sequence classifier, updated with `head_tensors`."""
        base_model_prefix = config.get_checkpoint_names("words.weight")[0].partition(".")[0]
        # The oldest checkpoints call a norm's weights gamma and beta.
        tensors = {
            name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for name, tensor in read_tensors(self.directory).items()
        }
        # A checkpoint without a head omits `base_model_prefix`.
        tensors = {f"{base_model_prefix}.{name}": tensor for name, tensor in tensors.items()} | tensors
        tensors |= head_tensors or {}
        classifier_name = config.get_checkpoint_names("classifier.weight")[0].removesuffix(".weight")
        reduce_to_relevance_logit(tensors, classifier_name, self.config)
        return tensors

    def build_unsupported_head_error(self) -> ModelError:
        return ModelError(
            f"its modules.json puts {', '.join(module.kind for module in self.head_modules)} after a "
            f"{self.model_type} model, in a form that lcerank cannot score correctly. Choose another model."
        )


def read_tensors(directory: Path) -> Weights:
    """Return the tensors in `directory` as they are stored. They may still be mapped from the files."""
    for file_name in WEIGHT_FILES:
        tensors: Weights = {}
        for shard in list_weight_files(directory, file_name):
            if file_name.endswith(".safetensors"):
                tensors |= safetensors.torch.load_file(directory / shard)
            else:
                tensors |= torch.load(directory / shard, map_location="cpu", weights_only=True)
        if tensors:
            return tensors
    raise ModelError("it has no model.safetensors or pytorch_model.bin. Save its weights there as safetensors.")
