"""A study's models and their scores, stored in its output directory, so that nothing is trained or scored twice."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Run
from lcerank.data.ragged import compute_offsets, compute_segment_ids
from lcerank.errors import DivergedError
from lcerank.progress import log_message
from lcerank.reranking.ensemble import measure_score_distribution
from lcerank.reranking.finetuning.train import train
from lcerank.reranking.reranker import Reranker
from lcerank.storage.artifacts import read_manifest, write_artifact
from lcerank.storage.hashing import compute_content_hash
from lcerank.workflows.study.design import System, Trial
from lcerank.workflows.study.models import StudyModels
from lcerank.workflows.study.retrievers import StudyRetrievers

_ARTIFACT_KIND, _VERSION = "scores", 1
_SCORES_FILE = "pairs.npz"
_EXCLUDED_FROM_KEY = ("model", "teacher", "max_eval_queries", "save_every")


@dataclass
class TrialRecord:
    """The state of one trial. `scored_runs` has the keys of the first-stage runs that are fully scored."""

    failure: str | None = None
    score_distribution: Sequence[float] = (0.0, 1.0)
    scored_runs: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"training": 0.0, "scoring": 0.0, "cpu": 0.0})

    def to_json(self) -> dict[str, Any]:
        return {
            "failure": self.failure,
            "scale": self.score_distribution,
            "covers": self.scored_runs,
            "seconds": self.seconds,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["failure"], stored["scale"], stored["covers"], stored["seconds"])


class TrialStore:
    """Stores each trial's model in `models/NAME`, and its scores by (query, document) pair in `scores/NAME`."""

    def __init__(
        self, directory: Path, retrievers: StudyRetrievers, models: StudyModels, runtime: RuntimeConfig
    ) -> None:
        self._directory, self._retrievers, self._models, self._runtime = directory, retrievers, models, runtime
        self._recipe = models.design.recipe
        data = retrievers.dataset
        # A pair's key is an int64: the query index in the high 32 bits, and the document row in the low 32 bits.
        self._query_ids = sorted({*data.dev, *data.test})
        self._query_indices = {query: index for index, query in enumerate(self._query_ids)}
        texts = [[(query, data.queries[query]) for query in sorted(ids)] for ids in (data.train, self._query_ids)]
        self._data_key = compute_content_hash([data.corpus.fingerprint, texts, data.train, self._recipe.seed])
        self._records: dict[Trial, TrialRecord] = {}
        self.get_trial_name = cache(self._compute_trial_name)

    def get_recipe_key(self, recipe: Recipe) -> object:
        """Return the inputs of training with `recipe`, except the negatives. Models are identified by fingerprint."""
        settings = {name: value for name, value in recipe.to_job_key().items() if name not in _EXCLUDED_FROM_KEY}
        models = [self._models.get_summary(model).fingerprint for model in (recipe.model, *(recipe.teacher or ()))]
        return [self._data_key, settings, models]

    def _compute_trial_name(self, trial: Trial) -> str:
        key = compute_content_hash(
            [self.get_recipe_key(self._models.get_recipe(trial)), self._retrievers.get_groups_key(trial.negatives)]
        )
        return sanitize_file_name(f"{trial.loss}-{trial.negatives}-group{trial.group_size}-seed{trial.seed}-{key[:12]}")

    def get_record(self, trial: Trial) -> TrialRecord:
        if trial not in self._records:
            directory = self._get_path("scores", trial)
            stored = read_manifest(directory, _ARTIFACT_KIND, _VERSION)["record"] if directory.exists() else {}
            self._records[trial] = TrialRecord.from_json(stored) if stored else TrialRecord()
        return self._records[trial]

    def is_trained(self, trial: Trial) -> bool:
        return bool(self.get_record(trial).failure) or self._get_path("models", trial).exists()

    def list_unscored_stages(self, trial: Trial, stages: Sequence[str]) -> list[str]:
        scored_runs = self.get_record(trial).scored_runs
        return [stage for stage in stages if self._retrievers.get_candidates_key(stage) not in scored_runs]

    def complete_trial(self, trial: Trial, stages: Sequence[str]) -> None:
        """Train the model of `trial` and score the candidates of `stages`, skipping results that are already stored."""
        record = self.get_record(trial)
        keys, scores = self._read_scores(trial)
        requested_keys = np.concatenate([self._encode_pairs(self._get_top_candidates(stage)) for stage in stages])
        if not self.is_trained(trial):
            keys, scores, record.scored_runs = keys[:0], scores[:0], []  # Discard a deleted model's scores.
            self._train_trial(trial, record)
            self._write_scores(trial, record, keys, scores)
        new_keys = np.setdiff1d(requested_keys, keys)
        new_scores = np.zeros(len(new_keys))
        if len(new_keys) and not record.failure:
            with _record_duration(record, "scoring"):
                new_scores = self._score_pairs(trial, record, new_keys)
        record.scored_runs += map(self._retrievers.get_candidates_key, stages)
        self._write_scores(trial, record, np.concatenate([keys, new_keys]), np.concatenate([scores, new_scores]))

    def get_run(self, system: System) -> Run:
        """Return the first stage's candidates, reranked by `system`."""
        candidates = self._retrievers.get_candidates(system.first_stage)
        if not system.trials:
            return candidates
        requested_keys = self._encode_pairs(self._get_top_candidates(system.first_stage))
        members = [self._lookup_scores(trial, requested_keys, system.first_stage) for trial in system.trials]
        if len(members) > 1:
            distributions = [self.get_record(trial).score_distribution for trial in system.trials]
            members = [(scores - mean) / std for scores, (mean, std) in zip(members, distributions, strict=True)]
        return candidates.rescore_top(self._recipe.depth, np.mean(members, axis=0))

    def _lookup_scores(self, trial: Trial, requested_keys: np.ndarray, stage: str) -> np.ndarray:
        keys, scores = self._read_scores(trial)
        if not np.isin(requested_keys, keys).all():  # A first stage rebuilt on a GPU may return different candidates.
            self.complete_trial(trial, [stage])
            keys, scores = self._read_scores(trial)
        return scores[np.searchsorted(keys, requested_keys)]

    def _train_trial(self, trial: Trial, record: TrialRecord) -> None:
        groups, recipe = self._retrievers.get_groups(trial.negatives), self._models.get_recipe(trial)
        try:
            with _record_duration(record, "training"):
                train(groups, self._get_path("models", trial), recipe, **self._runtime.to_dict())
        except DivergedError as error:  # Divergence is a result of the study, not a failure of the job.
            record.failure = str(error)
            log_message(f"{error} The study continues, and counts this model as giving every pair the same score.")

    def _score_pairs(self, trial: Trial, record: TrialRecord, keys: np.ndarray) -> np.ndarray:
        data = self._retrievers.dataset
        reranker = Reranker.load(
            self._get_path("models", trial),
            precision=self._recipe.precision,
            device=self._runtime.device,
            threads=self._runtime.threads,
        )
        record.score_distribution = measure_score_distribution(reranker.members[0])
        query_indices, sizes = np.unique(keys >> 32, return_counts=True)
        query_ids = [self._query_ids[index] for index in query_indices]
        pairs = Run(query_ids, compute_offsets(sizes), keys & 0xFFFFFFFF, -np.arange(len(keys)), data.corpus.ids)
        return reranker.logits(pairs, data.corpus, data.queries)

    def _get_top_candidates(self, stage: str) -> Run:
        return self._retrievers.get_candidates(stage).take_top(self._recipe.depth)

    def _encode_pairs(self, run: Run) -> np.ndarray:
        query_indices = np.array([self._query_indices[query] for query in run.query_ids], np.int64)
        return query_indices[compute_segment_ids(run.offsets)] << 32 | run.docs

    def _get_path(self, subdirectory: str, trial: Trial) -> Path:
        return self._directory / subdirectory / self.get_trial_name(trial)

    def _read_scores(self, trial: Trial) -> tuple[np.ndarray, np.ndarray]:
        path = self._get_path("scores", trial) / _SCORES_FILE
        if not path.parent.exists():
            return np.empty(0, np.int64), np.empty(0, np.float32)
        with np.load(path) as arrays:
            return arrays["keys"], arrays["scores"]

    def _write_scores(self, trial: Trial, record: TrialRecord, keys: np.ndarray, scores: np.ndarray) -> None:
        order, path = keys.argsort(), self._get_path("scores", trial)
        with write_artifact(
            path, _ARTIFACT_KIND, _VERSION, {"record": record.to_json()}, overwrite=True
        ) as staging_directory:
            np.savez(staging_directory / _SCORES_FILE, keys=keys[order], scores=scores[order].astype(np.float32))


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


@contextmanager
def _record_duration(record: TrialRecord, stage: str) -> Iterator[None]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    try:
        yield
    finally:
        record.seconds[stage] += time.perf_counter() - wall_start
        record.seconds["cpu"] += time.process_time() - cpu_start
