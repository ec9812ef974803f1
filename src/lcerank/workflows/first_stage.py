"""The first stage of a job: a built-in retriever, a custom one, or stored runs."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lcerank.config.runtime import DEFAULT_RUNTIME, RuntimeConfig
from lcerank.data import Corpus, Dataset, Queries, Run
from lcerank.errors import InputError
from lcerank.nn.hub import get_public_name
from lcerank.retrieval.arrays import get_or_compute_arrays
from lcerank.retrieval.folds import create_folds
from lcerank.retrieval.fusion import concatenate_runs
from lcerank.retrieval.index import parse_retriever_keywords
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.analysis import ENGLISH, normalize_language
from lcerank.retrieval.registry import DEFAULT_RETRIEVER, RetrieverConfig, build_retriever, get_spec
from lcerank.retrieval.retriever import FunctionRetriever, Retriever, SearchFunction
from lcerank.retrieval.saved import load_retriever, save_retriever
from lcerank.retrieval.spec import BuildContext, IndexRetriever, TrainingLabels
from lcerank.retrieval.tags import get_retriever_tag, normalize_tag
from lcerank.storage.artifacts import StrPath

StoredRun = StrPath | Run


class FirstStage:
    """Retrieves candidates for `dataset` from `retriever` or `run`, by default with BM25.

    The constructor validates its arguments. A built-in retriever is built on first use, learns only from the training
    split, and caches its index and its runs. `name` is the registry name, or a custom retriever's `name`.
    `training_seconds` limits the training of a tuned bi-encoder, and separately the total for its two folds.
    """

    def __init__(
        self,
        dataset: Dataset,
        retriever: str | Retriever | SearchFunction | None = None,
        run: StoredRun | Sequence[StoredRun] | None = None,
        config: RetrieverConfig | None = None,
        seed: int = 0,
        runtime: RuntimeConfig = DEFAULT_RUNTIME,
        training_seconds: float | None = None,
    ) -> None:
        self._training_seconds = training_seconds
        self._dataset, self._config, self._seed, self._runtime = dataset, config or RetrieverConfig(), seed, runtime
        self.notes: list[str] = []
        if run is not None:
            if retriever is not None:
                raise InputError("`retriever` and `run` are mutually exclusive. Pass one of them as the first stage.")
            retriever = _merge_runs([run] if isinstance(run, str | os.PathLike | Run) else run, dataset.corpus)
            self.notes = _describe_missing_queries(retriever, dataset)
        source: Any = DEFAULT_RETRIEVER if retriever is None else retriever
        self._custom_retriever: Retriever | None = None
        self._language = ENGLISH
        if isinstance(source, str):
            self.name, self._language = source, validate_retriever_config(source, self._config)
        elif settings := self._config.to_dict():
            raise InputError(f"A custom first stage cannot use {' or '.join(settings)}. Remove the setting.")
        elif (has_search_method := callable(getattr(source, "search", None))) or callable(source):
            self._custom_retriever = source if has_search_method else FunctionRetriever(source)
            custom_name = getattr(self._custom_retriever, "name", type(source).__name__)
            self.name = "your run" if isinstance(source, Run) else str(custom_name)
        else:
            raise InputError(
                f"`retriever` has no search(queries, k) method; got {type(source).__name__}. "
                "Pass a name, a lcerank.Retriever, or a function from a query's text to scored ids."
            )
        self.is_builtin = self._custom_retriever is None
        self.learns_from_labels = self.is_builtin and get_spec(self.name).learns_from_labels

    @property
    def display_name(self) -> str:
        """`name` with the overridden and the tuned settings, for reports. Builds the retriever if it is tuned."""
        models = {name: get_public_name(model) for name, model in self._config.get_model_overrides().items()}
        settings = {**self._config.overrides, **models}
        if self.learns_from_labels:
            settings |= {name: self._builtin_retriever.settings[name] for name in get_spec(self.name).learned_settings}
        if self._language != ENGLISH:
            settings["language"] = self._language
        assignments = [f"{name}={value:{'g' if isinstance(value, float) else ''}}" for name, value in settings.items()]
        return f"{self.name} ({', '.join(assignments)})" if assignments else self.name

    @property
    def tag(self) -> str:
        """The tag to store in a policy. Builds a built-in retriever, because the tag has its tuned settings."""
        retriever = self._builtin_retriever if self.is_builtin else self._custom_retriever
        return normalize_tag(get_retriever_tag(retriever) or self.name)

    def search(self, query_ids: Iterable[str], k: int) -> Run:
        """Return the top `k` rows of the corpus for exactly the queries `query_ids`."""
        queries = {query_id: self._dataset.queries[query_id] for query_id in query_ids}
        if self._custom_retriever is None:
            if get_spec(self.name).requires_cross_fitting:
                return self._search_cross_fitted(queries, k)
            return _search_cached(self._builtin_retriever, queries, k)
        run = self._custom_retriever.search(queries, k)
        if not isinstance(run, Run):
            raise InputError(
                f"{self.name}.search returned a {type(run).__name__}: "
                "return a Run, such as Run.from_dict({query_id: {doc_id: score}})."
            )
        return run.select(list(queries)).take_top(k).bind(self._dataset.corpus)

    def save(self, directory: StrPath) -> None:
        """Write the index that `open_index` loads. A custom first stage cannot be saved, so BM25 replaces it."""
        if self.is_builtin:
            save_retriever(directory, self._index, self.name, self._builtin_retriever)
        else:
            bm25 = build_retriever(self._index, DEFAULT_RETRIEVER, RetrieverConfig(), BuildContext())
            save_retriever(directory, self._index, DEFAULT_RETRIEVER, bm25, replaced_name=self.name)

    @cached_property
    def _index(self) -> InvertedIndex:
        return InvertedIndex.get_or_build_cached(self._dataset.corpus, self._runtime.threads, language=self._language)

    @cached_property
    def _build_context(self) -> BuildContext:
        dataset = self._dataset
        labels = TrainingLabels(dataset.queries, dataset.relevant_train) if self.learns_from_labels else None
        return BuildContext(self._runtime, self._seed, labels, training_seconds=self._training_seconds)

    @cached_property
    def _builtin_retriever(self) -> IndexRetriever:
        return build_retriever(self._index, self.name, self._config, self._build_context)

    def _search_cross_fitted(self, queries: Queries, k: int) -> Run:
        """Search for each training query with the retriever of the fold that holds it out."""
        retriever, runs, remaining_queries = self._builtin_retriever, [], dict(queries)
        learned_settings = {name: retriever.settings[name] for name in get_spec(self.name).learned_settings}
        fold_config = RetrieverConfig({**self._config.overrides, **learned_settings}).select(self.name)
        for context, (_, held_out_qrels) in create_folds(self._build_context):
            if held_out := {
                query_id: remaining_queries.pop(query_id) for query_id in queries if query_id in held_out_qrels
            }:
                runs.append(_search_cached(build_retriever(self._index, self.name, fold_config, context), held_out, k))
        return concatenate_runs([*runs, _search_cached(retriever, remaining_queries, k)]).select(list(queries))


def _search_cached(retriever: IndexRetriever, queries: Queries, k: int) -> Run:
    def compute_arrays() -> list[np.ndarray]:
        run = retriever.search(queries, k)
        return [run.offsets, run.docs, run.scores]

    key = [retriever.fingerprint, list(queries.items()), int(k)]
    offsets, rows, scores = get_or_compute_arrays("run", key, compute_arrays)
    return Run(list(queries), offsets, rows, scores, retriever.index.doc_ids)


def validate_retriever_config(retriever_name: str, config: RetrieverConfig) -> str:
    """Validate `config` for a built-in retriever without reading any data, and return the index's language."""
    language = normalize_language(ENGLISH if config.language is None else config.language)
    config.resolve(retriever_name)
    return language


def open_index(folder: StrPath, retriever: str | None = None, **settings: Any) -> tuple[Retriever, Corpus]:
    """Return a retriever over the saved index `folder`, and its corpus.

    The default `retriever` is the one that `fit` saved with the index, or else BM25. `settings` override saved ones.
    """
    loaded_retriever = load_retriever(folder, retriever, *parse_retriever_keywords(settings))
    return loaded_retriever, loaded_retriever.index.corpus


def _bind_run(source: StoredRun, corpus: Corpus) -> Run:
    if isinstance(source, Run):
        return source.bind(corpus)
    run = Run.read(source)
    try:
        return run.bind(corpus)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _merge_runs(sources: Sequence[StoredRun], corpus: Corpus) -> Run:
    """Return one run from `sources`, which must have disjoint queries."""
    if not sources:
        raise InputError("`run` must contain at least one run; got an empty list.")
    runs = [_bind_run(source, corpus) for source in sources]
    query_counts = Counter(query_id for run in runs for query_id in run.query_ids)
    if duplicate_ids := [query_id for query_id, count in query_counts.items() if count > 1]:
        raise InputError(
            f"More than one run has results for {len(duplicate_ids):,} of the queries, for example "
            f"{duplicate_ids[0]!r}: each query must be in only one run."
        )
    tags = {run.tag for run in runs}
    return concatenate_runs(runs).with_tag(tags.pop() if len(tags) == 1 else None)


def _describe_missing_queries(run: Run, dataset: Dataset) -> list[str]:
    """Return a note for each split in which `run` misses some queries. Raise if it misses a whole split."""
    covered_ids = {query_id for query_id, size in zip(run.query_ids, np.diff(run.offsets), strict=True) if size}
    notes = []
    for split, qrels in {"training": dataset.train, "dev": dataset.dev, "test": dataset.test}.items():
        missing_ids = [query_id for query_id in qrels if query_id not in covered_ids]
        if not missing_ids:
            continue
        if len(missing_ids) == len(qrels):
            raise InputError(
                f"The run has no results for any of the {len(qrels):,} {split} queries, for example "
                f"{missing_ids[0]!r}: one or more runs must cover the training, dev and test queries."
            )
        notes.append(
            f"The run has no results for {len(missing_ids):,} of {len(qrels):,} {split} queries, "
            f"for example {missing_ids[0]!r}."
        )
    return notes
