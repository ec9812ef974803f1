"""Validation of a study's arguments."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset
from lcerank.errors import InputError
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.workflows.first_stage import FirstStage
from lcerank.workflows.study.design import EXPERIMENTS, RANDOM_NEGATIVES, RETRIEVERS
from lcerank.workflows.study.retrievers import StudyRetriever


def convert_to_list(value: Any) -> list[Any]:
    """Return a single value, a sequence or None as a list."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _split_names(value: Any) -> list[Any]:
    """Return `value` as a list, with strings split at commas."""
    parts = (item.replace(",", " ").split() if isinstance(item, str) else [item] for item in convert_to_list(value))
    return [word for part in parts for word in part]


def parse_experiments(value: str | Sequence[str] | None, first_stage_count: int) -> tuple[str, ...]:
    """Return the experiments named in `value`, by default all that can run with `first_stage_count` first stages."""
    supported = [name for name in EXPERIMENTS if name != "transfer" or first_stage_count > 1]
    requested = _split_names(value) or supported
    for name in requested:
        if name not in EXPERIMENTS:
            raise InputError(f"Unknown experiment {name!r}; available experiments: {', '.join(EXPERIMENTS)}.")
        if name not in supported:
            raise InputError("experiment=transfer requires two first stages or more: repeat --retriever.")
    return tuple(name for name in EXPERIMENTS if name in requested)


def list_seeds(first_seed: int, count: int) -> tuple[int, ...]:
    if type(count) is not int or not 1 <= count <= 100:
        raise InputError(f"`seeds` must be the number of seeds, an integer from 1 to 100; got {count!r}.")
    return tuple(range(first_seed, first_seed + count))


def parse_group_sizes(value: Iterable[int]) -> tuple[int, ...]:
    sizes = convert_to_list(value)
    if not all(type(size) is int and size >= 2 for size in sizes) or len(set(sizes)) < 2:
        raise InputError(f"`group_sizes` must be two or more distinct integers of at least 2; got {value!r}.")
    return tuple(sorted(set(sizes)))


def create_retrievers(
    dataset: Dataset, retriever: Any, run: Any, config: RetrieverConfig, seed: int, runtime: RuntimeConfig
) -> dict[str, StudyRetriever]:
    """Return the first stages by name. A built-in retriever takes the settings in `config` that it accepts."""
    is_named = isinstance(retriever, Mapping)
    named_retrievers = list(retriever.items()) if is_named else [(None, item) for item in _split_names(retriever)]
    if not named_retrievers and run is None:
        named_retrievers = [(None, name) for name in RETRIEVERS]
    stages: list[tuple[str | None, StudyRetriever]] = []
    unused_settings = set(config.to_dict())
    for name, item in named_retrievers:
        retriever_config = config.select(item) if isinstance(item, str) else RetrieverConfig()
        unused_settings -= retriever_config.to_dict().keys()
        stage = FirstStage(dataset, item, None, retriever_config, seed, runtime)
        stages.append(
            (name, StudyRetriever(stage, _get_cache_key(stage.name, retriever_config) if stage.is_builtin else None))
        )
    if unused_settings:
        raise InputError(f"None of the first stages has the setting {min(unused_settings)}: remove it.")
    if run is not None:
        stages.append(("run", StudyRetriever(FirstStage(dataset, run=run), None)))
    sources: dict[str, StudyRetriever] = {}
    for name, source in stages:
        name = str(name or source.first_stage.name)
        if name in sources or name == RANDOM_NEGATIVES:
            raise InputError(f"The name {name!r} is already in use: list each first stage once, with a unique name.")
        sources[name] = source
    return sources


def _get_cache_key(name: str, config: RetrieverConfig) -> object:
    """Return the retriever's key, or None if `config` names a model directory, whose content may change."""
    return (
        None
        if any(Path(model).is_dir() for model in config.get_model_overrides().values())
        else [name, config.to_dict()]
    )
