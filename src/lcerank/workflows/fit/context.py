"""Where and how a `fit` job runs, as opposed to what it trains."""

import os
from pathlib import Path

from lcerank.config.fit import FitConfig
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath, check_output
from lcerank.workflows.fit.budget import TimeBudget

ARTIFACT_KIND, FORMAT_VERSION = "fit", 1


class FitContext:
    """The output directory, configs and time budget of a job. The constructor starts the budget's clock."""

    def __init__(self, output_directory: StrPath, overwrite: bool, config: FitConfig, runtime: RuntimeConfig) -> None:
        self.output_directory, self.overwrite = Path(output_directory), overwrite
        self.config, self.runtime = config, runtime
        self.budget = TimeBudget(config.time_budget)

    def check_output_directory(self, recipe: Recipe, *inputs: object) -> None:
        """Raise an `InputError` if the directory is not writable, or replacing it would delete a model or an input."""
        directory, tensorboard = self.output_directory, self.runtime.tensorboard
        for source in (*inputs, recipe.model, *(recipe.teacher or ())):
            if isinstance(source, str | os.PathLike) and os.path.lexists(source) and self._contains_path(source):
                raise InputError(f"output={directory} contains the input {source}. Use another output directory.")
        if tensorboard is not None and self._contains_path(tensorboard):
            raise InputError(
                f"output={directory} is created at the end of the job, so it cannot contain "
                f"tensorboard={tensorboard}. Use a sibling directory, such as {directory}-logs."
            )
        check_output(directory, ARTIFACT_KIND, self.overwrite)

    def _contains_path(self, path: StrPath) -> bool:
        return Path(path).resolve().is_relative_to(self.output_directory.resolve())
