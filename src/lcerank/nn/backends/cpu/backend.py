"""The backend for CPUs. Each core runs its own batches, which is faster than all cores sharing one batch."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from lcerank.nn.backends.cpu.ops import CpuOps, PackedWeights, fits_kernels
from lcerank.nn.backends.cpu.optimizer import CpuAdamW
from lcerank.nn.backends.cpu.workers import map_on_workers
from lcerank.nn.backends.host_memory import floor_power_of_two
from lcerank.nn.backends.protocol import BackendLimits, Optimizer
from lcerank.nn.backends.pytorch.backend import TorchBackend
from lcerank.nn.model_config import Weights
from lcerank.nn.ops import DTYPES, Ops

_BATCH_ELEMENTS = 1024 * 384  # The token count times the hidden size: about what one core's caches hold.
_MAX_GRADIENT_BYTES = 4 << 30  # Over all replicas.


class CpuBackend(TorchBackend):
    """Uses the compiled kernels, except in fp16 and for sizes that they do not support."""

    def create_ops(self, weights: Weights) -> Ops:
        if not self._uses_kernels:
            return super().create_ops(weights)
        packed_weights = PackedWeights(self.config, self.precision, training=False)
        packed_weights.pack_all(weights, self.threads)
        linears, unpacked = self.config.get_linear_shapes(), {}
        for name, weight in weights.items():
            module = name.rpartition(".")[0]
            if module not in packed_weights.layers:
                is_rounded = module in linears and not self.config.requires_float32(module)
                unpacked[name] = weight.to(self.device, DTYPES[self.precision] if is_rounded else torch.float32)
        return CpuOps(self.config, unpacked, self.precision, packed_weights)

    def create_optimizer(
        self, weights: Weights, weight_decay: float, word_rate: float = 1.0, max_replicas: int = 1
    ) -> Optimizer:
        if self.precision == "fp16":  # It needs torch's loss scaling.
            return super().create_optimizer(weights, weight_decay, word_rate)
        gradient_bytes = min(floor_power_of_two(self.get_free_memory() // 3), _MAX_GRADIENT_BYTES)
        replica_capacity = gradient_bytes // sum(weight.nbytes for weight in weights.values())
        replica_count = min(self.threads, max(max_replicas, 1), max(replica_capacity, 2))
        packed_weights, bind_ops = None, self._bind_ops
        if self._uses_kernels:
            packed_weights = PackedWeights(self.config, self.precision, training=True)
            bind_ops = partial(CpuOps, self.config, precision=self.precision, packed_weights=packed_weights)
        return CpuAdamW(weights, bind_ops, packed_weights, weight_decay, word_rate, replica_count, self.threads)

    def map_batches[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return map_on_workers(function, items, self.threads)

    @property
    def _uses_kernels(self) -> bool:
        return self.precision != "fp16" and fits_kernels(self.config)

    def _create_limits(self) -> BackendLimits:
        # MiniLM-L6 has cost 1, and trains on 3,000 groups in a quarter of an hour on two cores.
        relative_cost = max(self.config.layer_count - 1, 1) * self.config.hidden_size**2 / (5 * 384**2)
        return BackendLimits(
            worker_count=self.threads,
            batch_tokens=_BATCH_ELEMENTS // self.config.hidden_size,
            scoring_chunk_size=max(256, 32 * self.threads),
            embedding_chunk_size=64 * self.threads,
            search_block_size=1 << 20,  # About what one core's cache holds.
            max_exact_search_documents=999_999,
            max_training_groups=min(max(round(3_000 / relative_cost), 2_000), 20_000),
            max_study_groups=2_000,
            max_hdct_passages=6_000,
            min_evaluation_queries=200,
            supports_int8=fits_kernels(self.config),
        )
