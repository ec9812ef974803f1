"""`fit` on a dataset that is built from the local Python installation."""

from __future__ import annotations  # `inspect.signature` must not evaluate the names under TYPE_CHECKING.

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lcerank.config.fit import FitConfig
from lcerank.config.recipe import PLAIN_LCE, Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.progress import log_message

if TYPE_CHECKING:
    from lcerank.workflows.fit import Report

# At this training length, plain LCE at a lower learning rate beats the default recipe on the demo's dev split.
DEMO_RECIPE = Recipe(model="cross-encoder/ms-marco-TinyBERT-L2-v2", max_groups=4000, learning_rate=9e-5, **PLAIN_LCE)
_DATA_DIRECTORY = "data"


def demo(output: str | os.PathLike[str], *, overwrite: bool = False, **settings: Any) -> Report:
    """Tune a small reranker to find functions in Python's standard library. The dataset is saved in `output/data`.

    `settings` are the fields of `FitConfig`, `RuntimeConfig` and `Recipe`, as for `fit`.
    """
    # Deferred because they are slow, and `lcerank --help` imports this module for `DEMO_RECIPE`.
    from lcerank.data import Dataset
    from lcerank.workflows.code_search import write_code_search
    from lcerank.workflows.first_stage import FirstStage
    from lcerank.workflows.fit.context import FitContext

    context = FitContext(output, overwrite, FitConfig.pop_from(settings), RuntimeConfig.pop_from(settings))
    recipe = DEMO_RECIPE.replace(**settings)
    context.check_output_directory(recipe)

    from lcerank.workflows.fit.job import FitJob

    with tempfile.TemporaryDirectory() as temporary_directory:
        log_message("Building a code search task from Python's standard library.")
        write_code_search(data_directory := Path(temporary_directory, _DATA_DIRECTORY))
        dataset = Dataset.read(data_directory, seed=recipe.seed, relevance_level=recipe.relevance_level)
        return FitJob(dataset, FirstStage(dataset, runtime=context.runtime), recipe, context).run(data_directory)
