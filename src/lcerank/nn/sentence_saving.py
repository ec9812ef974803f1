"""Saving of an encoder as an ordinary sentence-transformers directory."""

from pathlib import Path

from lcerank.nn.architectures.transformers_fallback import save_pretrained
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.checkpoint_files import read_tensors
from lcerank.nn.hub import write_settings
from lcerank.nn.model_config import PackedConfig
from lcerank.nn.saving import split_fused_weights, write_tensors
from lcerank.nn.sentence_config import ModuleConfig, read_modules, read_settings
from lcerank.nn.sentence_modules import SentenceModules


def write_sentence_model(checkpoint: Checkpoint, modules: SentenceModules, directory: Path) -> None:
    """Create `directory` with the weights of `checkpoint`, the prefixes of `modules`, and cosine similarity.

    Pooling and the later layers are copied from `checkpoint.directory`. No path or model card is copied.
    """
    directory.mkdir()
    _write_transformer(checkpoint, directory)
    mean_pooling = {"word_embedding_dimension": checkpoint.config.hidden_size, "pooling_mode_mean_tokens": True}
    module_configs = read_modules(checkpoint.directory) or [ModuleConfig("Pooling", checkpoint.directory, mean_pooling)]
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, module in enumerate(module_configs, 1):
        path, class_name = f"{index}_{module.kind}", f"sentence_transformers.models.{module.kind}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": class_name})
        if module.config:
            write_settings(directory / path / "config.json", module.config)
        if module.kind in ("Dense", "LayerNorm"):
            write_tensors(directory / path, read_tensors(module.directory))
    write_settings(directory / "modules.json", entries)
    input_settings = {"max_seq_length": checkpoint.input_format.max_length, "do_lower_case": modules.lower_case}
    write_settings(directory / "sentence_bert_config.json", input_settings)
    model_settings = {
        "model_type": "SentenceTransformer",
        "prompts": {"query": modules.query_prefix, "document": modules.document_prefix},
        "similarity_fn_name": "cosine",
        "truncate_dim": read_settings(checkpoint.directory).get("truncate_dim"),
    }
    write_settings(directory / "config_sentence_transformers.json", model_settings)


def _write_transformer(checkpoint: Checkpoint, directory: Path) -> None:
    """Write transformers' base model, without a classification head, and its tokenizer."""
    config, max_length = checkpoint.config, checkpoint.input_format.max_length
    if not isinstance(config, PackedConfig):
        save_pretrained(directory, config, checkpoint.weights, None, max_length)
        return
    prefix = config.get_checkpoint_names("words.weight")[0].partition(".")[0] + "."
    # The pooler is unused, but transformers warns about a base model that lacks it.
    original_tensors = read_tensors(checkpoint.directory).items()
    tensors = {name: tensor for name, tensor in original_tensors if name.removeprefix(prefix).startswith("pooler.")}
    base_weights = {name: weight for name, weight in checkpoint.weights.items() if not config.is_head_weight(name)}
    tensors |= split_fused_weights(config, base_weights)
    write_tensors(directory, {name.removeprefix(prefix): tensor.float() for name, tensor in tensors.items()})
    (directory / "tokenizer.json").write_text(checkpoint.tokenizer.to_str(), encoding="utf-8")
    model_settings, tokenizer_settings = config.build_settings_files(checkpoint.tokenizer)
    class_name = model_settings["architectures"][0].replace("ForSequenceClassification", "Model")
    write_settings(directory / "config.json", model_settings | {"architectures": [class_name]})
    write_settings(directory / "tokenizer_config.json", tokenizer_settings | {"model_max_length": max_length})
