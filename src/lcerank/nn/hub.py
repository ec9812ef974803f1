"""Resolution of a model's name to its files: a local directory, or a snapshot from the Hugging Face Hub."""

import glob
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lcerank import progress
from lcerank.errors import MissingExtraError, ModelError
from lcerank.storage.artifacts import MANIFEST

EXIT_HEADS_FILE = "exits.safetensors"
# In order of preference. Each is one file, or shards that are listed in NAME.index.json.
WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"

_KNOWN_PUBLISHERS = {
    *("cross-encoder", "sentence-transformers", "google", "google-bert", "FacebookAI", "answerdotai", "BAAI", "Qwen"),
    *("Alibaba-NLP", "intfloat", "microsoft", "mixedbread-ai"),
}
_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "spm.model", "spiece.model", "sentencepiece.bpe.model"),
]
_MODULE_FILES = [
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]_*/config.json"),
    *("[0-9]_*/model.safetensors", "[0-9]_Dense/pytorch_model.bin", "[0-9]_LayerNorm/pytorch_model.bin"),
]


def resolve_model_directory(model: str | Path) -> Path:
    """Return the directory of `model`: a path, a Hub name, or a Hub name pinned as `NAME@REVISION`.

    A name whose first component exists locally is a path, so that a mistyped path never becomes a download. The
    exceptions are the models of well-known publishers and those in the Hub cache, which a directory must not shadow.
    """
    path = Path(model).expanduser()
    repository, _, revision = str(model).partition("@")
    first_component = Path(str(model).replace("\\", "/").partition("/")[0] or "/").expanduser()
    is_local = isinstance(model, Path) or path.exists() or path.is_absolute() or len(Path(repository).parts) > 2
    if not is_local and first_component.exists():
        is_local = first_component.name not in _KNOWN_PUBLISHERS and not _is_cached(repository, revision or None)
    directory = path if is_local else _download_snapshot(repository, revision or None)
    if not directory.exists():
        raise ModelError(f"Model directory {model} does not exist. Check the path.")
    if not (directory / "config.json").is_file():
        nested_directory = directory / "model"
        hint = f"Use {nested_directory}." if (nested_directory / "config.json").is_file() else "Pass a model directory."
        raise ModelError(f"{model} is not a model: it has no config.json. {hint}")
    return directory


def get_public_name(model: str | Path) -> str:
    """Return a name that is safe to publish: a directory is reduced to its last component."""
    path = Path(model).expanduser()
    return path.resolve().name if path.is_dir() else str(model)


def list_weight_files(directory: Path, file_name: str) -> list[str]:
    """Return `file_name` if it is in `directory`, or else the shards that its index lists, if there is one."""
    if (directory / file_name).exists():
        return [file_name]
    shards = sorted(set(read_json(directory / f"{file_name}.index.json").get("weight_map", {}).values()))
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ModelError(
                f"its {file_name}.index.json names {shard!r}, outside its directory. Choose another model."
            )
    return shards


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a model's settings file, or an empty one if `path` does not exist."""
    return dict(parse_json(path)) if path.exists() else {}


def write_settings(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"its {path.name} is not JSON ({error}). Fix it, or copy the model again.") from None


@contextmanager
def _translate_import_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # An incompatible release can raise anything while it is imported.
        raise MissingExtraError(
            f"The package huggingface_hub cannot be imported ({type(error).__name__}: {error}). "
            "Run: pip install --upgrade huggingface_hub"
        ) from error


def _is_cached(repository: str, revision: str | None) -> bool:
    with _translate_import_error():
        from huggingface_hub import errors, try_to_load_from_cache
    try:
        return isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str)
    except errors.HFValidationError:
        return False


def _download_snapshot(repository: str, revision: str | None) -> Path:
    with _translate_import_error():
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    def download_files(*patterns: str) -> Path:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=[*patterns], tqdm_class=bar_class))

    try:
        shows_progress = sys.stderr.isatty() and not progress.quiet and not _is_cached(repository, revision)
        bar_class = None if shows_progress else DisabledProgressBar
        patterns = ["config.json", *_TOKENIZER_FILES, *_MODULE_FILES, MANIFEST, EXIT_HEADS_FILE]
        for file_name in WEIGHT_FILES:
            directory = download_files(*patterns, file_name, f"{file_name}.index.json")
            weight_files = list_weight_files(directory, file_name)
            if not all((directory / name).exists() for name in weight_files):
                directory = download_files(*patterns, f"{file_name}.index.json", *map(glob.escape, weight_files))
            if weight_files:
                break
    except ModelError as error:
        raise ModelError(f"{repository} cannot be used: {error}") from None
    except errors.GatedRepoError as error:  # A subclass of RepositoryNotFoundError.
        raise ModelError(
            f"The model {repository!r} is gated. Request access at https://huggingface.co/{repository}, "
            "then set HF_TOKEN or run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"The model {repository!r} has no revision {revision!r}. Specify a branch, a tag or a commit hash after @."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"Model {repository!r} not found as a directory or on the Hugging Face Hub. "
            "Check the name; for a private model, set HF_TOKEN."
        ) from error
    except ImportError as error:  # huggingface_hub imports its transfer backend on first use.
        raise MissingExtraError(
            f"huggingface_hub cannot import a dependency ({error}). Run: pip install --upgrade huggingface_hub"
        ) from error
    except Exception as error:  # Which errors a connection raises depends on the version of huggingface_hub.
        raise ModelError(
            f"The model {repository + f'@{revision}' * bool(revision)!r} is not a directory, is not in the cache and "
            f"could not be downloaded ({type(error).__name__}). Check the name and the network, or pass a directory."
        ) from error
    return directory
