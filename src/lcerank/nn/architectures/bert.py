"""BERT, and the families that share its layers: ELECTRA, RoBERTa and XLM-R."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import WordPiece
from torch import Tensor
from torch.nn import functional

from lcerank.errors import ModelError
from lcerank.nn.batch import PackedBatch
from lcerank.nn.checkpoint_files import CheckpointFiles, ParsedCheckpoint
from lcerank.nn.encoder import Encoder
from lcerank.nn.hub import read_json
from lcerank.nn.model_config import FingerprintRecord, JsonObject, PackedConfig


class Family(NamedTuple):
    """How the checkpoints of one `model_type` differ around the shared layers."""

    classifier_class: str
    tokenizer_classes: tuple[str, ...]  # Saved models name the first.
    base_model_prefix: str
    pooler_name: str = "classifier.dense"
    classifier_name: str = "classifier.out_proj"
    has_gelu_head: bool = False
    # Positions start after the padding token's id, there are no segments, and the separator token is doubled.
    is_roberta: bool = False


FAMILIES = {
    "bert": Family("BertForSequenceClassification", ("BertTokenizer",), "bert", "bert.pooler.dense", "classifier"),
    "electra": Family(
        "ElectraForSequenceClassification", ("BertTokenizer", "ElectraTokenizer"), "electra", has_gelu_head=True
    ),
    "roberta": Family("RobertaForSequenceClassification", ("RobertaTokenizer",), "roberta", is_roberta=True),
    "xlm-roberta": Family("XLMRobertaForSequenceClassification", ("XLMRobertaTokenizer",), "roberta", is_roberta=True),
}

_ROBERTA_PAD_TOKEN_ID = 1
_EMBEDDING_MODULES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "projection": "embeddings_project",
}
_LAYER_MODULES = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    **{name: [f"attention.self.{name}"] for name in ("query", "key", "value")},
    "out": ["attention.output.dense"],
    "norm1": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "norm2": ["output.LayerNorm"],
}
# A field of `BertConfig`, its key in config.json, and transformers' default.
_CONFIG_KEYS = (
    ("vocab_size", "vocab_size", 30522),
    ("segment_count", "type_vocab_size", 2),
    ("hidden_size", "hidden_size", 768),
    ("intermediate_size", "intermediate_size", 3072),
    ("head_count", "num_attention_heads", 12),
    ("layer_count", "num_hidden_layers", 12),
    ("norm_epsilon", "layer_norm_eps", 1e-12),
    ("dropout", "hidden_dropout_prob", 0.1),
)


@dataclass(frozen=True, kw_only=True)
class BertConfig(PackedConfig):
    segment_count: int
    dropout: float
    head_dropout: float

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def splits_on_spaces(self) -> bool:
        return self.model_type != "roberta"  # RoBERTa's tokens include their leading space.

    @property
    def position_count(self) -> int:
        return self.max_sequence_length + 2 * self.family.is_roberta

    @property
    def full_layer_count(self) -> int:
        """The number of layers that compute every token."""
        return self.layer_count if self.per_token_output else self.layer_count - 1

    def get_linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Fuse queries, keys and values in each full layer. A reranker's last layer never computes keys or values."""
        hidden_size, intermediate_size = self.hidden_size, self.intermediate_size
        square = hidden_size, hidden_size
        common = {"out": square, "up": (intermediate_size, hidden_size), "down": (hidden_size, intermediate_size)}
        shapes = {
            f"{layer}.{name}": shape
            for layer in range(self.full_layer_count)
            for name, shape in {"qkv": (3 * hidden_size, hidden_size), **common}.items()
        }
        if not self.per_token_output:
            last_layer = {"query": square, "key": square, "value": square, **common}
            shapes |= {f"last.{name}": shape for name, shape in last_layer.items()} | {"pooler": square}
        if self.embedding_size != hidden_size:
            shapes["projection"] = hidden_size, self.embedding_size
        return shapes | {"classifier": (1, hidden_size)}

    def get_weight_shapes(self) -> dict[str, tuple[int, ...]]:
        row_counts = {"words": self.vocab_size, "positions": self.position_count, "segments": self.segment_count}
        layers = [*range(self.full_layer_count), "last"][: self.layer_count]
        norms = {f"{layer}.norm{index}": (self.hidden_size,) for layer in layers for index in (1, 2)}
        shapes: dict[str, tuple[int, ...]] = {
            f"{name}.weight": (row_count, self.embedding_size) for name, row_count in row_counts.items()
        }
        for name, shape in [*self.get_linear_shapes().items(), ("norm", (self.embedding_size,)), *norms.items()]:
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def get_checkpoint_names(self, internal_name: str) -> list[str]:
        module, _, parameter = internal_name.rpartition(".")
        family = self.family
        if module in _EMBEDDING_MODULES:
            return [f"{family.base_model_prefix}.{_EMBEDDING_MODULES[module]}.{parameter}"]
        if self.is_head_weight(internal_name):
            return [f"{family.pooler_name if module == 'pooler' else family.classifier_name}.{parameter}"]
        layer, submodule = module.split(".")
        prefix = f"{family.base_model_prefix}.encoder.layer.{self.layer_count - 1 if layer == 'last' else layer}"
        return [f"{prefix}.{name}.{parameter}" for name in _LAYER_MODULES[submodule]]

    def requires_float32(self, module_name: str) -> bool:
        """Return True for the last layer and the head, which process only one token for each pair."""
        return module_name.startswith(("last.", "pooler", "classifier", "projection"))

    def build_settings_files(self, tokenizer: Tokenizer) -> tuple[JsonObject, JsonObject]:
        model_settings = {
            **_get_required_settings(self.family),
            **{key: getattr(self, name) for name, key, _ in _CONFIG_KEYS},
            **({"embedding_size": self.embedding_size} if self.model_type == "electra" else {}),
            "model_type": self.model_type,
            "architectures": [self.family.classifier_class],
            "max_position_embeddings": self.position_count,
            "classifier_dropout": self.head_dropout,
        }
        tokenizer_settings: JsonObject = {"tokenizer_class": self.family.tokenizer_classes[0]}
        if self.family.is_roberta:
            (word, _), *_ = tokenizer.pre_tokenizer.pre_tokenize_str("a")
            return model_settings, tokenizer_settings | {"add_prefix_space": word != "a"}
        return model_settings, tokenizer_settings | {
            "do_lower_case": tokenizer.normalizer.lowercase,
            "strip_accents": tokenizer.normalizer.strip_accents,
            "tokenize_chinese_chars": tokenizer.normalizer.handle_chinese_chars,
        }

    def format_fingerprint(self) -> str:
        family_keys = "architecture", "tokenizers", "prefix", "pooler", "classifier", "gelu_head", "like_roberta"
        family = {"model_type": self.model_type} | dict(zip(family_keys, self.family, strict=True))
        fields = {"family": FingerprintRecord("Family", family), "segments": self.segment_count}
        fields |= {"dropout": self.dropout, "head_dropout": self.head_dropout}
        return FingerprintRecord("BertShape", self._get_fingerprint_fields() | fields)


def parse_checkpoint(files: CheckpointFiles) -> ParsedCheckpoint | None:
    settings, family = files.config, FAMILIES[files.model_type]
    values = {name: settings.get(key, default) for name, key, default in _CONFIG_KEYS}
    if (
        files.head_modules
        or not files.tokenizes_plain_pairs_with(family.tokenizer_classes)
        or not files.has_config_values(_get_required_settings(family))
        or (values["segment_count"] < 2 and not family.is_roberta)
    ):
        return None
    head_dropout = settings.get("classifier_dropout")
    config = BertConfig(
        **values,
        model_type=files.model_type,
        max_sequence_length=settings.get("max_position_embeddings", 512) - 2 * family.is_roberta,
        head_dropout=values["dropout"] if head_dropout is None else head_dropout,
        embedding_size=settings.get("embedding_size", 128) if files.model_type == "electra" else values["hidden_size"],
        per_token_output=files.per_token_output,
    )
    return ParsedCheckpoint(config, _read_tokenizer(files, family), partial(files.read_classifier_tensors, config))


def _get_required_settings(family: Family) -> JsonObject:
    padding = {"pad_token_id": _ROBERTA_PAD_TOKEN_ID} if family.is_roberta else {}
    return {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False, **padding}


def _read_tokenizer(files: CheckpointFiles, family: Family) -> Tokenizer:
    """Configure the tokenizer as transformers does: some components follow the class, not tokenizer.json."""

    def read_vocabulary_file() -> Tokenizer:
        vocabulary = WordPiece.read_file(str(files.directory / "vocab.txt"))
        tokenizer = Tokenizer.from_str(BertWordPieceTokenizer(vocabulary).to_str())
        added_token_ids = read_json(files.directory / "added_tokens.json")
        tokenizer.add_tokens(sorted(added_token_ids, key=added_token_ids.__getitem__))
        return tokenizer

    tokenizer = files.read_tokenizer(None if family.is_roberta else read_vocabulary_file)
    settings = files.tokenizer_config
    if files.model_type == "roberta":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    elif files.model_type == "xlm-roberta":
        prepend_scheme = "always" if settings.get("add_prefix_space", True) else "never"
        metaspace = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace])
    else:
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    tokenizer.no_padding()
    expected_tokens = ["<s>", "</s>", "</s>", "</s>"] if family.is_roberta else ["[CLS]", "[SEP]", "[SEP]"]
    if tokenizer.encode("", "").tokens != expected_tokens:
        raise ModelError(
            f"its tokeniser's special tokens are not {expected_tokens}. Save the model's own tokeniser there."
        )
    return tokenizer


class BertEncoder(Encoder):
    config: BertConfig

    def embed_tokens(self, batch: PackedBatch) -> Tensor:
        ops, config, positions, segments = self.ops, self.config, batch.positions, batch.segment_ids
        if config.family.is_roberta:
            positions, segments = batch.compute_roberta_positions(_ROBERTA_PAD_TOKEN_ID), torch.zeros_like(segments)
        x = ops.lookup_embeddings(batch.token_ids, "words").add_(ops.lookup_embeddings(segments, "segments"))
        x = ops.apply_layer_norm(x, ops.lookup_embeddings(positions, "positions"), "norm")
        x = ops.apply_dropout(x, config.dropout, batch.dropout_keys, site=0)
        return x if config.embedding_size == config.hidden_size else ops.apply_linear(x, "projection").to(x.dtype)

    def run_layers(self, x: Tensor, batch: PackedBatch, start: int, stop: int) -> Tensor:
        for layer_index in range(start, stop):
            qkv = self.ops.apply_linear(x, f"{layer_index}.qkv")
            context = self.ops.compute_attention(qkv, batch, self.config.head_count)
            x = self._run_post_attention(x, context, str(layer_index), batch.dropout_keys, site=2 * layer_index + 2)
        return x

    def run_layer_on_query_tokens(self, x: Tensor, batch: PackedBatch, layer_index: int) -> Tensor:
        qkv = self.ops.apply_linear(x, f"{layer_index}.qkv")
        context = self.ops.compute_query_attention(qkv, batch, self.config.head_count)
        return self._run_post_attention(
            x.index_select(0, batch.query_token_indices), context, str(layer_index), dropout_keys=None, site=0
        )

    def run_last_layer_and_head(self, x: Tensor, batch: PackedBatch) -> Tensor:
        """Compute only the first token in the last layer, because the head uses only that token."""
        ops, config, dropout_keys = self.ops, self.config, batch.first_token_dropout_keys
        first_tokens = x.index_select(0, batch.device_offsets[:-1]).float()
        query = ops.apply_linear(first_tokens, "last.query")
        context = ops.compute_first_token_attention(query, x, batch, config.head_count)
        x = self._run_post_attention(first_tokens, context, "last", dropout_keys, site=2 * config.layer_count)
        if config.model_type != "bert":
            x = ops.apply_dropout(x, config.head_dropout, dropout_keys, site=2 * config.layer_count + 2)
        x = ops.apply_linear(x, "pooler")
        x = functional.gelu(x) if config.family.has_gelu_head else x.tanh()
        x = ops.apply_dropout(x, config.head_dropout, dropout_keys, site=1)
        return torch.addmv(ops.weights["classifier.bias"], x, ops.weights["classifier.weight"][0])

    def _run_post_attention(
        self, x: Tensor, context: Tensor, layer_name: str, dropout_keys: Tensor | None, site: int
    ) -> Tensor:
        """Apply the attention output projection and the feed-forward block."""
        ops, dropout_rate = self.ops, self.config.dropout
        attention_output = ops.apply_dropout(
            ops.apply_linear(context, f"{layer_name}.out"), dropout_rate, dropout_keys, site
        )
        x = ops.apply_layer_norm(attention_output, x, f"{layer_name}.norm1")
        mlp_output = ops.apply_dropout(
            ops.apply_mlp(x, f"{layer_name}.up", f"{layer_name}.down"), dropout_rate, dropout_keys, site + 1
        )
        return ops.apply_layer_norm(mlp_output, x, f"{layer_name}.norm2")
