"""Per-query measure values of each system in a study."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from lcerank.data import Corpus, Qrels, Run
from lcerank.evaluation import evaluate
from lcerank.workflows.study.collapse import SEPARATION, SPREAD, measure_collapse
from lcerank.workflows.study.design import StudyDesign, System

MRR, NDCG = MEASURES = "MRR@100", "nDCG@10"


class StudyResults:
    """Evaluates systems on demand, and caches the values. `seeds` maps each experiment to its finished seeds."""

    def __init__(self, design: StudyDesign, qrels: Qrels, corpus: Corpus, get_run: Callable[[System], Run]) -> None:
        self.design, self.qrels = design, qrels
        self.seeds: dict[str, list[int]] = {}
        self._corpus, self._get_chunk_run = corpus, get_run
        self._get_measures = cache(self._evaluate_measures)
        self._get_collapse = cache(self._evaluate_collapse)

    def get_run(self, system: System) -> Run:
        return self._get_chunk_run(system).by_document(self._corpus)

    def get_values(self, systems: Iterable[System], measure: str) -> np.ndarray:
        """Return the values of `measure`, of shape [systems, queries]."""
        get_values = self._get_collapse if measure in (SEPARATION, SPREAD) else self._get_measures
        return np.array([get_values(system)[measure] for system in systems])

    def get_seed_values(
        self, experiment: str, measure: str, first_stage: str | None = None, **overrides: object
    ) -> np.ndarray:
        """Return `measure` as [seeds, queries]. `first_stage` and `overrides` go to `StudyDesign.create_system`."""
        return self.get_values(
            (self.design.create_system(seed, first_stage, **overrides) for seed in self.seeds[experiment]), measure
        )

    def get_baseline_values(self, first_stage: str, measure: str) -> np.ndarray:
        return self.get_values([System((), first_stage)], measure)

    @property
    def stages_by_quality(self) -> list[str]:
        return sorted(self.design.stages, key=lambda name: self.get_baseline_values(name, MRR).mean())

    def _evaluate_measures(self, system: System) -> dict[str, np.ndarray]:
        level = self.design.recipe.relevance_level
        return evaluate(self.qrels, self.get_run(system), MEASURES, relevance_level=level).per_query

    def _evaluate_collapse(self, system: System) -> dict[str, np.ndarray]:
        recipe = self.design.recipe
        candidates = (
            self._get_chunk_run(System((), system.first_stage)).take_top(recipe.depth).by_document(self._corpus)
        )
        return measure_collapse(self.qrels, candidates, self.get_run(system), recipe.relevance_level)
