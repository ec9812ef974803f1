"""`fit`: validates its arguments, reads the data, and starts the job."""

from collections.abc import Sequence
from typing import Any

from lcerank.config.data import DataConfig
from lcerank.config.fit import FitConfig
from lcerank.config.labels import QueryGeneratorConfig
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Source
from lcerank.data.dataset import split_dataset
from lcerank.data.inputs import DatasetInputs, read_inputs
from lcerank.errors import InputError
from lcerank.labels.source import LabelSet
from lcerank.progress import log_message
from lcerank.retrieval import Retriever
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.retriever import SearchFunction
from lcerank.storage.artifacts import StrPath
from lcerank.workflows.first_stage import FirstStage, StoredRun, validate_retriever_config
from lcerank.workflows.fit.context import FitContext
from lcerank.workflows.fit.label_defaults import apply_label_defaults
from lcerank.workflows.fit.report import Report

_LABELLING_FRACTION, _RETRIEVER_TRAINING_FRACTION = 0.35, 0.15  # Fractions of `time_budget`.


def fit(
    data: Source | None = None,
    *,
    output: StrPath,
    retriever: str | Retriever | SearchFunction | None = None,
    run: StoredRun | Sequence[StoredRun] | None = None,
    recipe: StrPath | Recipe = "default",
    overwrite: bool = False,
    **settings: Any,
) -> Report:
    """Check, retrieve, mine, train, select a model on dev, and test it. The same call resumes an interrupted job.

    Pass `data` (a BEIR directory, one table or an ir_datasets name), or the keywords `corpus`, `queries`, `qrels`,
    `dev_qrels` and `test_qrels`, each a path or the object. Without labels, a model generates them: see `writer` and
    `writer_model`. The first stage is BM25 unless there is a `retriever` or a `run`. `settings` are the fields of
    `FitConfig` (`time_budget`, `shortcuts`), `RuntimeConfig` (`device`, `threads`, `tensorboard`), `DataConfig`,
    `RetrieverConfig` and `Recipe`; `Recipe` fields override `recipe`.
    """
    context = FitContext(output, overwrite, FitConfig.pop_from(settings), RuntimeConfig.pop_from(settings))
    generator_config = QueryGeneratorConfig.pop_from(settings)
    data_config, retriever_config = DataConfig.pop_from(settings), RetrieverConfig.pop_from(settings)
    recipe = Recipe.read(recipe).replace(**settings)
    runs = run if isinstance(run, list | tuple) else [run]
    context.check_output_directory(
        recipe, data, *data_config.to_dict().values(), *retriever_config.overrides.values(), *runs
    )
    if run is None and isinstance(retriever, str | None):  # Fail before the costly label generation.
        validate_retriever_config(retriever or "bm25", retriever_config)
    with context.budget.time_stage("reading"):
        inputs = read_inputs(data, data_config, recipe.relevance_level)
        log_message(inputs.summary.format_text(include_notes=False))
        if not inputs.splits:
            labels = _generate_labels(
                inputs, generator_config, recipe, context, retriever_config.language, run is not None
            )
            inputs = inputs.with_generated_labels(labels.queries, labels.qrels, [labels.note])
            recipe = apply_label_defaults(recipe, labels.provenance)
        elif generator_config != QueryGeneratorConfig():
            raise InputError("--writer requires a corpus without queries or labels; got labels. Remove --writer.")
        dataset = split_dataset(inputs, recipe.seed, recipe.relevance_level)
        training_seconds = context.budget.total_seconds and _RETRIEVER_TRAINING_FRACTION * context.budget.total_seconds
        first_stage = FirstStage(
            dataset, retriever, run, retriever_config, recipe.seed, context.runtime, training_seconds
        )

    from lcerank.workflows.fit.job import FitJob  # Deferred, so that input errors are raised before torch loads.

    return FitJob(dataset, first_stage, recipe, context).run()


def _generate_labels(
    inputs: DatasetInputs,
    generator_config: QueryGeneratorConfig,
    recipe: Recipe,
    context: FitContext,
    language: str | None,
    has_run: bool,
) -> LabelSet:
    """Return model-generated labels for the unlabelled `inputs`."""
    from lcerank.labels.generation import generate_labels
    from lcerank.workflows.fit.job import broadcast_remaining_seconds

    def is_past_deadline() -> bool:
        total = context.budget.total_seconds
        return total is not None and broadcast_remaining_seconds(context.budget) < (1 - _LABELLING_FRACTION) * total

    if inputs.table_error:
        log_message(f"{inputs.table_error} Until then it is read as documents without labels.")
    recipe.check_fields(inputs.corpus.fields)
    if has_run and not inputs.queries:
        raise InputError("--run cannot have results for generated queries. Pass --queries, or remove --run.")
    return generate_labels(
        inputs.corpus, inputs.queries, recipe, generator_config, language, context.runtime, is_past_deadline
    )
