"""The models that each experiment trains, and the first stages that it tests them with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, get_args

from lcerank.config.recipe import PLAIN_LCE, Loss, Recipe

# Like the paper's BERT, the model has no ranking head. At the default learning rate, pointwise training underfits.
DEFAULT_RECIPE = Recipe(model="google/bert_uncased_L-2_H-128_A-2", learning_rate=3e-4, **PLAIN_LCE)
EXPERIMENTS = ("losses", "transfer", "group-size", "negatives", "model-size", "ensemble")
RETRIEVERS = ("ql", "bm25", "bm25-tuned", "hdct")
GROUP_SIZES = (2, 4, 6, 8)
LOSSES: tuple[Loss, ...] = get_args(Loss)
RANDOM_NEGATIVES = "random"  # The value of `Trial.negatives` for negatives sampled uniformly from the corpus.

_ENSEMBLE_SEED_COUNT = 3


@dataclass(frozen=True)
class Trial:
    """One model to train. Experiments with equal trials share the model."""

    model: str
    loss: Loss
    negatives: str  # The name of the first stage that they are mined from, or `RANDOM_NEGATIVES`.
    group_size: int
    seed: int

    def __str__(self) -> str:
        return f"{self.model}, {self.loss}, {self.negatives} negatives, groups of {self.group_size}, seed {self.seed}"

    def to_json(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("model", "loss", "negatives", "group_size", "seed")}


class System(NamedTuple):
    """A first stage and the model or ensemble that reranks it. With no `trials`, the first-stage baseline."""

    trials: tuple[Trial, ...]
    first_stage: str


@dataclass(frozen=True)
class StudyDesign:
    recipe: Recipe
    experiments: tuple[str, ...]
    stages: tuple[str, ...]  # First-stage names.
    seeds: tuple[int, ...]
    group_sizes: tuple[int, ...] = GROUP_SIZES
    larger_model: str | None = None
    ensemble_models: tuple[str, ...] = ()
    split: str = "test"

    @property
    def main_stage(self) -> str:
        """The first stage for experiments that use only one."""
        return self.stages[-1]

    @property
    def caveats(self) -> list[str]:
        caveat = "With one seed, the intervals cover only the variance over queries. Another seed may differ by more."
        return [caveat] if len(self.seeds) == 1 else []

    def create_system(self, seed: int, first_stage: str | None = None, **overrides: object) -> System:
        """Return the recipe's model with `first_stage` (default: the main one), and `overrides` to its `Trial`."""
        first_stage = first_stage or self.main_stage
        trial = Trial(self.recipe.model, self.recipe.loss, first_stage, self.recipe.group_size, seed)
        return System((replace(trial, **overrides),), first_stage)  # type: ignore[arg-type]

    @property
    def ensemble_members(self) -> list[System]:
        """The ensemble's members: one per backbone or, with a single backbone, one per seed."""
        first_seed = self.seeds[0]
        backbones = dict.fromkeys((self.recipe.model, *self.ensemble_models))
        if len(backbones) > 1:
            return [self.create_system(first_seed, model=model) for model in backbones]
        return [self.create_system(seed) for seed in range(first_seed, first_seed + _ENSEMBLE_SEED_COUNT)]

    @property
    def ensemble(self) -> System:
        return System(tuple(member.trials[0] for member in self.ensemble_members), self.main_stage)

    def list_systems(self, experiment: str, seed: int) -> list[System]:
        """Return the single-model systems that `experiment` tests for `seed`."""
        stages = self.stages
        match experiment:
            case "losses":
                return [self.create_system(seed, stage, loss=loss) for stage in stages for loss in LOSSES]
            case "transfer":
                return [
                    self.create_system(seed, test_stage, negatives=training_stage, loss=loss)
                    for training_stage, loss, test_stage in product(stages, LOSSES, stages)
                ]
            case "group-size":
                return [self.create_system(seed, group_size=size) for size in self.group_sizes]
            case "negatives":
                return [self.create_system(seed), self.create_system(seed, negatives=RANDOM_NEGATIVES)]
            case "model-size":
                small = [self.create_system(seed, loss=loss) for loss in LOSSES]
                return [*small, self.create_system(seed, model=self.larger_model, loss="pointwise")]
            case _:
                return self.ensemble_members

    def list_rounds(self) -> list[tuple[str, int]]:
        """Return (experiment, seed) in execution order: every seed of `losses`, then the others by seed."""
        rounds = [
            (experiment, seed)
            for seed, experiment in product(self.seeds, self.experiments)
            if experiment != "ensemble" or seed == self.seeds[0]
        ]
        return sorted(rounds, key=lambda experiment_round: experiment_round[0] != "losses")

    def collect_trials(self, rounds: Iterable[tuple[str, int]]) -> dict[Trial, list[str]]:
        """Map each distinct trial of `rounds` to the first stages that it is tested with."""
        trials: dict[Trial, list[str]] = {}
        systems = (system for experiment, seed in rounds for system in self.list_systems(experiment, seed))
        for (trial,), first_stage in dict.fromkeys(systems):
            trials.setdefault(trial, []).append(first_stage)
        return trials
