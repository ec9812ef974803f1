"""A study's first stages: their candidates for the evaluated queries, and their groups for training."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset, Groups, Qrels, Run, sample_queries
from lcerank.data.ragged import RaggedArray, compute_offsets
from lcerank.reranking.finetuning.mining import QUERIES_PER_GROUP, compute_search_depth, mine
from lcerank.storage.hashing import compute_content_hash
from lcerank.workflows.first_stage import FirstStage
from lcerank.workflows.study.design import RANDOM_NEGATIVES, StudyDesign

_MAX_METRIC_DEPTH = 100
_RANDOM_RUN_STREAM = 3  # Separates this random stream from others with the same seed.


class StudyRetriever(NamedTuple):
    """`cache_key` identifies `first_stage` without building it. If it is None, the run's fingerprint is used."""

    first_stage: FirstStage
    cache_key: object


class StudyRetrievers:
    """Runs each first stage lazily, and once. `qrels` covers the evaluated queries."""

    def __init__(self, dataset: Dataset, sources: Mapping[str, StudyRetriever], design: StudyDesign) -> None:
        self.dataset, self.sources = dataset, sources
        self._main_stage, self._recipe = design.main_stage, design.recipe
        recipe = design.recipe
        self.qrels = _sample_qrels(getattr(dataset, design.split), recipe.max_eval_queries, recipe.seed)
        self._train_qrels = _sample_qrels(
            dataset.train, recipe.max_groups and QUERIES_PER_GROUP * recipe.max_groups, recipe.seed
        )
        self.get_candidates = cache(self._search_candidates)
        self.get_candidates_key = cache(self._compute_candidates_key)
        self.get_groups = cache(self._create_groups)
        self.get_groups_key = cache(self._compute_groups_key)
        self._get_training_run = cache(self._search_training_queries)

    def _compute_candidates_key(self, first_stage: str) -> str:
        return compute_content_hash(
            [self.sources[first_stage].cache_key or self.get_candidates(first_stage).fingerprint, list(self.qrels)]
        )

    def _compute_groups_key(self, first_stage: str) -> str:
        if first_stage == RANDOM_NEGATIVES:
            return compute_content_hash([RANDOM_NEGATIVES, self.get_groups_key(self._main_stage)])
        return compute_content_hash(
            self.sources[first_stage].cache_key or self._get_training_run(first_stage).fingerprint
        )

    def _search_candidates(self, first_stage: str) -> Run:
        return self.sources[first_stage].first_stage.search(self.qrels, max(self._recipe.depth, _MAX_METRIC_DEPTH))

    def _search_training_queries(self, first_stage: str) -> Run:
        depth = compute_search_depth(self._train_qrels, self._recipe.depth, self._recipe.positives)
        return self.sources[first_stage].first_stage.search(self._train_qrels, depth)

    def _create_groups(self, first_stage: str) -> Groups:
        if first_stage != RANDOM_NEGATIVES:
            return self._mine_groups(self._get_training_run(first_stage), self._recipe.positives)
        # Reuse the main first stage's queries and positives, so that only the negatives differ.
        localized = self.get_groups(self._main_stage)
        groups = self._mine_groups(create_random_run(self.dataset, localized.query_ids, self._recipe), "all")
        positives = dict(zip(localized.query_ids, localized.positives, strict=True))
        return replace(groups, positives=RaggedArray.from_lists([positives[query] for query in groups.query_ids]))

    def _mine_groups(self, run: Run, positives: str) -> Groups:
        dataset, recipe = self.dataset, self._recipe
        qrels = {query: self._train_qrels[query] for query in run.query_ids}
        level = recipe.relevance_level
        return mine(
            run, qrels, dataset.corpus, dataset.queries, depth=recipe.depth, positives=positives, relevance_level=level
        )


def create_random_run(dataset: Dataset, query_ids: list[str], recipe: Recipe) -> Run:
    """Return `recipe.depth` documents for each query, sampled uniformly from the corpus."""
    corpus, generator = dataset.corpus, np.random.default_rng([_RANDOM_RUN_STREAM, recipe.seed])
    size = min(recipe.depth, len(corpus))
    docs = np.concatenate([generator.choice(len(corpus), size, replace=False) for _ in query_ids])
    return Run(query_ids, compute_offsets([size] * len(query_ids)), docs, -np.arange(len(docs)), corpus.ids)


def _sample_qrels(qrels: Qrels, limit: int | None, seed: int) -> Qrels:
    return {query: qrels[query] for query in sample_queries(qrels, limit, seed)}
