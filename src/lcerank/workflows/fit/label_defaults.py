"""Recipe defaults that depend on the provenance of generated labels."""

from lcerank.config.recipe import Recipe
from lcerank.labels.source import LabelSource, Provenance

# Synthetic queries differ from real ones, so the trained weights are averaged with the starting model's.
_SYNTHETIC_START_WEIGHT = 0.5


def apply_label_defaults(recipe: Recipe, provenance: Provenance) -> Recipe:
    """Return `recipe` with defaults for unset settings. `teacher` defaults to the models that judged the labels."""
    if provenance.source is LabelSource.TEACHER_JUDGE:
        return recipe.replace(teacher=recipe.teacher or provenance.models)
    return recipe.replace(start_weight=_SYNTHETIC_START_WEIGHT) if recipe.start_weight is None else recipe
