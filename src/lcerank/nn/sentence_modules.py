"""The pre- and post-processing of a sentence-transformers checkpoint: prefixes, pooling and further layers.

Any setting that would change the vectors and is not implemented here raises a `ModelError` that names it.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lcerank.data.ragged import compute_offsets, concatenate_ranges
from lcerank.errors import ModelError
from lcerank.nn.batch import PackedBatch
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.checkpoint_files import read_tensors
from lcerank.nn.sentence_config import ModuleConfig, read_modules, read_settings
from lcerank.progress import log_message

_Layer = Callable[[Tensor], Tensor]

_POOLING_MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
_ACTIVATIONS: dict[str, _Layer] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
}
# Models that were trained with prefixes for queries and documents, and do not list them in their files.
_UNLISTED_PREFIXES = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": ("query: ", "passage: "),
    r"bge-(small|base|large)-en(-v1\.5)?": ("Represent this sentence for searching relevant passages: ", ""),
}
_UNSUPPORTED_SETTINGS = (
    "processing_kwargs",
    "query_length",
    "document_length",
    "query_expansion",
    "tokenizer_name_or_path",
)


@dataclass(frozen=True)
class SentenceModules:
    max_length: int | None
    lower_case: bool
    query_prefix: str
    document_prefix: str
    poolings: list[str]
    pools_prefix: bool
    layers: list[_Layer]
    dimensions: int
    cosine: bool  # If False, the similarity is the inner product.
    fingerprint: str

    @classmethod
    def read(cls, checkpoint: Checkpoint, device: torch.device) -> SentenceModules:
        settings = read_settings(checkpoint.directory)
        _require_setting(settings, "model_type", "SentenceTransformer")
        _require_setting(settings, "transformer_task", "feature-extraction")
        for setting in _UNSUPPORTED_SETTINGS:
            _require_setting(settings, setting)
        pooling, *layer_modules = modules = _read_pooling_and_layers(checkpoint)
        modes = pooling.pooling.split("+")
        for mode in modes:
            _require_setting({"pooling": mode}, "pooling", *_POOLING_MODES)
        layers = [
            *(_build_layer(module, device) for module in layer_modules),
            lambda x: x[:, : settings.get("truncate_dim")],
        ]
        # On unit vectors the Euclidean distance gives the cosine's order.
        is_normalized = modules[-1].kind == "Normalize" and not settings.get("truncate_dim")
        _require_setting(settings, "similarity_fn_name", "cosine", "dot", *["euclidean"] * is_normalized)

        probe = torch.zeros(1, len(modes) * checkpoint.config.hidden_size, device=device)
        for layer in layers:
            probe = layer(probe)
        hasher = hashlib.sha256(repr((settings, [(module.kind, module.config) for module in modules])).encode())
        for file in sorted(file for module in layer_modules for file in module.directory.glob("*") if file.is_file()):
            hasher.update(file.read_bytes())
        max_length = settings.get("max_seq_length")
        return cls(
            max_length and min(max_length, checkpoint.config.max_sequence_length),
            bool(settings.get("do_lower_case")),
            *_select_prefixes(checkpoint.name, settings),
            poolings=modes,
            pools_prefix=pooling.config.get("include_prompt", True),
            layers=layers,
            dimensions=probe.shape[1],
            cosine=settings.get("similarity_fn_name") != "dot",
            fingerprint=hasher.hexdigest(),
        )

    def compute_vectors(self, states: Tensor, batch: PackedBatch, prefix_length: int | np.ndarray) -> Tensor:
        """Return a vector for each text from its token `states`, excluding the first `prefix_length` tokens."""
        skip_counts = np.minimum(prefix_length, batch.lengths - 1)
        x = torch.cat([_pool_states(mode, states, batch, skip_counts) for mode in self.poolings], dim=1)
        for layer in self.layers:
            x = layer(x)
        return x


def _pool_states(mode: str, states: Tensor, batch: PackedBatch, skip_counts: np.ndarray) -> Tensor:
    starts, lengths = batch.offsets[:-1] + skip_counts, batch.lengths - skip_counts
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, batch.copy_to_device(starts if mode == "cls" else starts + lengths - 1))
    offsets = compute_offsets(lengths)[:-1]
    reduce_rows = partial(
        functional.embedding_bag,
        batch.copy_to_device(concatenate_ranges(starts, lengths)),
        states,
        batch.copy_to_device(offsets),
    )
    if mode == "max":
        return reduce_rows(mode="max")
    weights = concatenate_ranges(skip_counts + 1, lengths) if mode == "weightedmean" else np.ones(lengths.sum())
    totals = np.add.reduceat(weights, offsets) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
    return reduce_rows(
        mode="sum", per_sample_weights=batch.copy_to_device((weights / totals.repeat(lengths)).astype(np.float32))
    )


def _require_setting(config: dict[str, Any], setting: str, *supported: str) -> None:
    if config.get(setting) and config[setting] not in supported:
        raise ModelError(f"its {setting} is {config[setting]!r}, which is not supported. Choose another model.")


def _read_pooling_and_layers(checkpoint: Checkpoint) -> list[ModuleConfig]:
    """Return the Pooling module and the modules after it."""
    if not (checkpoint.directory / "modules.json").exists():
        log_message(f"{checkpoint.name} is not a sentence-transformers model, so mean pooling is used.")
        return [ModuleConfig("Pooling", checkpoint.directory, {})]
    modules = read_modules(checkpoint.directory)
    if not (modules and modules[0].kind == "Pooling" and modules[0].config):
        kinds = ", ".join(module.kind for module in modules) or "nothing"
        raise ModelError(
            f"its transformer is followed by {kinds}, not by a Pooling with its config.json. Choose another model."
        )
    return modules


def _build_layer(module: ModuleConfig, device: torch.device) -> _Layer:
    kind, config = module.kind, module.config
    _require_setting({"module": kind}, "module", "Dense", "LayerNorm", "Normalize", "Dropout")
    _require_setting({"activation": module.activation}, "activation", *_ACTIVATIONS)
    for setting in "module_input_name", "module_output_name":
        _require_setting(config, setting, "sentence_embedding")
    if kind in ("Normalize", "Dropout"):
        return functional.normalize if kind == "Normalize" else _ACTIVATIONS["Identity"]
    if not any(module.directory.glob("*model*")):
        raise ModelError(f"its module {module.directory.name} has no weights. Copy or download the model again.")
    weights = {name: w.to(device, torch.float32, copy=True) for name, w in read_tensors(module.directory).items()}
    if kind == "LayerNorm":
        return lambda x: functional.layer_norm(x, x.shape[1:], weights["norm.weight"], weights["norm.bias"])

    def apply_dense(x: Tensor) -> Tensor:
        y = _ACTIVATIONS[module.activation](functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return y
        return y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)

    return apply_dense


def _select_prefixes(model_name: str, settings: dict[str, Any]) -> tuple[str, str]:
    """Return the query prefix and the document prefix."""
    prompts = {name: prompt for name, prompt in (settings.get("prompts") or {}).items() if prompt}
    base_name = Path(model_name if Path(model_name).is_dir() else model_name.partition("@")[0]).name
    for pattern, prefixes in _UNLISTED_PREFIXES.items():
        if not prompts and re.fullmatch(pattern, base_name):
            return prefixes
    default = prompts.get(settings.get("default_prompt_name"), "")
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), default)
    return prompts.get("query", default), document
