"""The interface between the training loop and one type of model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.encoder import Encoder
from lcerank.nn.model_config import Weights
from lcerank.training.replicas import ModelReplicas
from lcerank.training.schedule import TrainingSchedule


@dataclass(frozen=True)
class TrainingExample:
    """One input of the model. A task's subclass adds the targets."""

    pair: Pair
    dropout_seed: int | None  # None disables dropout.
    output_size: int  # Number of values that the model outputs for `pair`.


# The groups of one step. The loss is a sum over groups, so a group is a set of examples whose outputs interact.
type Batch[E] = Sequence[Sequence[E]]


class TrainingTask[E: TrainingExample](Protocol):
    """What `run_training_loop` requires. The methods that have a body are optional in a subclass."""

    model: ModelReplicas
    schedule: TrainingSchedule
    progress_title: str = "Training"
    progress_unit: str = "groups"
    metric_name: str = ""  # Of the value that `evaluate_model` returns.
    evaluates_initial_model: bool = False  # Whether the initial weights compete as the checkpoint of step 0.

    def sample_batch(self, step: int) -> Batch[E]:
        """Return the batch of `step`, counted from 1, as a function of the seed and `step` alone.

        The loop prefetches on another thread, so this must not read the model's weights.
        """

    def compute_outputs(self, encoder: Encoder, inputs: PackedBatch, examples: Sequence[E]) -> Tensor:
        """Return the float32 outputs of `examples`, concatenated along the first dimension."""

    def compute_loss(self, outputs: Tensor, micro_batch: Batch[E], batch: Batch[E]) -> Tensor:
        """Return the terms of the loss of `batch` that belong to `micro_batch`, from its flattened `outputs`."""

    def precompute_targets(self) -> None:
        """Compute targets that are too expensive to compute per step. Called once, before `sample_batch`."""
        return None

    def select_inputs(self, batch: Batch[E]) -> Batch[E]:
        """Return `batch` with the inputs that depend on the current weights filled in."""
        return batch

    def has_collapsed(self) -> bool:
        """Return whether the model's output no longer depends on its input."""
        return False

    def create_checkpoint(self) -> Weights:
        """Return the weights to evaluate and save."""
        return self.model.copy_weights()

    def evaluate_model(self, weights: Weights) -> float | None:
        """Return the dev metric of `weights` (higher is better), or None without dev data.

        Raises `ModelError` if an output is not finite.
        """
        return None
