"""The remaining time of a study, estimated from a few training steps of each starting model."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Groups, sample_queries
from lcerank.data.ragged import RaggedArray
from lcerank.reranking.finetuning.time_estimate import estimate_training_time
from lcerank.workflows.study.design import Trial
from lcerank.workflows.study.models import StudyModels
from lcerank.workflows.study.retrievers import StudyRetrievers, create_random_run
from lcerank.workflows.study.store import TrialStore

_NEW_PAIR_FRACTION = 0.2  # Approximate fraction of a first stage's candidates that no earlier stage returned.
_SAMPLE_QUERY_COUNT = 200
_OVERHEAD_SECONDS = 1.0  # Seconds to load and save a model and its scores.


class StudyTimeEstimate:
    """Measures on random groups, so the estimate is available before any first stage is built."""

    def __init__(
        self, retrievers: StudyRetrievers, models: StudyModels, store: TrialStore, runtime: RuntimeConfig
    ) -> None:
        self._retrievers, self._models, self._store, self._runtime = retrievers, models, store, runtime
        self._get_costs = cache(self._measure_costs)

    def estimate_seconds(self, trials: Mapping[Trial, Sequence[str]]) -> float:
        return sum(self._estimate_trial_seconds(trial, stages) for trial, stages in trials.items())

    def _estimate_trial_seconds(self, trial: Trial, stages: Sequence[str]) -> float:
        run_count = len(self._store.list_unscored_stages(trial, stages))
        if not run_count:
            return 0.0
        seconds_per_group_member, seconds_per_pair = self._get_costs(trial.model)
        training_seconds = 0.0 if self._store.is_trained(trial) else seconds_per_group_member * trial.group_size
        depth = min(self._models.design.recipe.depth, len(self._retrievers.dataset.corpus))
        effective_run_count = _NEW_PAIR_FRACTION * run_count + (1 - _NEW_PAIR_FRACTION) * (run_count == len(stages))
        pair_count = effective_run_count * depth * len(self._retrievers.qrels)
        return _OVERHEAD_SECONDS + training_seconds + seconds_per_pair * pair_count

    def _measure_costs(self, model: str) -> tuple[float, float]:
        """Return the seconds of a full training run per unit of group size, and the seconds to score a pair."""
        data, recipe = self._retrievers.dataset, self._models.design.recipe.replace(model=model, max_eval_queries=1)
        query_ids = sample_queries(data.train, _SAMPLE_QUERY_COUNT, recipe.seed)
        pools = np.split(create_random_run(data, query_ids, recipe).docs, len(query_ids))
        texts = [data.queries[query] for query in query_ids]
        positives, negatives = RaggedArray.from_lists([pool[:1] for pool in pools]), RaggedArray.from_lists(pools)
        groups = Groups(data.corpus, query_ids, texts, positives, negatives)
        estimate = estimate_training_time(groups, recipe, self._runtime)
        return estimate.training_seconds / recipe.group_size, 1 / estimate.scoring_rate
