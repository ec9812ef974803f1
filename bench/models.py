"""The models that contenders load, each from a local directory."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.cache import get_or_create_directory
from bench.processes import run_in_subprocess
from bench.synthetic import build_vocabulary

_HUB_NAMES = {
    "tiny": "cross-encoder/ms-marco-TinyBERT-L2-v2",
    "minilm": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "base": "google-bert/bert-base-uncased",
}
_SHAPES = {"tiny": (2, 128, 2), "minilm": (6, 384, 12), "base": (12, 768, 12)}  # Layer count, hidden size, head count.


@dataclass(frozen=True)
class Model:
    name: str
    directory: Path

    @property
    def config(self) -> dict:
        return json.loads((self.directory / "config.json").read_text())

    @property
    def shape(self) -> tuple[int, ...]:
        size_keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
        return tuple(self.config[key] for key in size_keys)

    @property
    def key(self) -> tuple[str, int]:
        weights = self.directory / "model.safetensors"
        return str(weights), weights.stat().st_mtime_ns

    @property
    def max_length(self) -> int:
        return min(json.loads((self.directory / "tokenizer_config.json").read_text()).get("model_max_length", 512), 512)

    def load_tokenizer(self):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.directory / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_length)
        return tokenizer

    def count_operations(self, lengths: list[int]) -> int:
        """Return a lower bound on the operations for exact scores: no padding, and the last layer excluded."""
        layer_count, hidden_size, _, intermediate_size = self.shape
        return (layer_count - 1) * sum(
            length * (8 * hidden_size**2 + 4 * hidden_size * intermediate_size) + 4 * length * length * hidden_size
            for length in lengths
        )


def find_model(name: str, synthetic: bool) -> Model:
    """Resolve `name`, which is tiny, minilm, base, a directory or a Hugging Face name."""
    if synthetic and name in _SHAPES:
        directory = get_or_create_directory(
            f"random-{name}", _SHAPES[name], lambda directory: run_in_subprocess(_write_random_model, name, directory)
        )
        return Model(f"random weights of {name}'s shape", directory)
    if name not in _HUB_NAMES and Path(name).is_dir():
        return Model(name, Path(name).absolute())
    from huggingface_hub import snapshot_download

    hub_name = _HUB_NAMES.get(name, name)
    file_patterns = ["*.json", "*.txt", "model.safetensors"]
    source_directory = Path(snapshot_download(hub_name, allow_patterns=file_patterns, ignore_patterns="*/*"))
    if name != "base":
        return Model(hub_name, source_directory)
    directory = get_or_create_directory(
        "base",
        source_directory,
        lambda directory: run_in_subprocess(_write_model_with_random_head, source_directory, directory),
    )
    return Model(f"{hub_name} with a random head", directory)


def _write_random_model(name: str, directory: Path) -> None:
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    torch.manual_seed(0)
    layer_count, hidden_size, head_count = _SHAPES[name]
    config = BertConfig(
        num_hidden_layers=layer_count,
        hidden_size=hidden_size,
        num_attention_heads=head_count,
        intermediate_size=4 * hidden_size,
    )
    config.num_labels = 1
    BertForSequenceClassification(config).save_pretrained(directory)
    ids = {token: token_id for token_id, token in enumerate(build_vocabulary())}
    BertTokenizer(vocab=ids, model_max_length=512).save_pretrained(directory)


def _write_model_with_random_head(source_directory: Path, directory: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(source_directory, num_labels=1).save_pretrained(directory)
    AutoTokenizer.from_pretrained(source_directory).save_pretrained(directory)
