"""The backend for MPS, which is also the base of the others and their reference in tests."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from lcerank.nn.backends.host_memory import floor_power_of_two, get_free_host_memory
from lcerank.nn.backends.protocol import Backend, BackendLimits, Optimizer
from lcerank.nn.backends.pytorch.ops import TorchOps
from lcerank.nn.backends.pytorch.optimizer import TorchAdamW
from lcerank.nn.model_config import ModelConfig, Weights
from lcerank.nn.ops import DTYPES, Ops

_BATCH_ELEMENTS = 32_768 * 384  # The token count times the hidden size.
_ACTIVATION_BYTES = 64  # For each token, layer and hidden unit: about 13 floats on the CPU, plus a margin.
_MAX_HOST_TOKENS = 8192  # More would save at most a quarter of the time, and take other programs' memory.


@dataclass
class TorchBackend(Backend):
    config: ModelConfig
    device: torch.device
    precision: str
    threads: int
    limits: BackendLimits = field(init=False)

    def __post_init__(self) -> None:
        self.limits = self._create_limits()

    def create_ops(self, weights: Weights) -> Ops:
        def get_dtype(name: str) -> torch.dtype:
            return torch.float32 if self.config.requires_float32(name.rpartition(".")[0]) else DTYPES[self.precision]

        return self._bind_ops({name: weight.to(self.device, get_dtype(name)) for name, weight in weights.items()})

    def create_optimizer(
        self, weights: Weights, weight_decay: float, word_rate: float = 1.0, max_replicas: int = 1
    ) -> Optimizer:
        return TorchAdamW(weights, self.device, self._bind_ops, weight_decay, word_rate)

    def map_batches[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            return [function(item) for item in items]

    def get_free_memory(self) -> int:
        return get_free_host_memory()

    def estimate_token_capacity(self, replica_count: int) -> int:
        """In host memory the capacity is capped, but not below one 512-token pair for each replica."""
        return min(self._count_tokens_in_half_of_memory(), max(_MAX_HOST_TOKENS, 512 * replica_count))

    def _count_tokens_in_half_of_memory(self) -> int:
        bytes_per_token = _ACTIVATION_BYTES * self.config.layer_count * self.config.hidden_size
        return floor_power_of_two(self.get_free_memory() // (2 * bytes_per_token))

    def _bind_ops(self, weights: Weights) -> Ops:
        return TorchOps(self.config, weights, self.precision)

    def _create_limits(self) -> BackendLimits:
        return BackendLimits(
            worker_count=1,
            batch_tokens=_BATCH_ELEMENTS // self.config.hidden_size,
            scoring_chunk_size=256,
            embedding_chunk_size=2048,
            search_block_size=1 << 26,
            max_exact_search_documents=sys.maxsize,
            max_training_groups=200_000,
            max_study_groups=sys.maxsize,
            max_hdct_passages=sys.maxsize,
            min_evaluation_queries=2_000,
            supports_int8=False,
        )
