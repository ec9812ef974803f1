"""The saved state of a training run: tensors and JSON in one safetensors file, so loading it runs no code."""

import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from lcerank import distributed
from lcerank.errors import InputError
from lcerank.nn.model_config import Weights
from lcerank.storage.artifacts import read_manifest, write_artifact
from lcerank.training.history import MetricHistory, Training
from lcerank.training.replicas import ModelReplicas

KIND, VERSION = "training state", 1

_STATE_FILE_NAME = "state.safetensors"
_MIN_SAVE_INTERVAL_SECONDS = 30
_MAX_SAVE_TIME_FRACTION = 0.02

type StoredState = tuple[dict[str, Any], dict[str, Weights]]  # JSON metadata, and tensors by section and name.


@dataclass
class TrainingState:
    """The progress of a training run. Together with the model's optimizer it determines the remaining steps."""

    record: Training
    history: MetricHistory
    schedule_step: int = 0  # Equals `record.steps`, unless a deadline made the loop skip part of the schedule.
    best_weights: Weights = field(default_factory=dict)
    evaluation_seconds: float = 0.0  # Of the latest evaluation in this process. Not stored.

    def serialize_state(self, model: ModelReplicas) -> StoredState:
        metadata = {
            "record": self.record.to_json(),
            "position": self.schedule_step,
            "measures": list(self.history.metrics.items()),
            "best_step": self.record.best_step,
        }
        losses = torch.tensor(self.history.losses, dtype=torch.float32)
        return metadata, {
            "optimiser": model.optimizer.state_dict(),
            "best": self.best_weights,
            "curve": {"losses": losses},
        }

    def restore_state(self, model: ModelReplicas, metadata: dict[str, Any], sections: dict[str, Weights]) -> None:
        self.record = Training.from_json(metadata["record"] | {"best_step": metadata["best_step"]})
        self.history.losses, self.history.metrics = sections["curve"]["losses"].tolist(), dict(metadata["measures"])
        self.schedule_step, self.best_weights = metadata["position"], sections.get("best", {})
        model.optimizer.load_state_dict(sections["optimiser"])


class TrainingStateStore:
    """Holds one state in `directory`, named by its step. The previous one is deleted once the next is complete.

    A save is due every `save_every` steps or, if that is None, at an interval that bounds the time spent saving.
    """

    def __init__(self, directory: Path, save_every: int | None = None) -> None:
        self.directory, self._save_every = directory, save_every
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS

    def is_save_due(self, step: int) -> bool:
        if self._save_every:
            return step % self._save_every == 0
        return distributed.is_main_process() and time.monotonic() >= self._next_save_time

    def save(self, step: int, metadata: dict[str, Any], sections: dict[str, Weights]) -> None:
        start_time = time.monotonic()
        if distributed.is_main_process():
            tensors = {
                f"{section}/{name}": sections[section][name] for section in sections for name in sections[section]
            }
            try:
                with write_artifact(self.directory / str(step), KIND, VERSION, {}) as staging_directory:
                    safetensors.torch.save_file(
                        tensors, staging_directory / _STATE_FILE_NAME, {"facts": json.dumps(metadata)}
                    )
            except SafetensorError as error:  # safetensors raises this instead of OSError when a write fails.
                raise InputError(
                    f"Cannot save the training state in {self.directory}: {error}. "
                    "Free some disk space, and run the same command to resume."
                ) from None
            self._remove_other_states(str(step))
        now = time.monotonic()
        self._next_save_time = now + max(_MIN_SAVE_INTERVAL_SECONDS, (now - start_time) / _MAX_SAVE_TIME_FRACTION)

    def load(self) -> StoredState | None:
        latest_path = max(self.directory.glob("[0-9]*"), key=lambda path: int(path.name), default=None)
        self._remove_other_states(latest_path.name if latest_path else "")  # A killed process may leave a partial one.
        if latest_path is None:
            return None
        sections: dict[str, Weights] = {}
        try:
            read_manifest(latest_path, KIND, VERSION)
            with safe_open(latest_path / _STATE_FILE_NAME, "pt") as file:
                for key in file.offset_keys():
                    section, _, name = key.partition("/")
                    sections.setdefault(section, {})[name] = file.get_tensor(key).clone()  # The file will be deleted.
                return json.loads(file.metadata()["facts"]), sections
        except (InputError, OSError, SafetensorError) as error:
            raise InputError(f"Cannot resume from {latest_path}; delete that directory to restart. {error}") from None

    def clear(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)

    def _remove_other_states(self, retained_name: str) -> None:
        for path in list(self.directory.glob("*")):
            if path.name != retained_name:
                shutil.rmtree(path, ignore_errors=True)
