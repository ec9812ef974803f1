"""The models that a study starts from, and the settings that follow from their sizes."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from lcerank.config.recipe import OptionalFields, Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import InputFormat, load_checkpoint
from lcerank.nn.model_config import ModelConfig
from lcerank.reranking.finetuning.schedule import create_schedule
from lcerank.workflows.study.design import StudyDesign, Trial

# Sizes are layers times hidden size squared. The larger model is a reranker only if the starting model is one.
_LARGER_RERANKERS = {
    "cross-encoder/ms-marco-MiniLM-L2-v2": 2 * 384**2,
    "cross-encoder/ms-marco-MiniLM-L6-v2": 6 * 384**2,
    "cross-encoder/ms-marco-MiniLM-L12-v2": 12 * 384**2,
    "cross-encoder/ms-marco-electra-base": 12 * 768**2,
}
_LARGER_ENCODERS = {
    "sentence-transformers/all-MiniLM-L6-v2": 6 * 384**2,
    "google-bert/bert-base-uncased": 12 * 768**2,
    "google-bert/bert-large-uncased": 24 * 1024**2,
}


class ModelSummary(NamedTuple):
    """The metadata of a checkpoint, without its weights."""

    config: ModelConfig
    input_format: InputFormat
    has_head: bool
    fingerprint: str

    @property
    def size(self) -> int:
        return self.config.layer_count * self.config.hidden_size**2


def _summarize_model(model: str) -> ModelSummary:
    checkpoint = load_checkpoint(model)
    return ModelSummary(checkpoint.config, checkpoint.input_format, checkpoint.has_head, checkpoint.fingerprint)


class StudyModels:
    """Resolves `max_groups`, `max_length` and `larger_model` in `design`, and derives each trial's recipe."""

    def __init__(self, design: StudyDesign, query_count: int, runtime: RuntimeConfig) -> None:
        self.get_summary = cache(_summarize_model)
        recipe = design.recipe
        self._base_model = self.get_summary(recipe.model)
        self.backend = select_backend(
            self._base_model.config, runtime.device, recipe.precision, runtime.threads, training=True
        )
        # Mining leaves each first stage a different query count, and all models must train on the same group count.
        group_count = create_schedule(recipe, query_count, self.backend).group_count
        if not (recipe.epochs or recipe.max_groups):
            group_count = min(group_count, self.backend.limits.max_study_groups)
        larger = self._resolve_larger_model(design.larger_model) if "model-size" in design.experiments else None
        compared_models = [larger, *(design.ensemble_models if "ensemble" in design.experiments else ())]
        length_limits = [self.get_summary(model).config.max_sequence_length for model in compared_models if model]
        base_length = self._base_model.input_format.max_length
        if recipe.max_length is None and min(length_limits, default=math.inf) < base_length:
            recipe = recipe.replace(max_length=min(length_limits))
        self.design = replace(design, recipe=recipe.replace(max_groups=group_count), larger_model=larger)

    def get_recipe(self, trial: Trial) -> Recipe:
        """Return the recipe of `trial`. An explicit learning rate is scaled by hidden size, as the default is."""
        shared_recipe = self.design.recipe
        scale = self._base_model.config.hidden_size / self.get_summary(trial.model).config.hidden_size
        # Every model uses the base model's input format, regardless of its own saved format.
        shared_format, saved_format = self._base_model.input_format, self.get_summary(trial.model).input_format
        format_overrides = {
            name: getattr(shared_format, name)
            for name in ("max_length", "fields", "separator", "windows")
            if getattr(shared_recipe, name) is None and getattr(saved_format, name) != getattr(shared_format, name)
        }
        if "fields" in format_overrides:
            format_overrides["fields"] = OptionalFields(shared_format.fields)
        return shared_recipe.replace(
            **format_overrides,
            model=trial.model,
            loss=trial.loss,
            group_size=trial.group_size,
            seed=trial.seed,
            learning_rate=shared_recipe.learning_rate and shared_recipe.learning_rate * scale,
        )

    def _resolve_larger_model(self, requested_name: str | None) -> str:
        base_size = self._base_model.size
        if requested_name and self.get_summary(requested_name).size <= base_size:
            raise InputError(f"--larger-model must be deeper or wider than the starting model; got {requested_name}.")
        candidates = _LARGER_RERANKERS if self._base_model.has_head else _LARGER_ENCODERS
        larger = requested_name or next((model for model, size in candidates.items() if size >= 2 * base_size), None)
        if larger is None:
            raise InputError(
                "experiment=model-size has no default larger_model for a starting model of this size: "
                "pass --larger-model, or select the other experiments with --experiment."
            )
        return larger
