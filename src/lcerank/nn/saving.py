"""Saving of a model as an ordinary Hugging Face classifier, with lcerank's settings in one more file."""

from pathlib import Path

import safetensors.torch

from lcerank.nn.architectures.transformers_fallback import save_pretrained
from lcerank.nn.checkpoint import ARTIFACT_KIND, FORMAT_VERSION, Checkpoint
from lcerank.nn.exit_heads import ExitCascade
from lcerank.nn.hub import EXIT_HEADS_FILE, write_settings
from lcerank.nn.label_order import SINGLE_LOGIT_CONFIG
from lcerank.nn.model_config import PackedConfig, Weights
from lcerank.storage.artifacts import StrPath, write_artifact


def save_model(checkpoint: Checkpoint, output: StrPath, overwrite: bool, exits: ExitCascade | None = None) -> None:
    manifest = {"layout": checkpoint.input_format.to_json(), "exits": exits.to_json() if exits else None}
    with write_artifact(output, ARTIFACT_KIND, FORMAT_VERSION, manifest, overwrite) as directory:
        write_classifier(checkpoint, directory)
        if exits:
            (directory / EXIT_HEADS_FILE).write_bytes(exits.to_bytes())


def write_classifier(checkpoint: Checkpoint, directory: Path) -> None:
    """Write the weights, the tokenizer and the configs. No path or secret from the starting model is copied."""
    config, max_length = checkpoint.config, checkpoint.input_format.max_length
    if not isinstance(config, PackedConfig):
        save_pretrained(directory, config, checkpoint.weights, checkpoint.prompt, max_length)
        return
    write_tensors(directory, split_fused_weights(config, checkpoint.weights))
    (directory / "tokenizer.json").write_text(checkpoint.tokenizer.to_str(), encoding="utf-8")
    model_settings, tokenizer_settings = config.build_settings_files(checkpoint.tokenizer)
    write_settings(directory / "config.json", model_settings | SINGLE_LOGIT_CONFIG)
    write_settings(directory / "tokenizer_config.json", tokenizer_settings | {"model_max_length": max_length})


def split_fused_weights(config: PackedConfig, weights: Weights) -> Weights:
    tensors: Weights = {}
    for internal_name, weight in weights.items():
        checkpoint_names = config.get_checkpoint_names(internal_name)
        tensors.update(zip(checkpoint_names, weight.chunk(len(checkpoint_names)), strict=True))
    return tensors


def write_tensors(directory: Path, tensors: Weights) -> None:
    (directory / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
