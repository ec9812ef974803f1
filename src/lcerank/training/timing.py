"""Short speed measurements. Every process gets the main process's result."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from lcerank import distributed
from lcerank.training.loop import train_step
from lcerank.training.task import TrainingExample, TrainingTask

_MAX_STEPS, _MAX_SECONDS = 50, 3


def time_training_steps[E: TrainingExample](task: TrainingTask[E]) -> tuple[int, float]:
    """Run the first steps of `task` at learning rate 0, and return their count and their total seconds."""
    train_step(task, task.sample_batch(1)[:1], 0).item()  # Loads or compiles the kernels.
    step_count, seconds, start_time = 0, 0.0, time.perf_counter()
    while step_count < min(task.schedule.step_count, _MAX_STEPS) and seconds < _MAX_SECONDS:
        step_count += 1
        train_step(task, task.sample_batch(step_count), 0).item()
        seconds = distributed.agreed(time.perf_counter() - start_time)
    return step_count, seconds


def measure_throughput[T](function: Callable[[Sequence[T]], np.ndarray], items: Sequence[T]) -> float:
    """Return the items per second of `function`, with `items` sharded over the processes."""
    function(items[:2])  # Warm-up.
    start_time = time.perf_counter()
    distributed.sharded(len(items), lambda shard: function(items[shard]))
    return distributed.agreed(len(items) / (time.perf_counter() - start_time))
