"""The stages of `fit`, in order. This is the package's only module that calls collectives."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lcerank import distributed
from lcerank.config.recipe import Recipe
from lcerank.data import Dataset
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.progress import log_message
from lcerank.reranking.finetuning.shortcuts import fit_shortcuts
from lcerank.reranking.finetuning.train import train
from lcerank.storage.artifacts import write_file
from lcerank.storage.hashing import compute_content_hash
from lcerank.storage.resume import open_resume_directory
from lcerank.storage.staging import translate_disk_full_error
from lcerank.training.history import Training
from lcerank.workflows.first_stage import FirstStage
from lcerank.workflows.fit.budget import MIN_QUERIES, TimeBudget, Workload
from lcerank.workflows.fit.context import FitContext
from lcerank.workflows.fit.evaluation import evaluate_selection
from lcerank.workflows.fit.model_selection import select_model
from lcerank.workflows.fit.models import FitModels
from lcerank.workflows.fit.output import write_output
from lcerank.workflows.fit.preparation import Preparation, PreparedData
from lcerank.workflows.fit.report import Report
from lcerank.workflows.fit.selection_rule import BASE, TUNED


def broadcast_remaining_seconds(budget: TimeBudget) -> float:
    """Return the main process's remaining time in every process, so that all compute the same job sizes."""
    return distributed.agreed(budget.get_remaining_seconds())


class FitJob:
    """Runs the stages of `fit`. The constructor validates the models and the device, before any slow stage."""

    def __init__(self, dataset: Dataset, first_stage: FirstStage, recipe: Recipe, context: FitContext) -> None:
        self._dataset, self._first_stage, self._recipe, self._context = dataset, first_stage, recipe, context
        recipe.check_fields(dataset.corpus.fields)
        runtime = context.runtime
        # The starting model is read once, so that every stage uses the same checkpoint.
        self._base_model = base_model = load_checkpoint(recipe.model).with_input_format(max_length=recipe.max_length)
        self._backend = select_backend(base_model.config, runtime.device, recipe.precision, runtime.threads, True)
        # The first stage's results are unknown until it runs, so each job stage adds them to its cache key.
        self._job_key = [
            [dataset.corpus.fingerprint, dataset.queries, dataset.train, dataset.dev, first_stage.name],
            recipe.to_job_key() | {"model": base_model.fingerprint},
            [load_checkpoint(teacher).fingerprint for teacher in recipe.teacher or ()],
            [self._backend.device.type, context.config.time_budget, context.config.shortcuts],
        ]

    def run(self, data_directory: Path | None = None) -> Report:
        """Run or resume the job. `data_directory` is copied into the output."""
        dataset, recipe, context, budget = self._dataset, self._recipe, self._context, self._context.budget
        output_directory = context.output_directory
        with (
            open_resume_directory(output_directory, self._job_key) as work_directory,
            translate_disk_full_error(output_directory),
        ):
            model_directory = work_directory / "model"
            preparation = Preparation(dataset, self._first_stage, recipe, context, self._base_model, self._backend)
            data = preparation.prepare_data(broadcast_remaining_seconds(budget), work_directory)
            with budget.time_stage("training"):
                tuned_directory, training = self._train_model(preparation, data, work_directory)
            checkpoints = {BASE: self._base_model} if self._base_model.has_head else {}
            checkpoints[TUNED] = load_checkpoint(tuned_directory)
            models, depth = FitModels(checkpoints, dataset, recipe, context.runtime, work_directory), data.sizes.depth
            with budget.time_stage("verdict"):  # The report.json key for model selection.
                splits = {BASE: data.extended_dev, TUNED: data.dev}
                windowed_depth = preparation.workload.get_windowed_depth(depth)
                selection = select_model(models, splits, recipe, depth, windowed_depth, dataset.has_generated_labels)
                selection = replace(selection, policy=selection.policy.replace(first_stage=self._first_stage.tag))
                models.save_model(selection.candidate, model_directory)
            data = self._reduce_to_remaining_time(data, preparation.workload)
            with budget.time_stage("testing"):
                runs, test_results = evaluate_selection(models, selection, data.test, recipe, depth)
            with budget.time_stage("shortcuts"):
                shortcuts = None
                if data.sizes.shortcut_count:
                    shortcuts = fit_shortcuts(
                        model_directory,
                        data.groups,
                        data.dev,
                        recipe.replace(depth=max(selection.policy.depth, 2)),
                        max_queries=data.sizes.shortcut_count,
                        runtime=context.runtime,
                    )
            reranker = models.get_reranker(selection.candidate)
            input_format = reranker.members[0].input_format
            report = Report(
                model=output_directory / "model",
                recipe=recipe,
                environment={
                    "first_stage": self._first_stage.display_name,
                    "device": reranker.device,
                    "test_precision": reranker.precision,
                    "threads": self._backend.threads,
                    "time_budget": budget.total_seconds,
                },
                counts=self._count_inputs(data),
                inputs=dataset.summary,
                notes=preparation.notes,
                diagnostics=preparation.diagnostics,
                seconds=budget.stage_seconds | {"total": budget.elapsed_seconds},
                training=training,
                selection=selection,
                windows=input_format.windows,
                fields=[field for field in input_format.fields if field in dataset.corpus.fields],
                test_results=test_results,
                shortcuts=shortcuts,
                model_made=dataset.has_generated_labels,
            )
            if distributed.is_main_process():
                with distributed.disable_collectives():
                    write_output(report, model_directory, runs, dataset, self._first_stage, context, data_directory)
        return report

    def _train_model(self, preparation: Preparation, data: PreparedData, work_directory: Path) -> tuple[str, Training]:
        """Return the tuned model's directory and its training result. A resumed job does not train again."""
        inputs_hash = compute_content_hash([data.groups.fingerprint, data.dev.run.fingerprint])
        directory, result_path = (work_directory / f"tuned-{inputs_hash}{suffix}" for suffix in ("", ".json"))
        if result_path.exists():
            log_message("Training had finished.")
            return str(directory), Training.from_json(json.loads(result_path.read_text(encoding="utf-8")))
        recipe, budget, seconds = self._recipe, self._context.budget, None
        if budget.total_seconds is not None:
            recipe, remaining = recipe.replace(max_groups=data.sizes.group_count), broadcast_remaining_seconds(budget)
            seconds = preparation.workload.compute_training_seconds(data.sizes, preparation.costs, remaining)
        options: dict[str, Any] = self._context.runtime.to_dict() | {"work": work_directory, "seconds": seconds}
        training = train(
            data.groups, directory, recipe, dev=data.dev, overwrite=True, checkpoint=self._base_model, **options
        )
        with write_file(result_path) as stream:
            json.dump(training.to_json(), stream)
        return str(directory), training

    def _reduce_to_remaining_time(self, data: PreparedData, workload: Workload) -> PreparedData:
        """Drop shortcuts and test queries if model selection showed that scoring is slower than estimated."""
        budget, sizes = self._context.budget, data.sizes
        if budget.total_seconds is None:
            return data
        pairs_per_second = workload.count_selection_pairs(sizes) / budget.stage_seconds["verdict"]
        pair_limit = distributed.agreed(budget.get_remaining_seconds() * pairs_per_second)
        pairs_per_query = workload.count_pairs_per_test_query(sizes)
        test_count = min(max(int(pair_limit / pairs_per_query), MIN_QUERIES), sizes.test_count)
        has_time_for_shortcuts = pair_limit - test_count * pairs_per_query >= workload.count_shortcut_pairs(sizes)
        if test_count < sizes.test_count:
            log_message(f"To fit the time budget, the test is reduced to {test_count:,} queries.")
        sizes = replace(sizes, test_count=test_count, shortcut_count=sizes.shortcut_count * has_time_for_shortcuts)
        return replace(data, sizes=sizes, test=data.test.sample(test_count, self._recipe.seed))

    def _count_inputs(self, data: PreparedData) -> dict[str, Any]:
        dataset = self._dataset
        return {
            "documents": len(dataset.corpus),
            "train_queries": {"labelled": len(dataset.train), "retrieved": data.groups.counts["queries"]},
            "dev_queries": {"labelled": len(dataset.dev), "retrieved": len(data.dev.qrels)},
            "test_queries": {"labelled": len(dataset.test), "retrieved": len(data.test.qrels)},
            "mining": data.groups.counts,
        }
