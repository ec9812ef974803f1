"""Any other architecture, through transformers' own forward pass, on padded batches."""

import copy
import json
import re
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lcerank.nn.batch import PackedBatch
from lcerank.nn.encoder import Encoder
from lcerank.nn.hub import write_settings
from lcerank.nn.label_order import SINGLE_LOGIT_CONFIG
from lcerank.nn.model_config import ModelConfig, Weights
from lcerank.nn.ops import DTYPES, Ops
from lcerank.nn.prompts import Prompt
from lcerank.nn.transformers_logging import silence_transformers

_MAX_LENGTH_RATIO = 1.2  # Of the longest to the shortest pair in one padded batch.
_PRIVATE_KEY_PATTERN = re.compile(r"^_|(_implementation|_or_path|_file|_dir|auto_map)$")


@dataclass(frozen=True, kw_only=True)
class FallbackConfig(ModelConfig):
    uses_segments: bool  # Whether the document is marked as a second segment.
    pad_token_id: int | None  # None if padding would change a score.
    classifier_name: str  # The linear layer that outputs the logit.
    network: Any = field(repr=False, compare=False)  # Its parameters are on the meta device.
    pretrained_tokenizer: Any = field(repr=False, compare=False)  # transformers' object, for saving.

    def get_linear_shapes(self) -> dict[str, tuple[int, int]]:
        linears = ((name, module) for name, module in self.network.named_modules() if isinstance(module, nn.Linear))
        return {name: (module.out_features, module.in_features) for name, module in linears}

    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {name: tuple(weight.shape) for name, weight in self.network.named_parameters()}
        token_head = {"classifier.weight": (1, self.hidden_size), "classifier.bias": (1,)}
        return shapes | token_head if self.per_token_output else shapes

    def get_checkpoint_names(self, internal_name: str) -> list[str]:
        return [internal_name]

    def is_head_weight(self, internal_name: str) -> bool:
        return internal_name not in self._base_model_weight_names

    def requires_float32(self, module_name: str) -> bool:
        return module_name == self.classifier_name or not isinstance(self.network.get_submodule(module_name), nn.Linear)

    def format_fingerprint(self) -> str:
        settings = remove_private_settings(self.network.config.to_dict()) | {"transformers_version": None}
        fields = [settings, self.per_token_output, self.uses_segments, self.pad_token_id, self.classifier_name]
        return json.dumps(fields, sort_keys=True, default=str)

    @cached_property
    def _base_model_weight_names(self) -> set[str]:
        weight_ids = {id(weight) for name, weight in self.network.base_model.named_parameters() if "pooler" not in name}
        return {name for name, weight in self.network.named_parameters() if id(weight) in weight_ids}


def set_parameters(network: Any, weights: Weights) -> Any:
    """Replace the parameters of `network` by `weights`, keeping tied ones tied, and return `network`."""
    replacements = {
        id(parameter): nn.Parameter(weights[name], requires_grad=False)
        for name, parameter in network.named_parameters()
    }
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        module_name, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(module_name), attribute, replacements.get(id(parameter), parameter))
    return network


def save_pretrained(
    directory: Path, config: ModelConfig, weights: Weights, prompt: Prompt | None, max_length: int
) -> None:
    assert isinstance(config, FallbackConfig)
    network = set_parameters(copy.deepcopy(config.network), weights)
    network.config.update({"sentence_transformers": SINGLE_LOGIT_CONFIG["sentence_transformers"]})
    tokenizer = copy.deepcopy(config.pretrained_tokenizer)
    tokenizer.model_max_length, tokenizer.chat_template = max_length, prompt and prompt.chat_template
    with silence_transformers():
        network.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    for path in directory / "config.json", directory / "tokenizer_config.json":
        write_settings(path, remove_private_settings(json.loads(path.read_bytes())))


def remove_private_settings(value: Any) -> Any:
    """Return `value` without the keys that name a local path, or a kernel that transformers would download."""
    if not isinstance(value, dict):
        return value
    return {
        key: remove_private_settings(item) for key, item in value.items() if not _PRIVATE_KEY_PATTERN.search(str(key))
    }


def build_padded_inputs(batch: PackedBatch, pad_token_id: int | None, uses_segments: bool) -> dict[str, Tensor]:
    """Return `batch` as transformers' keyword arguments, padded on the right."""
    mask = batch.attention_mask
    inputs = {
        "input_ids": batch.pad_rows(batch.token_ids).where(mask, pad_token_id or 0),
        "attention_mask": mask.long(),
    }
    return inputs | ({"token_type_ids": batch.pad_rows(batch.segment_ids) * mask} if uses_segments else {})


class FallbackEncoder(Encoder):
    config: FallbackConfig

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        super().__init__(config, ops)
        self._thread_state = threading.local()

    def score_batch(self, batch: PackedBatch) -> Tensor:
        buckets = self._bucket_by_length(batch.lengths)
        scores = torch.cat([self._run_network(batch.select_pairs(bucket)).logits[:, 0] for bucket in buckets])
        return scores[batch.copy_to_device(np.concatenate(buckets).argsort())]

    def compute_hidden_states(self, batch: PackedBatch) -> Tensor:
        states: dict[int, Tensor] = {}
        for bucket in self._bucket_by_length(batch.lengths):
            bucket_states = self._run_network(batch.select_pairs(bucket)).last_hidden_state
            states.update(zip(bucket.tolist(), bucket_states, strict=True))
        return torch.cat([states[index][:length] for index, length in enumerate(batch.lengths)])

    def _bucket_by_length(self, lengths: NDArray[np.int64]) -> list[NDArray[np.intp]]:
        """Return the indices of the pairs in each padded batch."""
        can_pad = self.config.pad_token_id is not None
        bucket_ids = np.log(lengths) // np.log(_MAX_LENGTH_RATIO) if can_pad else np.arange(len(lengths))
        return [np.flatnonzero(bucket_ids == bucket_id) for bucket_id in np.unique(bucket_ids)]

    def _run_network(self, batch: PackedBatch) -> Any:
        if not hasattr(self._thread_state, "runner"):
            self._thread_state.runner = _NetworkRunner(self.config, self.ops, batch.device)
        return self._thread_state.runner(batch)


class _NetworkRunner:
    """One thread's copy of the network, which is bound to `ops.weights` for each call.

    The network stays in evaluation mode, and `ops` applies dropout instead. Those masks depend on the pairs'
    seeds, so a step gives the same gradient however it is split or replayed.
    """

    def __init__(self, config: FallbackConfig, ops: Ops, device: torch.device) -> None:
        self._config, self._ops = config, ops
        self._network = copy.deepcopy(config.network)
        self._tensors = {name: buffer.to(device) for name, buffer in self._network.named_buffers()}
        self._tensors |= {name: ops.weights[name] for name, _ in self._network.named_parameters()}
        for name, module in self._network.named_modules():
            if isinstance(module, nn.Dropout):
                module.register_forward_hook(self._apply_dropout)
            elif name == config.classifier_name and ops.precision != "fp32":
                module.register_forward_hook(_recompute_in_float32)

    def __call__(self, batch: PackedBatch) -> Any:
        self._batch, self._dropout_site, precision = batch, 0, self._ops.precision
        inputs = build_padded_inputs(batch, self._config.pad_token_id, self._config.uses_segments)
        with torch.autocast(batch.device.type, DTYPES[precision], enabled=precision != "fp32"):
            return torch.func.functional_call(self._network, self._tensors, (), inputs)

    def _apply_dropout(self, module: Any, _: Any, x: Tensor) -> Tensor:
        """Apply dropout to per-token and per-pair vectors, but (as in the packed encoders) not to attention weights."""
        batch, self._dropout_site = self._batch, self._dropout_site + 1
        if batch.dropout_keys is None or x.shape[:-1] not in (batch.attention_mask.shape, batch.lengths.shape):
            return x
        keys = batch.pad_rows(batch.dropout_keys).flatten() if x.dim() == 3 else batch.first_token_dropout_keys
        return self._ops.apply_dropout(x.flatten(0, -2), module.p, keys, self._dropout_site).view_as(x)


def _recompute_in_float32(layer: Any, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    """Recompute the output of the linear `layer` in float32, because half-precision logits would tie."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)
