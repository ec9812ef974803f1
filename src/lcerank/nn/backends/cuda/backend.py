"""The backend for NVIDIA GPUs."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from lcerank.nn.backends.cuda.ops import CudaOps, FlashAttentionOps
from lcerank.nn.backends.protocol import Optimizer
from lcerank.nn.backends.pytorch.backend import TorchBackend
from lcerank.nn.model_config import PackedConfig, Weights
from lcerank.nn.ops import Ops

# Set to 1, it enables CUDA graphs, GELU in the cuBLAS epilogue and the Triton kernels, which are unverified on a GPU.
EXPERIMENTAL_VARIABLE = "LCERANK_EXPERIMENTAL_CUDA"
# The token count times the squared hidden size. Above it, an H100 is estimated to take longer to run a layer than
# Python takes to launch it, so a graph would only add padding.
_MAX_INFERENCE_GRAPH_WORK, _MAX_TRAINING_GRAPH_WORK = 5 * 10**9, 15 * 10**9


class CudaBackend(TorchBackend):
    """Falls back to `TorchOps` in fp32, before Ampere, and for models that run through transformers."""

    def create_optimizer(
        self, weights: Weights, weight_decay: float, word_rate: float = 1.0, max_replicas: int = 1
    ) -> Optimizer:
        if self.precision == "bf16" and self._has_flash_attention and _is_experimental() and can_run_triton():
            from lcerank.nn.backends.cuda.optimizer import CudaAdamW

            return CudaAdamW(weights, self.device, self._bind_ops, weight_decay, word_rate)
        return super().create_optimizer(weights, weight_decay, word_rate)

    def map_batches[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with torch.cuda.device(self.device):  # Triton kernels and graphs launch on the current device.
            return super().map_batches(function, items)

    def get_free_memory(self) -> int:
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached_bytes

    def estimate_token_capacity(self, replica_count: int) -> int:
        return self._count_tokens_in_half_of_memory()

    @property
    def _has_flash_attention(self) -> bool:
        return (
            isinstance(self.config, PackedConfig)
            and self.precision != "fp32"
            and self.config.hidden_size // self.config.head_count % 8 == 0
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(self.device) >= (8, 0)
        )

    def _bind_ops(self, weights: Weights, half_weights: Weights | None = None) -> Ops:
        if not self._has_flash_attention:
            return super()._bind_ops(weights)
        if not _is_experimental():
            return FlashAttentionOps(self.config, weights, self.precision)
        max_graph_tokens = _MAX_INFERENCE_GRAPH_WORK // self.config.hidden_size**2
        if any(weight.requires_grad for weight in weights.values()):
            # The graphs' memory pool holds activations in addition to those of eager batches.
            max_graph_tokens = min(
                _MAX_TRAINING_GRAPH_WORK // self.config.hidden_size**2, self.estimate_token_capacity(1) // 2
            )
        if can_run_triton():
            from lcerank.nn.backends.cuda.triton_ops import TritonOps

            return TritonOps(self.config, weights, self.precision, max_graph_tokens, half_weights)
        return CudaOps(self.config, weights, self.precision, max_graph_tokens, half_weights)


def _is_experimental() -> bool:
    return os.environ.get(EXPERIMENTAL_VARIABLE) == "1"


@cache
def can_run_triton() -> bool:
    """Triton builds a C extension at first use, which needs a compiler and Python's headers."""
    has_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    return has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists() and find_spec("triton") is not None
