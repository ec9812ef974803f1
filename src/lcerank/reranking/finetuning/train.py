"""The public `train` function: from groups to a saved cross-encoder."""

import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from lcerank import progress
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.data import Groups
from lcerank.errors import DivergedError, InputError
from lcerank.nn.checkpoint import ARTIFACT_KIND, Checkpoint
from lcerank.nn.model_config import Weights
from lcerank.nn.saving import save_model
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.finetuning.schedule import DEV_DEPTH
from lcerank.reranking.finetuning.task import CrossEncoderTask
from lcerank.storage.artifacts import StrPath, check_output
from lcerank.storage.resume import open_resume_directory
from lcerank.training.history import Training
from lcerank.training.loop import run_training_loop
from lcerank.training.state import TrainingStateStore

_DEFAULT_RECIPE = Recipe()


def train(
    groups: Groups,
    output: StrPath,
    recipe: Recipe = _DEFAULT_RECIPE,
    *,
    dev: Dev | None = None,
    device: str = "auto",
    threads: int | None = None,
    overwrite: bool = False,
    work: StrPath | None = None,
    seconds: float | None = None,
    tensorboard: StrPath | None = None,
    checkpoint: Checkpoint | None = None,
) -> Training:
    """Train a cross-encoder and save it to `output`: the best checkpoint on `dev`, or without `dev` the last.

    Repeating an interrupted call resumes from its saved state, which is in `work` or else beside `output`.
    With `seconds`, the schedule is compressed if necessary, so that the call takes about that long.
    If training diverges, the best usable checkpoint is saved and `diverged_at` is set; with none, `DivergedError`
    is raised. `checkpoint` is `recipe.model`, if the caller has already loaded it.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    runtime = DEFAULT_RUNTIME.replace(device=str(device), threads=threads, tensorboard=tensorboard)
    check_output(output, ARTIFACT_KIND, overwrite)
    if not groups.corpus.is_tokenized:  # Token ids already contain the joined fields.
        recipe.check_fields(groups.corpus.fields)
    if tensorboard is not None and Path(tensorboard).resolve().is_relative_to(Path(output).resolve()):
        raise InputError(f"tensorboard={tensorboard} is inside the model directory {output}. Choose another directory.")
    task = CrossEncoderTask(groups, recipe, runtime, dev, checkpoint)
    schedule, dev_query_count = task.schedule, len(task.dev.qrels) if task.dev else 0
    progress.log_message(
        f"Training on {schedule.group_count:,} groups of up to {recipe.group_size} "
        f"({schedule.group_count / len(groups):.2g} epochs; --epochs or --max-groups changes that) at learning rate "
        f"{schedule.peak_learning_rate:.2g}, in {task.backend.precision} on {task.backend.device}."
    )
    if dev:
        progress.log_message(
            f"Checkpoints are compared on {dev_query_count:,} of {len(dev.qrels):,} dev queries, "
            f"reranking the top {min(DEV_DEPTH, recipe.depth)}."
        )
    is_saved = False

    def save_weights(weights: Weights) -> None:
        nonlocal is_saved
        save_model(replace(task.checkpoint, weights=weights), output, overwrite)
        is_saved = True

    with open_resume_directory(output, task.job_key) if work is None else nullcontext(Path(work)) as work_directory:
        store = TrainingStateStore(work_directory / f"training-{task.job_key}", recipe.save_every)
        record = run_training_loop(task, store, save_weights, deadline=deadline, tensorboard=runtime.tensorboard)
    _report_training_outcome(record, is_saved)
    return replace(record, dev_queries=dev_query_count)


def _report_training_outcome(record: Training, is_saved: bool) -> None:
    if record.diverged_at:
        has_finite_loss = bool(record.history) and record.history[-1]["step"] == record.diverged_at
        symptom = "every pair has the same score, or NaN" if has_finite_loss else "the loss is not finite"
        problem = f"Training diverged by step {record.diverged_at:,}: {symptom}."
        remedy = f"Try a --learning-rate well below {record.learning_rate:.2g}."
        if not is_saved:
            raise DivergedError(f"{problem} Nothing was saved. {remedy}")
        saved_weights = f"The weights of step {record.best_step:,}" if record.best_step else "The starting weights"
        progress.log_message(f"{problem} {saved_weights} are saved. {remedy}")
    elif record.best_step == 0:
        progress.log_message("No checkpoint beat the starting model on dev, so the starting weights are saved.")
