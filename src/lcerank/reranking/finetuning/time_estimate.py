"""An estimate of the training time, extrapolated from a few real steps."""

from dataclasses import dataclass

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Groups
from lcerank.nn.checkpoint import Checkpoint
from lcerank.reranking.finetuning.schedule import DEV_DEPTH
from lcerank.reranking.finetuning.task import CrossEncoderTask
from lcerank.training.timing import measure_throughput, time_training_steps

_TEACHER_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class TrainingTimeEstimate:
    group_count: int
    training_seconds: float  # Includes dev evaluation, and teacher scoring with an empty cache.
    scoring_rate: float  # Pairs per second.


def estimate_training_time(
    groups: Groups, recipe: Recipe, runtime: RuntimeConfig, checkpoint: Checkpoint | None = None
) -> TrainingTimeEstimate:
    """Time a few training steps and the scoring of their pairs. Every process gets the same estimate."""
    task = CrossEncoderTask(groups, recipe, runtime, checkpoint=checkpoint)
    schedule, (step_count, seconds) = task.schedule, time_training_steps(task)
    pairs = [pair for group in task.sample_texts(0, step_count * recipe.groups_per_step) for pair in group]
    scoring_rate = measure_throughput(task.create_scorer(task.model.copy_weights()).score_pairs, pairs)
    dev_pair_count = (len(schedule.evaluation_steps) + task.starts_as_reranker) * schedule.max_dev_queries * DEV_DEPTH
    total_seconds = schedule.step_count * seconds / step_count + dev_pair_count / scoring_rate
    for teacher in task.teachers:
        teacher_rate = measure_throughput(teacher.scorer.score_pairs, pairs[:_TEACHER_SAMPLE_SIZE])
        total_seconds += schedule.group_count * recipe.group_size / teacher_rate
    return TrainingTimeEstimate(schedule.group_count, total_seconds, scoring_rate)
