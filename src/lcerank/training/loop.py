"""The training loop: schedule, deadline, resume, divergence checks and checkpoint selection, for any task."""

import time
from collections.abc import Callable
from contextlib import closing
from statistics import fmean

from torch import Tensor

from lcerank import distributed, progress
from lcerank.errors import ModelError
from lcerank.nn.model_config import Weights
from lcerank.parallel import prefetch_items
from lcerank.training.gradient_cache import accumulate_gradients
from lcerank.training.history import MetricHistory, Training
from lcerank.training.signals import DeferredSignalHandler
from lcerank.training.state import TrainingState, TrainingStateStore
from lcerank.training.task import Batch, TrainingExample, TrainingTask

_LOSS_SYNC_INTERVAL = 10  # Steps. Reading a loss waits for the device.
_DISPLAYED_LOSS_STEPS = 50


def run_training_loop[E: TrainingExample](
    task: TrainingTask[E],
    store: TrainingStateStore,
    save_weights: Callable[[Weights], None],
    *,
    deadline: float | None = None,
    tensorboard: str | None = None,
) -> Training:
    """Train `task`, from the state in `store` if it has one, until the schedule ends or the model diverges.

    `save_weights` receives the checkpoint with the best dev metric, or without dev data the last usable one. It is not
    called if no checkpoint is usable. With `deadline`, a `time.monotonic` value, the schedule is compressed if
    necessary. The directory name of `store` identifies the job, and must be equal in all processes.
    """
    backend = task.model.backend
    record = Training(0, 0, task.schedule.peak_learning_rate, backend.precision, str(backend.device))
    state = TrainingState(record, MetricHistory(task.metric_name))
    if stored_state := store.load():
        state.restore_state(task.model, *stored_state)
        progress.log_message(f"Resuming from step {state.record.steps:,}.")
    del stored_state  # The optimizer has copied the tensors.
    distributed.wait_at_barrier((store.directory.name, state.record.steps))
    with closing(state.history):
        state.history.open_tensorboard(tensorboard)
        task.precompute_targets()
        if task.evaluates_initial_model and not state.record.steps:
            _evaluate_checkpoint(task, state)
        _run_steps(task, state, store, deadline)
    del task.model  # Saving must not add to the peak memory.
    if state.best_weights:
        save_weights(state.best_weights)
    store.clear()
    distributed.wait_at_barrier("trained")  # An earlier error in one process would interrupt the others' save.
    state.record.history = state.history.compute_points()
    return state.record


def train_step[E: TrainingExample](task: TrainingTask[E], batch: Batch[E], learning_rate: float) -> Tensor:
    """Update the weights with `batch`, and return its loss, still on the device."""
    batch = task.select_inputs(batch)
    loss = accumulate_gradients(task, batch)
    task.model.apply_gradients(learning_rate, (example.pair for group in batch for example in group))
    return loss


def _run_steps[E: TrainingExample](
    task: TrainingTask[E], state: TrainingState, store: TrainingStateStore, deadline: float | None
) -> None:
    schedule, record, history = task.schedule, state.record, state.history
    initial_step, start_time, last_evaluation_time = state.schedule_step, time.monotonic(), record.seconds
    batches = enumerate(prefetch_items(task.sample_batch, range(record.steps + 1, schedule.step_count + 1)), 1)
    progress_bar = progress.show_progress_bar(
        task.progress_title, schedule.group_count - record.groups, task.progress_unit
    )
    with progress_bar as advance, DeferredSignalHandler() as signals:
        while state.schedule_step < schedule.step_count:
            step_start_time, previous_step = time.perf_counter(), state.schedule_step
            batch_count, batch = next(batches)
            step = max(previous_step, initial_step + batch_count)
            if deadline is not None:  # Skip schedule steps to meet it, reserving time for the last evaluation.
                available_seconds = max(deadline - start_time - state.evaluation_seconds, 1e-9)
                elapsed_fraction = (time.monotonic() - start_time) / available_seconds
                clock_step = initial_step + 1 + int(elapsed_fraction * (schedule.step_count - initial_step))
                step = distributed.agreed(min(max(step, clock_step), schedule.step_count))
            state.schedule_step, learning_rate = step, schedule.get_learning_rate(step)
            history.add_loss(train_step(task, batch, learning_rate), learning_rate)
            record.steps += 1
            record.groups += len(batch)
            record.pairs += sum(map(len, batch))

            should_evaluate = any(previous_step < due_step <= step for due_step in schedule.evaluation_steps)
            if should_evaluate and step not in (record.steps, schedule.step_count):
                # In a compressed schedule, evaluation takes at most a third of the time.
                training_seconds = record.seconds - last_evaluation_time
                should_evaluate = distributed.agreed(training_seconds >= 2 * state.evaluation_seconds)
            if should_evaluate or batch_count % _LOSS_SYNC_INTERVAL == 1:
                record.diverged_at = history.synchronize_losses()
            record.seconds += time.perf_counter() - step_start_time
            if record.diverged_at:
                return
            advance(len(batch), f"loss {fmean(history.losses[-_DISPLAYED_LOSS_STEPS:]):.3f}")
            if should_evaluate:
                last_evaluation_time = record.seconds
                if not _evaluate_checkpoint(task, state):
                    record.diverged_at = record.steps
                    return
            if any(distributed.all_gather_object(bool(signals.pending_signal) or store.is_save_due(record.steps))):
                record.diverged_at = history.synchronize_losses()
                if record.diverged_at:
                    return
                history.flush()
                store.save(record.steps, *state.serialize_state(task.model))
                distributed.wait_at_barrier("saved")  # An earlier exit would interrupt the main process's write.
                signals.raise_pending_signal()


def _evaluate_checkpoint[E: TrainingExample](task: TrainingTask[E], state: TrainingState) -> bool:
    """Store the current checkpoint in `state` if it is the best so far. Return False if the model has diverged."""
    start_time, step = time.perf_counter(), state.record.steps
    is_finite = all(weight.sum().isfinite() for weight in task.model.optimizer.weights.values())
    if distributed.agreed(not is_finite or task.has_collapsed()):
        return False
    weights = task.create_checkpoint()
    try:
        metric = distributed.agreed(task.evaluate_model(weights))
    except ModelError:
        return False
    if metric is not None:
        state.history.add_metric(step, metric)
        progress.log_message(f"Step {step:,} of {task.schedule.step_count:,}: dev {task.metric_name} {metric:.4f}.")
    if metric is None or metric >= max(state.history.metrics.values()):
        state.best_weights, state.record.best_step = weights, step
    state.evaluation_seconds = time.perf_counter() - start_time
    return True
