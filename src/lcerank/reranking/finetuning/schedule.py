"""The cross-encoder's schedule: the settings that a recipe leaves at None, derived from the model and the data."""

import math

from lcerank.config.recipe import Recipe
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.model_config import ModelConfig
from lcerank.training.schedule import TrainingSchedule

DEV_DEPTH = 20  # Enough to compare checkpoints by nDCG@10, at a fifth of the cost of the top 100.

_MIN_GROUPS, _MAX_EPOCHS = 1_000, 10
_MIN_QUERIES_FOR_FULL_LEARNING_RATE = 500


def create_schedule(recipe: Recipe, query_count: int, backend: Backend) -> TrainingSchedule:
    if recipe.max_groups is not None:
        group_count = recipe.max_groups
    elif recipe.epochs is not None:
        group_count = max(1, round(recipe.epochs * query_count))
    else:
        max_groups = backend.limits.max_training_groups
        group_count = min(max(2 * query_count, min(_MIN_GROUPS, _MAX_EPOCHS * query_count)), max_groups)
    step_count = -(-group_count // recipe.groups_per_step)
    evaluation_count = min(max(group_count // 1_000, 1), 10, step_count)
    # Scoring a pair costs about a quarter of training on it, so evaluation takes about a fifth of the training time.
    dev_query_budget = 3 * group_count * recipe.group_size // (4 * (evaluation_count + 1) * DEV_DEPTH)
    return TrainingSchedule(
        group_count,
        step_count,
        recipe.learning_rate or _compute_default_learning_rate(backend.config, query_count),
        round(recipe.warmup * step_count),
        tuple(step_count * (index + 1) // evaluation_count for index in range(evaluation_count)),
        recipe.max_eval_queries or min(max(dev_query_budget, 50), 1_000),
    )


def _compute_default_learning_rate(config: ModelConfig, query_count: int) -> float:
    """Return a rate that decreases with the hidden size, and with few queries to stay near the initial weights."""
    data_scale = min(max(math.sqrt(query_count / _MIN_QUERIES_FOR_FULL_LEARNING_RATE), 1 / 3), 1)
    return data_scale * 5e-5 * 384 / max(config.hidden_size, 128)
