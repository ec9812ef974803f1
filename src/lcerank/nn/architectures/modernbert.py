"""ModernBERT: pre-norm blocks, rotary positions, gated feed-forward layers and mostly local attention."""

from dataclasses import dataclass

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lcerank.nn.batch import PackedBatch, mean_pool_ranges
from lcerank.nn.checkpoint_files import CheckpointFiles, ParsedCheckpoint, read_tensors
from lcerank.nn.encoder import Encoder
from lcerank.nn.model_config import FingerprintRecord, JsonObject, PackedConfig, Weights
from lcerank.nn.prompts import SpecialTokens

# Above this sequence length, training stores only each layer's input and recomputes the layer in the backward pass.
_GRADIENT_CHECKPOINTING_LENGTH = 1024

_MODULES = {
    "words": "model.embeddings.tok_embeddings",
    "norm": "model.embeddings.norm",
    "final_norm": "model.final_norm",
    "pooler": "head.dense",
    "pooler_norm": "head.norm",
    "classifier": "classifier",
}
_LAYER_MODULES = {
    "norm1": "attn_norm",
    "qkv": "attn.Wqkv",
    "out": "attn.Wo",
    "norm2": "mlp_norm",
    "up": "mlp.Wi",
    "down": "mlp.Wo",
}
# A field of `ModernBertConfig`, its key in config.json, and transformers' default.
_CONFIG_KEYS = (
    ("vocab_size", "vocab_size", 50368),
    ("max_sequence_length", "max_position_embeddings", 8192),
    ("hidden_size", "hidden_size", 768),
    ("intermediate_size", "intermediate_size", 1152),
    ("head_count", "num_attention_heads", 12),
    ("layer_count", "num_hidden_layers", 22),
    ("norm_epsilon", "norm_eps", 1e-5),
    ("window_size", "local_attention", 128),
    ("pooling", "classifier_pooling", "cls"),
    ("pad_token_id", "pad_token_id", 50283),
    ("norm_bias", "norm_bias", False),
    ("attention_bias", "attention_bias", False),
    ("mlp_bias", "mlp_bias", False),
    ("head_bias", "classifier_bias", False),
    ("embedding_dropout", "embedding_dropout", 0.0),
    ("attention_dropout", "attention_dropout", 0.0),
    ("mlp_dropout", "mlp_dropout", 0.0),
    ("head_dropout", "classifier_dropout", 0.0),
)
_REQUIRED_SETTINGS = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "is_causal": False,
    "rope_scaling": None,
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_THETA_KEYS = {_LOCAL: ("local_rope_theta", 10_000.0), _GLOBAL: ("global_rope_theta", 160_000.0)}
_TOKENIZER_CLASSES = "PreTrainedTokenizer", "TokenizersBackend"  # These use tokenizer.json unchanged.
_LAYER_NORM_MODULE_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(PackedConfig):
    is_local_layer: tuple[bool, ...]
    window_size: int  # A local layer attends to `window_size // 2` tokens on each side.
    local_theta: float
    global_theta: float
    pooling: str  # "cls" or "mean".
    pad_token_id: int
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    head_bias: bool
    embedding_dropout: float
    attention_dropout: float
    mlp_dropout: float
    head_dropout: float

    def get_linear_shapes(self) -> dict[str, tuple[int, int]]:
        hidden_size = self.hidden_size
        layer_shapes = {
            "qkv": (3 * hidden_size, hidden_size),
            "out": (hidden_size, hidden_size),
            "up": (2 * self.intermediate_size, hidden_size),
            "down": (hidden_size, self.intermediate_size),
        }
        shapes = {f"{layer}.{name}": shape for layer in range(self.layer_count) for name, shape in layer_shapes.items()}
        pooler = {} if self.per_token_output else {"pooler": (hidden_size, hidden_size)}
        return shapes | pooler | {"classifier": (1, hidden_size)}

    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        # The embeddings' norm replaces the first layer's.
        norms = [f"{layer}.norm{index}" for layer in range(self.layer_count) for index in (1, 2)][1:]
        norms += ["norm", "final_norm", *([] if self.per_token_output else ["pooler_norm"])]
        has_bias = dict.fromkeys(["qkv", "out"], self.attention_bias) | dict.fromkeys(["up", "down"], self.mlp_bias)
        has_bias |= {"pooler": self.head_bias, "classifier": True}
        shapes: dict[str, tuple[int, ...]] = {"words.weight": (self.vocab_size, self.hidden_size)}
        for name, shape in [*self.get_linear_shapes().items(), *((norm, (self.hidden_size,)) for norm in norms)]:
            shapes[f"{name}.weight"] = shape
            if has_bias.get(name.rpartition(".")[2], self.norm_bias):
                shapes[f"{name}.bias"] = shape[:1]
        return shapes

    def get_checkpoint_names(self, internal_name: str) -> list[str]:
        module, _, parameter = internal_name.rpartition(".")
        layer, _, submodule = module.partition(".")
        path = f"model.layers.{layer}.{_LAYER_MODULES[submodule]}" if submodule else _MODULES[module]
        return [f"{path}.{parameter}"]

    def requires_float32(self, module_name: str) -> bool:
        """Return True except for the layers' projections: the unnormalised residual stream overflows half precision."""
        return not module_name.endswith((".qkv", ".out", ".up", ".down"))

    def build_settings_files(self, tokenizer: Tokenizer) -> tuple[JsonObject, JsonObject]:
        """Describe the model as a plain classifier, with the keys of both transformers 4 and 5."""
        thetas = {_LOCAL: self.local_theta, _GLOBAL: self.global_theta}
        prefix_ids, _, suffix_ids = SpecialTokens.from_tokenizer(tokenizer)
        roles = {"cls": prefix_ids, "bos": prefix_ids, "sep": suffix_ids, "eos": suffix_ids}
        token_ids = {"pad": self.pad_token_id} | {role: int(ids[0]) for role, ids in roles.items() if len(ids)}
        model_settings = {key: getattr(self, name) for name, key, _ in _CONFIG_KEYS} | {
            "model_type": self.model_type,
            "architectures": ["ModernBertForSequenceClassification"],
            "layer_types": [_LOCAL if is_local else _GLOBAL for is_local in self.is_local_layer],
            "global_attn_every_n_layers": [*self.is_local_layer[1:], False].index(False) + 1,
            "rope_parameters": {
                layer_type: {"rope_type": "default", "rope_theta": theta} for layer_type, theta in thetas.items()
            },
            **{_THETA_KEYS[layer_type][0]: theta for layer_type, theta in thetas.items()},
            **{f"{role}_token_id": token_id for role, token_id in token_ids.items()},
        }
        return model_settings, {
            **{f"{role}_token": tokenizer.id_to_token(token_id) for role, token_id in token_ids.items()},
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
        }

    def format_fingerprint(self) -> str:
        fields = self._get_fingerprint_fields() | {"local": self.is_local_layer, "window": self.window_size}
        fields |= {"local_theta": self.local_theta, "global_theta": self.global_theta, "pooling": self.pooling}
        fields |= {"padding": self.pad_token_id, "norm_bias": self.norm_bias, "attention_bias": self.attention_bias}
        fields |= {"mlp_bias": self.mlp_bias, "head_bias": self.head_bias, "embedding_dropout": self.embedding_dropout}
        fields |= {"attention_dropout": self.attention_dropout, "mlp_dropout": self.mlp_dropout}
        return FingerprintRecord("ModernShape", fields | {"head_dropout": self.head_dropout})


def parse_checkpoint(files: CheckpointFiles) -> ParsedCheckpoint | None:
    if not files.tokenizes_plain_pairs_with(_TOKENIZER_CLASSES):
        return None
    settings = files.config | _read_modular_head_settings(files)
    values = {name: settings.get(key, default) for name, key, default in _CONFIG_KEYS}
    # `layer_types` and `rope_parameters`, from transformers 5, take precedence over the older keys.
    period = settings.get("global_attn_every_n_layers", 3)
    layer_types = settings.get("layer_types") or [
        _LOCAL if i % period else _GLOBAL for i in range(values["layer_count"])
    ]
    ropes = {layer_type: (settings.get("rope_parameters") or {}).get(layer_type) or {} for layer_type in _THETA_KEYS}
    thetas: JsonObject = {
        layer_type: rope.get("rope_theta", settings.get(*_THETA_KEYS[layer_type])) for layer_type, rope in ropes.items()
    }
    if (
        any(settings.get(key, expected) != expected for key, expected in _REQUIRED_SETTINGS.items())
        or any(rope.get("rope_type", "default") != "default" for rope in ropes.values())
        or values["pooling"] not in ("cls", "mean")
        or values["pad_token_id"] is None
    ):
        return None
    config = ModernBertConfig(
        **values,
        model_type=files.model_type,
        embedding_size=values["hidden_size"],
        is_local_layer=tuple(layer_type == _LOCAL for layer_type in layer_types),
        local_theta=thetas[_LOCAL] or thetas[_GLOBAL],  # A null local_rope_theta means the global one.
        global_theta=thetas[_GLOBAL],
        per_token_output=files.per_token_output,
    )
    return ParsedCheckpoint(
        config, files.read_tokenizer(), lambda: files.read_classifier_tensors(config, _read_modular_head_tensors(files))
    )


def _read_modular_head_settings(files: CheckpointFiles) -> JsonObject:
    """Return the settings of the plain head that equals the modules Pooling, Dense, LayerNorm and Dense."""
    if not files.head_modules:
        return {}
    if [module.kind for module in files.head_modules] != ["Pooling", "Dense", "LayerNorm", "Dense"]:
        raise files.build_unsupported_head_error()
    pooling, dense, _, classifier = files.head_modules
    if (
        (dense.activation, classifier.activation) != ("GELU", "Identity")
        or dense.config["in_features"] != dense.config["out_features"]
        or dense.config.get("module_output_name") not in (None, "sentence_embedding")
        or any(module.config.get("use_residual") for module in (dense, classifier))
        or not files.has_config_values({"norm_eps": _LAYER_NORM_MODULE_EPSILON})
    ):
        raise files.build_unsupported_head_error()
    return {
        "classifier_pooling": pooling.pooling,
        "classifier_bias": dense.config.get("bias", True),
        "classifier_activation": "gelu",
        "classifier_dropout": 0.0,
    }


def _read_modular_head_tensors(files: CheckpointFiles) -> Weights:
    """Return the head modules' tensors under the names of the plain head.

    The plain head's norm may lack a bias, so the module's norm bias b is folded into the classifier:
    w · (x + b) + c = w · x + (w · b + c).
    """
    if not files.head_modules:
        return {}
    dense, norm, classifier = (read_tensors(module.directory) for module in files.head_modules[1:])
    weight, norm_bias = classifier["linear.weight"].float(), norm["norm.bias"].float()
    return {name.replace("linear", "head.dense"): tensor for name, tensor in dense.items()} | {
        "head.norm.weight": norm["norm.weight"],
        "head.norm.bias": torch.zeros_like(norm_bias),
        "classifier.weight": weight,
        "classifier.bias": weight @ norm_bias.clone() + classifier.get("linear.bias", 0),
    }


class ModernBertEncoder(Encoder):
    config: ModernBertConfig

    def compute_hidden_states(self, batch: PackedBatch) -> Tensor:
        return self.ops.apply_layer_norm(super().compute_hidden_states(batch), None, "final_norm")

    def embed_tokens(self, batch: PackedBatch) -> Tensor:
        x = self.ops.apply_layer_norm(self.ops.lookup_embeddings(batch.token_ids, "words"), None, "norm")
        return self.ops.apply_dropout(x, self.config.embedding_dropout, batch.dropout_keys, site=0)

    def run_layers(self, x: Tensor, batch: PackedBatch, start: int, stop: int) -> Tensor:
        for layer_index in range(start, stop):
            if x.requires_grad and batch.max_length > _GRADIENT_CHECKPOINTING_LENGTH:
                x = checkpoint(self._run_layer, x, batch, layer_index, use_reentrant=True, preserve_rng_state=False)
            else:
                x = self._run_layer(x, batch, layer_index)
        return x

    def run_layer_on_query_tokens(self, x: Tensor, batch: PackedBatch, layer_index: int) -> Tensor:
        context = self._compute_context(x, batch, layer_index, queries_only=True)
        return self._run_post_attention(
            x.index_select(0, batch.query_token_indices), context, layer_index, dropout_keys=None
        )

    def run_last_layer_and_head(self, x: Tensor, batch: PackedBatch) -> Tensor:
        ops, last_layer_index, dropout_keys = self.ops, self.config.layer_count - 1, batch.first_token_dropout_keys
        if self.config.pooling == "mean":
            x = self.run_layers(x, batch, last_layer_index, last_layer_index + 1)
            x = mean_pool_ranges(ops.apply_layer_norm(x, None, "final_norm"), batch.device_offsets)
        else:  # After attention, only the first token is needed.
            context = self._compute_context(x, batch, last_layer_index)
            x, context = (states.index_select(0, batch.device_offsets[:-1]) for states in (x, context))
            x = ops.apply_layer_norm(
                self._run_post_attention(x, context, last_layer_index, dropout_keys), None, "final_norm"
            )
        x = ops.apply_layer_norm(functional.gelu(ops.apply_linear(x, "pooler")), None, "pooler_norm")
        x = ops.apply_dropout(x, self.config.head_dropout, dropout_keys, site=1)
        return torch.addmv(ops.weights["classifier.bias"], x, ops.weights["classifier.weight"][0])

    def _run_layer(self, x: Tensor, batch: PackedBatch, layer_index: int) -> Tensor:
        context = self._compute_context(x, batch, layer_index)
        return self._run_post_attention(x, context, layer_index, batch.dropout_keys)

    def _compute_context(self, x: Tensor, batch: PackedBatch, layer_index: int, queries_only: bool = False) -> Tensor:
        ops, config, is_local = self.ops, self.config, self.config.is_local_layer[layer_index]
        qkv = ops.apply_linear(
            ops.apply_layer_norm(x, None, f"{layer_index}.norm1") if layer_index else x, f"{layer_index}.qkv"
        )
        qkv = ops.apply_rope(qkv, batch, config.head_count, config.local_theta if is_local else config.global_theta)
        compute_attention = ops.compute_query_attention if queries_only else ops.compute_attention
        return compute_attention(qkv, batch, config.head_count, config.window_size // 2 if is_local else None)

    def _run_post_attention(self, x: Tensor, context: Tensor, layer_index: int, dropout_keys: Tensor | None) -> Tensor:
        """Apply the attention output projection and the feed-forward block."""
        ops, config, site = self.ops, self.config, 2 * layer_index + 2
        update = ops.apply_linear(context, f"{layer_index}.out")
        update = ops.apply_dropout(update, config.attention_dropout, dropout_keys, site)
        x = ops.add_residual(update, x)
        hidden = ops.apply_layer_norm(x, None, f"{layer_index}.norm2")
        hidden = ops.apply_geglu(ops.apply_linear(hidden, f"{layer_index}.up"))
        hidden = ops.apply_dropout(hidden, config.mlp_dropout, dropout_keys, site + 1)
        return ops.add_residual(ops.apply_linear(hidden, f"{layer_index}.down"), x)
