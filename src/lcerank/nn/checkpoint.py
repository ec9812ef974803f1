"""Loading of Hugging Face checkpoints. No code from a checkpoint is ever run."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer

from lcerank import progress
from lcerank.errors import InputError, ModelError
from lcerank.nn.architectures.registry import parse_checkpoint
from lcerank.nn.backends.cpu.workers import map_on_workers
from lcerank.nn.checkpoint_files import CheckpointFiles
from lcerank.nn.hub import resolve_model_directory
from lcerank.nn.model_config import FingerprintRecord, JsonObject, ModelConfig, Weights
from lcerank.nn.prompts import Prompt
from lcerank.storage.artifacts import MANIFEST, read_manifest

ARTIFACT_KIND, FORMAT_VERSION = "model", 1

_MAX_DEFAULT_LENGTH = 8192
_CORRUPT_FILE_ERRORS = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError),
    *(SafetensorError, pickle.PickleError),
)


@dataclass(frozen=True)
class InputFormat:
    """How a document becomes model input. A model is scored with the format that it was trained with."""

    max_length: int
    fields: tuple[str, ...] = ("title", "text")
    separator: str = "space"  # Or "token": the tokenizer's separator token.
    windows: str = "first"  # Or "max": a long document gets the score of its best window.

    @classmethod
    def from_json(cls, record: JsonObject) -> InputFormat:
        return cls(record["max_length"], tuple(record["fields"]), record["separator"], record["windows"])

    def to_json(self) -> JsonObject:
        """Return the manifest's `layout` entry."""
        return {
            "max_length": self.max_length,
            "fields": self.fields,
            "separator": self.separator,
            "windows": self.windows,
        }


@dataclass(frozen=True)
class ModelMetadata:
    """Everything about a model except its weights."""

    name: str
    directory: Path
    config: ModelConfig
    tokenizer: Tokenizer = field(repr=False)
    input_format: InputFormat
    manifest: JsonObject  # Empty unless lcerank saved the model.
    prompt: Prompt | None  # For a decoder, instead of special tokens.

    def with_input_format(self, **overrides: Any) -> Self:
        """Return a copy whose input format has those `overrides` that are not None."""
        overrides = {name: value for name, value in overrides.items() if value is not None}
        input_format, length_limit = replace(self.input_format, **overrides), self.config.max_sequence_length
        if not 8 <= input_format.max_length <= length_limit:
            raise InputError(
                f"`max_length` must be from 8 to {length_limit} for {self.name}; got {input_format.max_length}."
            )
        if input_format.windows not in ("first", "max"):
            raise InputError(f"`windows` must be 'first' or 'max'; got {input_format.windows!r}.")
        return replace(self, input_format=input_format)

    def format_fingerprint(self) -> str:
        """Return the settings that affect a score. Stored cache keys hash this text, so it must never change."""
        input_format = FingerprintRecord("Layout", self.input_format.to_json())
        prompt = self.prompt and FingerprintRecord("Prompt", self.prompt.to_json())
        return f"({self.config.format_fingerprint()}, {input_format}, {prompt}, {self.tokenizer.to_str()!r})"


@dataclass(frozen=True)
class Checkpoint(ModelMetadata):
    weights: Weights = field(repr=False)  # In float32, by internal name. A plain encoder lacks the head weights.

    @property
    def metadata(self) -> ModelMetadata:
        """A copy that does not keep the weights in memory."""
        return ModelMetadata(**{name: value for name, value in vars(self).items() if name != "weights"})

    @property
    def has_head(self) -> bool:
        return self.weights.keys() == self.config.get_weight_shapes().keys()

    @property
    def fingerprint(self) -> str:
        """A hash of everything that a score depends on, which excludes the model's name and the package version."""
        return self.hash_weights(hashlib.sha256(self.format_fingerprint().encode()))

    def hash_weights(self, hasher: Any) -> str:
        """Feed the weights to `hasher`, an object with hashlib's interface, and return its hexadecimal digest."""
        for name in sorted(self.weights):
            hasher.update(self.weights[name].detach().cpu().contiguous().numpy().data)
        return str(hasher.hexdigest())

    def with_head(self, seed: int) -> Checkpoint:
        """Return a copy in which missing head weights are initialised as transformers initialises them."""
        generator = torch.Generator().manual_seed(seed)
        head_weights = {
            name: 0.02 * torch.randn(shape, generator=generator, dtype=torch.float32)
            if len(shape) > 1
            else torch.full(shape, name.endswith(".weight"), dtype=torch.float32)  # A norm's scale, or a bias.
            for name, shape in self.config.get_weight_shapes().items()
            if name not in self.weights
        }
        return replace(self, weights=self.weights | head_weights)


def read_model_metadata(model: str | Path) -> ModelMetadata:
    """Read the settings and the tokenizer of `model`, a directory or a Hub name.

    Weights are not read, unless the architecture runs through transformers: its config comes from a trial run.
    """
    return _parse_model(model, per_token_output=False)[0]


def load_checkpoint(model: str | Path, per_token_output: bool = False) -> Checkpoint:
    """Read `model` with its weights. With `per_token_output`, it is loaded as an encoder of every token."""
    metadata, read_tensors = _parse_model(model, per_token_output)
    with translate_read_errors(model):
        (weights,) = map_on_workers(
            lambda config: convert_tensors(read_tensors(), config), [metadata.config], threads=1
        )
    return Checkpoint(**vars(metadata), weights=weights)


def convert_tensors(tensors: Weights, config: ModelConfig) -> Weights:
    """Return float32 copies of a checkpoint's `tensors` by internal name. Only those of the head may be missing."""
    weights = {}
    for internal_name, shape in config.get_weight_shapes().items():
        checkpoint_names = config.get_checkpoint_names(internal_name)
        if not all(name in tensors for name in checkpoint_names):
            if config.is_head_weight(internal_name):
                continue
            raise ModelError(f"it lacks the weight {checkpoint_names[0]}. Copy or download the model again.")
        # Stacking copies: a mapped file may be misaligned, or be modified later.
        stacked = torch.stack([tensors[name] for name in checkpoint_names]).float()
        weight = weights[internal_name] = stacked.flatten(0, 1) if shape else stacked[0]
        if weight.shape != shape or not weight.sum().isfinite():
            raise ModelError(
                f"its weight {checkpoint_names[0]} is not finite, or not of the size in config.json. Save it again."
            )
    return weights


@contextmanager
def translate_read_errors(model: str | Path, purpose: str = "") -> Iterator[None]:
    """Re-raise an error from reading the files of `model` as a `ModelError` that names the model."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{model} cannot be used{purpose}: {error}") from None
    except _CORRUPT_FILE_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(".") or "unexpected end of file"
        raise ModelError(f"{model} cannot be read: {cause}. Copy or download the model again.") from error


def _parse_model(model: str | Path, per_token_output: bool) -> tuple[ModelMetadata, Callable[[], Weights]]:
    directory = resolve_model_directory(model)
    with translate_read_errors(model):
        manifest = read_manifest(directory, ARTIFACT_KIND, FORMAT_VERSION) if (directory / MANIFEST).exists() else {}
        files = CheckpointFiles.read(directory, per_token_output)
        ((config, tokenizer, read_tensors, prompt),) = map_on_workers(parse_checkpoint, [files], threads=1)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if tokenizer.get_vocab_size() > config.vocab_size:
            raise ModelError(f"its tokeniser exceeds vocab_size={config.vocab_size}. Save its own tokeniser there.")
        if manifest.get("layout"):
            input_format = InputFormat.from_json(manifest["layout"])
        else:
            length_limit = min(config.max_sequence_length, _MAX_DEFAULT_LENGTH)
            declared_length = files.sentence_settings.get("max_seq_length") or files.tokenizer_config.get(
                "model_max_length"
            )
            input_format = InputFormat(int(min(declared_length or length_limit, length_limit)))
    if not config.is_packed:
        _log_once(f"{model} ({config.model_type}) runs through transformers, the slower path.")
    metadata = ModelMetadata(str(model), directory, config, tokenizer, input_format, manifest, prompt)
    return metadata.with_input_format(), read_tensors


@cache
def _log_once(message: str) -> None:
    progress.log_message(message)
