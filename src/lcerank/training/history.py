"""The record of a training run, and its loss and metric history."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from torch import Tensor

from lcerank import distributed
from lcerank.errors import require_extra

_HISTORY_POINT_COUNT = 100


@dataclass
class Training:
    """The result of a training run. `seconds` excludes loading, teacher scoring, dev evaluation and saving."""

    groups: int
    steps: int
    learning_rate: float
    precision: str
    device: str
    pairs: int = 0
    seconds: float = 0.0
    dev_queries: int = 0
    best_step: int = 0  # The step whose weights were saved; 0 is the initial model.
    diverged_at: int | None = None  # The step at which the loss was not finite or a checkpoint was unusable.
    # About 100 points: the step, the mean loss since the previous point, and the dev metric if it was evaluated.
    history: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": self.groups,
            "steps": self.steps,
            "learning_rate": self.learning_rate,
            "precision": self.precision,
            "device": self.device,
            "pairs": self.pairs,
            "seconds": self.seconds,
            "dev_queries": self.dev_queries,
            "best_step": self.best_step,
            "diverged_at": self.diverged_at,
            "history": self.history,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored)  # The field names are public, and equal the stored keys.


class MetricHistory:
    """The loss of each step and the dev metric of each evaluated step, optionally logged to TensorBoard."""

    def __init__(self, metric_name: str) -> None:
        self.losses: list[float] = []
        self.metrics: dict[int, float] = {}
        self._metric_name = metric_name
        self._pending_steps: list[tuple[Tensor, float]] = []
        self._writer: Any = None

    def open_tensorboard(self, log_directory: str | None) -> None:
        if log_directory is not None and distributed.is_main_process():
            with require_extra("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            # `purge_step` hides the events that an interrupted run logged after its last saved state.
            self._writer = SummaryWriter(log_directory, purge_step=len(self.losses) + bool(self.losses))

    def add_loss(self, loss: Tensor, learning_rate: float) -> None:
        """Queue `loss` without waiting for its device."""
        self._pending_steps.append((loss, learning_rate))

    def add_metric(self, step: int, value: float) -> None:
        self.metrics[step] = value
        self._log_scalar(f"dev/{self._metric_name}", value, step)

    def synchronize_losses(self) -> int | None:
        """Append the queued losses to `losses`. Stop at the first that is not finite, and return its step."""
        pending_steps, self._pending_steps = self._pending_steps, []
        for device_loss, learning_rate in pending_steps:
            loss, step = device_loss.item(), len(self.losses) + 1
            if not math.isfinite(loss):
                return step
            self.losses.append(loss)
            self._log_scalar("train/loss", loss, step)
            self._log_scalar("train/learning_rate", learning_rate, step)
        return None

    def compute_points(self) -> list[dict[str, Any]]:
        """Return the value of `Training.history`."""
        even_steps = {len(self.losses) * index // _HISTORY_POINT_COUNT for index in range(_HISTORY_POINT_COUNT + 1)}
        intervals = itertools.pairwise(sorted(even_steps | set(self.metrics)))
        means = {step: fmean(self.losses[start:step]) for start, step in intervals}
        metrics = {step: {self._metric_name: value} for step, value in self.metrics.items()}
        return [{"step": step, "loss": means.get(step)} | metrics.get(step, {}) for step in sorted(means | metrics)]

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _log_scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar(tag, value, step)
