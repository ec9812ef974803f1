"""Selection of a label source."""

from collections.abc import Callable

from lcerank.config.labels import QueryGeneratorConfig
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME, RuntimeConfig
from lcerank.data import Corpus, Queries
from lcerank.errors import InputError
from lcerank.labels.query_generation import generate_queries
from lcerank.labels.source import LabellingTask, LabelSet
from lcerank.labels.teacher_judge import DEFAULT_TEACHER, judge_queries
from lcerank.retrieval.lexical.analysis import ENGLISH, normalize_language

_DEFAULT_QUERY_COUNT, _MIN_QUERY_COUNT = 2_000, 100


def generate_labels(
    corpus: Corpus,
    queries: Queries,
    recipe: Recipe,
    config: QueryGeneratorConfig,
    language: str | None = None,
    runtime: RuntimeConfig = DEFAULT_RUNTIME,
    is_out_of_time: Callable[[], bool] = lambda: False,
) -> LabelSet:
    """Label `queries` with the teachers of `recipe` or, if `queries` is empty, generate queries for documents."""
    if recipe.relevance_level != 1:
        raise InputError("Generated labels have one grade. Remove --relevance-level, or pass --qrels.")
    if queries and config != QueryGeneratorConfig():
        raise InputError("The data has queries, so none are generated. Remove --writer and --writer-model.")
    max_queries = max(recipe.max_groups or _DEFAULT_QUERY_COUNT, _MIN_QUERY_COUNT)
    max_queries = max_queries if config.writer else min(max_queries, _DEFAULT_QUERY_COUNT)
    task = LabellingTask(
        corpus, max_queries, recipe.seed, normalize_language(language or ENGLISH), runtime, is_out_of_time
    )
    if queries:
        return judge_queries(task, queries, recipe.teacher or (DEFAULT_TEACHER,))
    return generate_queries(task, config)
