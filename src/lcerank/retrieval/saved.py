"""An index saved with its retriever, which loads with its tuned settings, weights and vectors."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lcerank.progress import log_message
from lcerank.retrieval.inverted_index import KIND, VERSION, InvertedIndex
from lcerank.retrieval.registry import DEFAULT_RETRIEVER, RetrieverConfig, build_retriever, get_spec
from lcerank.retrieval.spec import BuildContext, IndexRetriever, SavedIndex
from lcerank.retrieval.tags import compute_retriever_tag, normalize_tag
from lcerank.storage.artifacts import StrPath, read_manifest, write_artifact


def save_retriever(
    directory: StrPath, index: InvertedIndex, name: str, retriever: IndexRetriever, replaced_name: str | None = None
) -> None:
    """Save `index` with `retriever`. `replaced_name` is the custom first stage that `retriever` substitutes for."""
    metadata = {"retriever": {"name": name, "settings": retriever.settings, "stands_for": replaced_name}}
    with write_artifact(directory, KIND, VERSION, metadata) as staging_directory:
        metadata |= index.write_files(staging_directory) | get_spec(name).save(retriever, staging_directory)


def read_retriever_entry(directory: StrPath) -> dict[str, Any] | None:
    """Return the saved retriever's `name`, `settings` and `stands_for` (the replaced first stage), or None."""
    return read_manifest(directory, KIND, VERSION).get("retriever")


def read_saved_tag(directory: StrPath) -> str | None:
    """Return the tag of the first stage that `fit` saved in `directory`, or None for an index without a retriever."""
    manifest = read_manifest(directory, KIND, VERSION)
    if not (entry := manifest.get("retriever")):
        return None
    if entry["stands_for"]:
        return normalize_tag(entry["stands_for"])
    spec = get_spec(entry["name"])
    return compute_retriever_tag(spec.tag_kind or spec.name, entry["settings"], manifest["analysis"])


def load_retriever(
    directory: StrPath, name: str | None, config: RetrieverConfig, context: BuildContext
) -> IndexRetriever:
    """Return the retriever saved in the index `directory` with `config` applied, or BM25 if there is none.

    Another `name`, labels in `context` or an override in the spec's `rebuild_settings` builds a new retriever.
    """
    index = InvertedIndex.load(directory)
    saved_index = SavedIndex(Path(directory), read_manifest(directory, KIND, VERSION))
    entry, context = saved_index.manifest.get("retriever"), replace(context, saved_index=saved_index)
    if not entry or name not in (None, entry["name"]):
        return build_retriever(index, name or DEFAULT_RETRIEVER, config, context)
    spec = get_spec(entry["name"])
    if not context.labels and config.overrides.keys().isdisjoint(spec.rebuild_settings):
        if entry["stands_for"] and name is None:
            log_message(f"{directory} cannot store its first stage, {entry['stands_for']}. BM25 is used instead.")
        config = RetrieverConfig({**RetrieverConfig(entry["settings"]).select(spec.name).overrides, **config.overrides})
        if spec.load:
            return spec.load(index, config.resolve(spec.name), saved_index, context.runtime)
    return build_retriever(index, spec.name, config, context)
