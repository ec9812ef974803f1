"""The starting model and the tuned model, loaded for selection and testing."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset, Run
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.saving import save_model
from lcerank.reranking.reranker import Reranker
from lcerank.reranking.scorer import Scorer
from lcerank.workflows.fit.selection_rule import RerankingCandidate

_LATENCY_QUERY_COUNT = 3


class FitModels:
    """`checkpoints` has `TUNED`, and `BASE` if that has a ranking head. Logits are cached in `work_directory`."""

    def __init__(
        self,
        checkpoints: dict[str, Checkpoint],
        dataset: Dataset,
        recipe: Recipe,
        runtime: RuntimeConfig,
        work_directory: Path,
    ) -> None:
        self.checkpoints, self._dataset, self._recipe, self._runtime = checkpoints, dataset, recipe, runtime
        self._work_directory = work_directory
        self._rerankers: dict[tuple[str, bool], Reranker] = {}

    def get_reranker(self, candidate: RerankingCandidate) -> Reranker:
        """Return the model without any policy from an earlier `fit`."""
        key, runtime = (candidate.model, candidate.windowed), self._runtime
        if key not in self._rerankers:
            checkpoint = self._get_checkpoint(candidate)
            backend = select_backend(checkpoint.config, runtime.device, self._recipe.precision, runtime.threads)
            self._rerankers[key] = Reranker(Scorer(checkpoint, backend))
        return self._rerankers[key]

    def compute_logits(self, candidate: RerankingCandidate, run: Run) -> np.ndarray:
        """Return the logits of `run.take_top(candidate.depth)`."""
        reranker, dataset = self.get_reranker(candidate), self._dataset
        return reranker.logits(
            run.take_top(candidate.depth), dataset.corpus, dataset.queries, work=self._work_directory
        )

    def measure_latency(self, candidate: RerankingCandidate, run: Run) -> float:
        """Return the mean seconds that this process takes to score one query's results with an empty token cache."""
        reranker, dataset = self.get_reranker(candidate), self._dataset
        query_ids = np.array(run.query_ids, object)[np.diff(run.offsets) > 0][:_LATENCY_QUERY_COUNT]
        (scorer,), start_time = reranker.members, time.perf_counter()
        for query_id in query_ids:
            reranker.forget()
            documents = scorer.pair_tokenizer.read_documents(
                dataset.corpus, run.select([query_id]).take_top(candidate.depth).docs
            )
            scorer.score_pairs([(dataset.queries[query_id], document) for document in documents])
        return (time.perf_counter() - start_time) / len(query_ids)

    def save_model(self, candidate: RerankingCandidate, directory: Path) -> None:
        save_model(replace(self._get_checkpoint(candidate), manifest={}), directory, overwrite=True)

    def _get_checkpoint(self, candidate: RerankingCandidate) -> Checkpoint:
        """Apply the recipe's input format, so that the two models differ only in their weights."""
        recipe = self._recipe
        return self.checkpoints[candidate.model].with_input_format(
            max_length=recipe.max_length,
            fields=recipe.fields,
            separator=recipe.separator,
            windows="max" if candidate.windowed else recipe.windows,
        )
