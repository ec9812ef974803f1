"""The stages before training: retrieval, the data check, mining, and sizing the rest of the job."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset, Groups, Qrels, Run, sample_queries
from lcerank.errors import InputError
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.tokenization import PairTokenizer
from lcerank.progress import format_duration, log_message
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.finetuning.mining import QUERIES_PER_GROUP, compute_search_depth, mine
from lcerank.reranking.finetuning.schedule import DEV_DEPTH, create_schedule
from lcerank.reranking.finetuning.shortcuts import EXIT_HEAD_PAIRS_PER_DEV_QUERY
from lcerank.reranking.finetuning.time_estimate import estimate_training_time
from lcerank.retrieval.fusion import concatenate_runs
from lcerank.storage.artifacts import write_file
from lcerank.workflows.check import check_data
from lcerank.workflows.first_stage import FirstStage
from lcerank.workflows.fit.budget import JobSizes, UnitCosts, Workload
from lcerank.workflows.fit.context import FitContext

_RECALL_DEPTH = 100  # The report has R@100, however few candidates are reranked.
_BUDGETED_EPOCHS = 2
_WINDOW_SAMPLE_GROUPS, _WINDOW_SAMPLE_GROUP_SIZE = 50, 4


@dataclass(frozen=True)
class PreparedData:
    """`extended_dev` is `dev` followed by any training queries on which the starting model is also evaluated."""

    groups: Groups
    dev: Dev
    extended_dev: Dev
    test: Dev
    sizes: JobSizes


class Preparation:
    """Retrieves only for queries that will be used, and before training, when a failure costs least.

    The constructor checks the data, mines the training groups and measures the costs that determine `JobSizes`.
    """

    def __init__(
        self,
        dataset: Dataset,
        first_stage: FirstStage,
        recipe: Recipe,
        context: FitContext,
        base_model: Checkpoint,
        backend: Backend,
    ) -> None:
        self._dataset, self._first_stage, self._recipe, self._budget = dataset, first_stage, recipe, context.budget
        self.notes = [*dataset.notes, *first_stage.notes]
        log_message(
            f"{len(dataset.corpus):,} documents; {len(dataset.train):,} training, "
            f"{len(dataset.dev):,} dev and {len(dataset.test):,} test queries."
        )
        for note in self.notes:
            log_message(note)
        self._train = self._retrieve_train(create_schedule(recipe, len(dataset.train), backend).group_count)
        with self._budget.time_stage("check"):
            self.diagnostics = check_data(dataset, self._train.run, recipe, base_model)
        for diagnostic in self.diagnostics:
            if diagnostic.warning:
                log_message(str(diagnostic))
        self._groups = self._mine_groups()
        with self._budget.time_stage("forecast"):  # The report.json key for time estimation.
            # Training queries are a biased test of a model or a first stage that may have learned from them.
            is_train_unseen = not base_model.manifest and not first_stage.learns_from_labels
            self.workload = Workload(
                group_size=recipe.group_size,
                depth=recipe.depth,
                max_candidates=int(np.diff(self._train.run.offsets).max()),
                windows_per_document=_estimate_windows_per_document(base_model, self._groups, recipe),
                model_count=1 + base_model.has_head,
                dev_count=len(dataset.dev),
                extra_dev_count=len(self._train.qrels) if base_model.has_head and is_train_unseen else 0,
                test_count=len(dataset.test),
                max_eval_queries=recipe.max_eval_queries,
                min_eval_queries=backend.limits.min_evaluation_queries,
                shortcut_pair_count=EXIT_HEAD_PAIRS_PER_DEV_QUERY if context.config.shortcuts else None,
            )
            dev_count = recipe.max_eval_queries and min(recipe.max_eval_queries, len(dataset.dev))
            sized_recipe = recipe.replace(max_eval_queries=dev_count)
            estimate = estimate_training_time(self._groups, sized_recipe, context.runtime, base_model)
        self._estimate = estimate
        self.costs = UnitCosts(estimate.training_seconds / estimate.group_count, 1 / estimate.scoring_rate)

    def prepare_data(self, remaining_seconds: float, work_directory: Path) -> PreparedData:
        """Size the job for `remaining_seconds`, and retrieve for its dev and test queries."""
        dataset, recipe = self._dataset, self._recipe
        sizes = self._compute_sizes(remaining_seconds, work_directory / "sizes.json")
        if len(self._train.qrels) < min(sizes.group_count, len(dataset.train)):  # The budget allows more groups.
            self._train = self._retrieve_train(sizes.group_count)
            self._groups = self._mine_groups()
        dev = self._retrieve_split(self._sample_qrels(dataset.dev, sizes.dev_count), recipe.depth, "dev")
        extra_qrels = self._sample_qrels(self._train.qrels, sizes.extra_dev_count)
        extended_run = concatenate_runs([dev.run, self._train.run.select(extra_qrels)])
        test_qrels = self._sample_qrels(dataset.test, sizes.test_count)
        test = self._retrieve_split(test_qrels, max(recipe.depth, _RECALL_DEPTH), "test")
        test = replace(test, run=_round_trip_run(test.run, work_directory).select(test_qrels).bind(dataset.corpus))
        return PreparedData(
            self._groups, dev, replace(dev, run=extended_run, qrels=dev.qrels | extra_qrels), test, sizes
        )

    def _sample_qrels(self, qrels: Qrels, limit: int) -> Qrels:
        """Return at most `limit` of the queries, in their original order."""
        sampled_ids = set(sample_queries(qrels, limit, self._recipe.seed))
        return {query_id: grades for query_id, grades in qrels.items() if query_id in sampled_ids}

    def _retrieve_split(self, qrels: Qrels, depth: int, split_name: str) -> Dev:
        with self._budget.time_stage("retrieval"):
            run = self._first_stage.search(qrels, depth)
        if not len(run.docs):
            raise InputError(
                f"{self._first_stage.display_name} returned no results for the {len(qrels):,} {split_name} queries, "
                f"for example {next(iter(qrels))!r}. Check the queries, the corpus and its --language."
            )
        return Dev(run, self._dataset.corpus, self._dataset.queries, qrels)

    def _retrieve_train(self, group_count: int) -> Dev:
        recipe, qrels = self._recipe, self._dataset.train
        qrels = qrels if recipe.epochs else self._sample_qrels(qrels, QUERIES_PER_GROUP * group_count)
        return self._retrieve_split(qrels, compute_search_depth(qrels, recipe.depth, recipe.positives), "training")

    def _mine_groups(self) -> Groups:
        settings = {name: getattr(self._recipe, name) for name in ("depth", "positives", "relevance_level")}
        with self._budget.time_stage("mining"):
            return mine(self._train.run, self._train.qrels, self._dataset.corpus, self._dataset.queries, **settings)

    def _compute_sizes(self, remaining_seconds: float, sizes_path: Path) -> JobSizes:
        """Sizes that depend on measured speed are saved to `sizes_path`, so that a resumed job reuses them."""
        recipe, workload, costs, estimate = self._recipe, self.workload, self.costs, self._estimate
        if self._budget.total_seconds is None:
            sizes = workload.compute_default_sizes(estimate.group_count)
            log_message(workload.describe_estimate(sizes, costs, estimate.training_seconds))
            return sizes
        if not sizes_path.exists():
            max_groups = 0 if recipe.epochs or recipe.max_groups else _BUDGETED_EPOCHS * len(self._dataset.train)
            sizes = workload.compute_budgeted_sizes(remaining_seconds, max(estimate.group_count, max_groups), costs)
            with write_file(sizes_path) as stream:
                json.dump(sizes.to_json(), stream)
        sizes = JobSizes.from_json(json.loads(sizes_path.read_text(encoding="utf-8")))
        training_seconds = workload.compute_training_seconds(sizes, costs, remaining_seconds)
        log_message(
            workload.describe_estimate(sizes, costs, min(sizes.group_count * costs.seconds_per_group, training_seconds))
        )
        if sizes.depth < recipe.depth:
            self._add_note(f"To fit the time budget, only the top {sizes.depth} were tried on dev and test.")
        # Training evaluates on dev at least twice.
        if training_seconds <= 2 * sizes.dev_count * DEV_DEPTH * costs.seconds_per_pair:
            time_budget = format_duration(self._budget.total_seconds)
            self._add_note(f"The time budget of {time_budget} leaves no time to train, and will be overrun.")
        return sizes

    def _add_note(self, note: str) -> None:
        log_message(note)
        self.notes.append(note)


def _estimate_windows_per_document(base_model: Checkpoint, groups: Groups, recipe: Recipe) -> float:
    """Return the mean window count of sampled documents, or 1 if `fit` does not select the window mode."""
    if recipe.windows or base_model.input_format.windows == "max":
        return 1.0
    tokenizer = PairTokenizer(
        base_model.with_input_format(fields=recipe.fields, separator=recipe.separator, windows="max")
    )
    samples = groups.sample_groups(recipe.seed, 0, _WINDOW_SAMPLE_GROUPS, _WINDOW_SAMPLE_GROUP_SIZE)
    pairs = [(query, text) for query, rows in samples for text in tokenizer.read_documents(groups.corpus, rows)]
    return float(np.mean([len(windows) for windows in tokenizer.encode_windows(pairs)]))


def _round_trip_run(run: Run, work_directory: Path) -> Run:
    """Write and reread `run`. Writing can change a score, and `rerank` must reproduce the test from the file."""
    path = work_directory / "first_stage.trec"
    run.write(path, overwrite=True)
    run = Run.read(path)
    path.unlink()
    return run
