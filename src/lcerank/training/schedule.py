"""The length of a training run, its learning rates and its evaluation steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingSchedule:
    group_count: int
    step_count: int
    peak_learning_rate: float
    warmup_steps: int
    evaluation_steps: tuple[int, ...]  # A checkpoint is evaluated after each. The last is `step_count`.
    max_dev_queries: int = 0

    def get_learning_rate(self, step: int) -> float:
        """Return the rate of `step`, counted from 1: linear warm-up, then linear decay to just above zero."""
        decay = (self.step_count + 1 - step) / (self.step_count + 1 - self.warmup_steps)
        return self.peak_learning_rate * min(step / max(self.warmup_steps, 1), decay, 1.0)
