"""`study`: validates its arguments, reads the data, and starts the job."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lcerank.config.data import DataConfig
from lcerank.config.recipe import PLAIN_LCE, Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset, Source
from lcerank.errors import InputError
from lcerank.retrieval import Retriever
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.retriever import SearchFunction
from lcerank.storage.artifacts import StrPath
from lcerank.workflows.first_stage import StoredRun
from lcerank.workflows.study import arguments
from lcerank.workflows.study.design import DEFAULT_RECIPE, GROUP_SIZES, StudyDesign
from lcerank.workflows.study.report import Study

_RetrieverArgument = str | Retriever | SearchFunction


def study(
    data: Source | None = None,
    *,
    output: StrPath,
    experiment: str | Sequence[str] | None = None,
    retriever: _RetrieverArgument | Sequence[_RetrieverArgument] | Mapping[str, _RetrieverArgument] | None = None,
    run: StoredRun | Sequence[StoredRun] | None = None,
    seeds: int = 3,
    group_sizes: Sequence[int] = GROUP_SIZES,
    larger_model: StrPath | None = None,
    ensemble_model: StrPath | Sequence[StrPath] | None = None,
    split: str = "test",
    recipe: StrPath | Recipe | None = None,
    device: str = "auto",
    threads: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Study | None:
    """Train and test every model of each `experiment`, and write the models and the report to `output`.

    Results already stored in `output` are reused. `data` is read as in `fit`. Experiments with a single first stage use
    the last `retriever`. `settings` are fields of `DataConfig`, `Recipe` or the retrievers' configs.
    `dry_run` only prints the estimated time, and returns None.
    """
    if recipe is None:
        recipe = Recipe(**PLAIN_LCE) if settings.get("model") not in (None, DEFAULT_RECIPE.model) else DEFAULT_RECIPE
    data_config, retriever_config = DataConfig.pop_from(settings), RetrieverConfig.pop_from(settings)
    recipe, runtime = Recipe.read(recipe).replace(**settings), RuntimeConfig(device=device, threads=threads)
    if split not in ("dev", "test"):
        raise InputError(f"`split` must be dev or test; got {split!r}.")
    design_options: dict[str, Any] = {
        "seeds": arguments.list_seeds(recipe.seed, seeds),
        "group_sizes": arguments.parse_group_sizes(group_sizes),
        "larger_model": larger_model and os.fspath(larger_model),
        "ensemble_models": tuple(map(os.fspath, arguments.convert_to_list(ensemble_model))),
    }
    dataset = Dataset.read(data, **data_config.to_dict(), seed=recipe.seed, relevance_level=recipe.relevance_level)
    sources = arguments.create_retrievers(dataset, retriever, run, retriever_config, recipe.seed, runtime)
    design = StudyDesign(
        recipe, arguments.parse_experiments(experiment, len(sources)), tuple(sources), split=split, **design_options
    )

    # Deferred, so that input errors are raised before torch loads.
    from lcerank.workflows.study.job import StudyJob

    job = StudyJob(dataset, sources, design, Path(output), runtime)
    if dry_run:
        job.print_estimate()
        return None
    return job.run(overwrite)
