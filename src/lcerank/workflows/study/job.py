"""The stages of a study, in order. This is the package's only module that calls collectives."""

import time
from pathlib import Path
from typing import Any

from lcerank import distributed
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset, write_qrels
from lcerank.errors import InputError
from lcerank.progress import format_duration, log_message
from lcerank.storage.artifacts import MANIFEST, check_output, read_manifest, write_artifact
from lcerank.storage.hashing import compute_content_hash
from lcerank.storage.resume import open_resume_directory
from lcerank.workflows.study.claims import evaluate_claims
from lcerank.workflows.study.design import StudyDesign, System, Trial
from lcerank.workflows.study.models import StudyModels
from lcerank.workflows.study.report import VERSION, Study
from lcerank.workflows.study.results import StudyResults
from lcerank.workflows.study.retrievers import StudyRetriever, StudyRetrievers
from lcerank.workflows.study.store import TrialRecord, TrialStore, sanitize_file_name
from lcerank.workflows.study.tables import build_tables
from lcerank.workflows.study.time_estimate import StudyTimeEstimate

_ARTIFACT_KIND = "study"
_REPORT_INTERVAL_SECONDS = 120
_LONG_STUDY_SECONDS = 600


class StudyJob:
    """Runs a study. The constructor validates the models and the device, before any training."""

    def __init__(
        self,
        dataset: Dataset,
        sources: dict[str, StudyRetriever],
        design: StudyDesign,
        output: Path,
        runtime: RuntimeConfig,
    ) -> None:
        design.recipe.check_fields(dataset.corpus.fields)
        self._output_directory = output
        self._models = StudyModels(design, len(dataset.train), runtime)
        self._design = self._models.design
        self._retrievers = StudyRetrievers(dataset, sources, self._design)
        self._store = TrialStore(output, self._retrievers, self._models, runtime)
        self._time_estimate = StudyTimeEstimate(self._retrievers, self._models, self._store, runtime)
        self._results = StudyResults(self._design, self._retrievers.qrels, dataset.corpus, self._store.get_run)
        self._trials = self._design.collect_trials(self._design.list_rounds())
        self._finished_rounds: list[tuple[str, int]] = []
        self._notes = [*dataset.notes, *(note for source in sources.values() for note in source.first_stage.notes)]
        self._fingerprint = compute_content_hash(self._store.get_recipe_key(self._design.recipe))

    def print_estimate(self) -> None:
        for note in self._notes:
            log_message(note)
        design, seconds = self._design, self._time_estimate.estimate_seconds(self._trials)
        trained_count = sum(map(self._store.is_trained, self._trials))
        log_message(
            f"This will take about {format_duration(seconds)}, plus the time to build the first stages "
            f"({', '.join(design.stages)}). It needs {len(self._trials):,} models, of which {trained_count:,} are "
            f"trained already. Each trains on {design.recipe.max_groups:,} groups and reranks "
            f"{len(self._retrievers.qrels):,} {design.split} queries."
        )
        if seconds > _LONG_STUDY_SECONDS:
            log_message(
                "To shorten it, lower --max-groups, --max-eval-queries or --seeds, or set --experiment, --retriever."
            )

    def run(self, overwrite: bool) -> Study:
        self._check_output(overwrite)
        with open_resume_directory(self._output_directory, _ARTIFACT_KIND):
            if not (self._output_directory / MANIFEST).exists():
                with write_artifact(self._output_directory, _ARTIFACT_KIND, VERSION, {}):
                    pass
            distributed.mirror(self._output_directory)
            self.print_estimate()
            report_time = time.monotonic()
            for experiment_round in self._design.list_rounds():
                self._complete_round(experiment_round)
                if time.monotonic() - report_time > _REPORT_INTERVAL_SECONDS:
                    self._write_report()
                    report_time = time.monotonic()
            self._write_runs()
            return self._write_report()

    def _check_output(self, overwrite: bool) -> None:
        """Validate the output directory. An existing study is extended: only its report, plots and runs change."""
        output, report_path = self._output_directory, self._output_directory / "report.json"
        if not (output / MANIFEST).exists():
            check_output(output, _ARTIFACT_KIND)
            return
        read_manifest(output, _ARTIFACT_KIND, VERSION)
        for kind in "runs", "plots":
            check_output(output / kind, kind, overwrite=True)
        if report_path.exists() and not overwrite and self._fingerprint not in report_path.read_text(encoding="utf-8"):
            raise InputError(
                f"{output} contains a study of other data or settings. Use another directory, or pass --overwrite to "
                "replace its report and keep its models."
            )

    def _complete_round(self, experiment_round: tuple[str, int]) -> None:
        for trial, stages in self._design.collect_trials([experiment_round]).items():
            if unscored_stages := self._store.list_unscored_stages(trial, stages):
                verb = "Testing" if self._store.is_trained(trial) else "Training"
                remaining = format_duration(self._time_estimate.estimate_seconds(self._trials))
                trial_number = list(self._trials).index(trial) + 1
                log_message(f"{verb} model {trial_number} of {len(self._trials)}: {trial}. {remaining} left.")
                self._store.complete_trial(trial, unscored_stages)
        self._finished_rounds.append(experiment_round)
        experiment, seed = experiment_round
        self._results.seeds.setdefault(experiment, []).append(seed)

    def _write_report(self) -> Study:
        claims, tables = evaluate_claims(self._results), build_tables(self._results)
        records = {trial: self._store.get_record(trial) for trial in self._design.collect_trials(self._finished_rounds)}
        models = [self._describe_trial(trial, record) for trial, record in records.items()]
        failures = [
            f"Training failed for {trial}, which counts as giving every pair the same score. {record.failure}"
            for trial, record in records.items()
            if record.failure
        ]
        notes = [*self._notes, *self._design.caveats, *failures]
        is_finished = self._finished_rounds == self._design.list_rounds()
        study = Study(self._collect_settings(), claims, tables, models, notes, is_finished)
        study.write(self._output_directory)
        return study

    def _describe_trial(self, trial: Trial, record: TrialRecord) -> dict[str, Any]:
        directory = None if record.failure else f"models/{self._store.get_trial_name(trial)}"
        return trial.to_json() | {"folder": directory, "seconds": record.seconds}

    def _collect_settings(self) -> dict[str, Any]:
        design, backend = self._design, self._models.backend
        settings = design.recipe.to_dict() | {
            "experiments": design.experiments,
            "seeds": design.seeds,
            "group_sizes": design.group_sizes,
            "larger_model": design.larger_model,
            "ensemble_models": design.ensemble_models,
            "split": design.split,
            "first_stages": [source.first_stage.display_name for source in self._retrievers.sources.values()],
            "queries": len(self._retrievers.qrels),
            "device": str(backend.device),
            "threads": backend.threads,
            "fingerprint": self._fingerprint,
        }
        return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}

    def _write_runs(self) -> None:
        design = self._design
        systems = {sanitize_file_name(stage): System((), stage) for stage in design.stages}
        for trial, stages in self._trials.items():
            systems |= {
                f"{self._store.get_trial_name(trial)}.{sanitize_file_name(stage)}": System((trial,), stage)
                for stage in stages
            }
        if "ensemble" in design.experiments:
            systems[f"ensemble.{sanitize_file_name(design.main_stage)}"] = design.ensemble
        with write_artifact(self._output_directory / "runs", "runs", VERSION, {}, overwrite=True) as directory:
            write_qrels(self._retrievers.qrels, directory / "qrels.txt")
            for name, system in systems.items():
                self._results.get_run(system).write(directory / f"{name}.trec", tag=name)
