"""Early-exit heads, which score a pair from the hidden states of an intermediate layer."""

from dataclasses import dataclass

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from lcerank.data.ragged import compute_offsets
from lcerank.errors import ModelError
from lcerank.nn.batch import PackedBatch, mean_pool_ranges
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.hub import EXIT_HEADS_FILE
from lcerank.nn.model_config import Weights


def compute_exit_features(query_states: Tensor, batch: PackedBatch) -> Tensor:
    """Return each pair's mean of `query_states`: in early layers, query tokens encode a match and [CLS] does not."""
    return mean_pool_ranges(query_states, batch.copy_to_device(compute_offsets(batch.query_lengths)))


def compute_exit_scores(head: Weights, features: Tensor) -> Tensor:
    """Apply the two-layer MLP `head`. Its stored keys: `spread` is the features' scale, `out` the output weight."""
    hidden = functional.linear((features - head["mean"]) / head["spread"], head["weight"], head["bias"])
    return functional.gelu(hidden) @ head["out"]


@dataclass(frozen=True)
class ExitStage:
    """After `layer_count` layers, only the `keep_count` candidates that `head` scores highest continue."""

    layer_count: int
    keep_count: int
    head: Weights


@dataclass(frozen=True)
class ExitCascade:
    """The exit stages, in layer order, for a list of up to `candidate_count` candidates."""

    candidate_count: int
    stages: list[ExitStage]

    @classmethod
    def read(cls, checkpoint: Checkpoint, device: torch.device) -> ExitCascade | None:
        record = checkpoint.manifest.get("exits")
        if not record:
            return None
        path = checkpoint.directory / EXIT_HEADS_FILE
        try:
            tensors = safetensors.torch.load_file(path)
        except OSError, SafetensorError:
            raise ModelError(f"{path} is missing or corrupt. Copy the model again.") from None
        stages = []
        for stage_record in record["cuts"]:  # The stored key of `stages`.
            prefix = f"{stage_record['layers']}."
            tensor_names = [name for name in tensors if name.startswith(prefix)]
            head = {name.removeprefix(prefix): tensors[name].to(device, copy=True) for name in tensor_names}
            stages.append(ExitStage(stage_record["layers"], stage_record["keep"], head))
        return cls(record["candidates"], stages)

    def to_bytes(self) -> bytes:
        weights = ((stage.layer_count, name, weight) for stage in self.stages for name, weight in stage.head.items())
        return safetensors.torch.save({f"{layer_count}.{name}": weight.cpu() for layer_count, name, weight in weights})

    def to_json(self) -> dict[str, object]:
        return {
            "candidates": self.candidate_count,
            "cuts": [{"layers": stage.layer_count, "keep": stage.keep_count} for stage in self.stages],
        }
