"""The config files of sentence-transformers: the modules after the transformer, and the input settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lcerank.errors import ModelError
from lcerank.nn.hub import parse_json, read_json

# In the order in which their vectors are joined.
_LEGACY_POOLING_NAMES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class ModuleConfig:
    kind: str  # Such as Pooling, Dense or Normalize. A class from another package keeps its whole path.
    directory: Path
    config: dict[str, Any]

    @property
    def pooling(self) -> str:
        """A Pooling module's mode (cls, mean, max, ...) from current or legacy keys. Several are joined by +."""
        legacy_modes = [mode for name, mode in _LEGACY_POOLING_NAMES.items() if self.config.get(f"pooling_mode_{name}")]
        modes = self.config.get("pooling_mode") or legacy_modes or "mean"
        return modes if isinstance(modes, str) else "+".join(modes)

    @property
    def activation(self) -> str:
        """The torch class name of a Dense module's activation, such as Tanh. It is never imported."""
        return _get_class_name(self.config.get("activation_function", "Tanh"), "torch.")


def read_modules(directory: Path) -> list[ModuleConfig]:
    """Return the modules that follow the transformer, or none without modules.json."""
    if not (directory / "modules.json").exists():
        return []
    modules: list[ModuleConfig] = []
    for entry in parse_json(directory / "modules.json"):
        path = Path(entry["path"])
        if path.is_absolute() or ".." in path.parts:
            raise ModelError(f"its modules.json names {entry['path']!r}, outside its directory. Choose another model.")
        kind = _get_class_name(entry["type"], "sentence_transformers.")
        if modules or kind != "Transformer":
            modules.append(ModuleConfig(kind, directory / path, read_json(directory / path / "config.json")))
    return modules


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the merged settings of the model and of its transformer module, such as `prompts` and `max_seq_length`."""
    paths = directory / "config_sentence_transformers.json", *sorted(directory.glob("sentence_*_config.json"))
    return {key: value for path in paths for key, value in read_json(path).items()}


def _get_class_name(path: str, package: str) -> str:
    return path.rpartition(".")[2] if path.startswith(package) else path
