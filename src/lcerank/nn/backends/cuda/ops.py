"""The encoder's operations in half precision, on cuBLAS, FlashAttention and CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from lcerank.nn.backends.autograd import attach_backward
from lcerank.nn.backends.cuda.graphs import MAX_PAIR_LENGTH, GraphRunner
from lcerank.nn.backends.pytorch.ops import TorchOps
from lcerank.nn.batch import PackedBatch
from lcerank.nn.model_config import ModelConfig, Weights
from lcerank.nn.ops import DTYPES


class FlashAttentionOps(TorchOps):
    def compute_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        query, key, value = qkv.unflatten(1, (3, head_count, -1)).unbind(1)
        return _run_flash_attention(query, key, value, batch.device_offsets, batch.max_length, batch, window_radius)


class CudaOps(FlashAttentionOps):
    """Batches of up to `max_graph_tokens` tokens run from CUDA graphs.

    `half_weights` holds current half-precision copies of float32 `weights`. Any that it lacks is converted at each use.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        precision: str,
        max_graph_tokens: int,
        half_weights: Weights | None = None,
    ) -> None:
        super().__init__(config, weights, precision)
        self._dtype, self._half_weights = DTYPES[precision], half_weights or {}
        self._max_graph_tokens = max_graph_tokens
        self._graphs = GraphRunner(weights, config.max_sequence_length) if max_graph_tokens else None

    def run_forward(self, forward: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> Tensor:
        if self._graphs and batch.offsets[-1] <= self._max_graph_tokens and batch.max_length <= MAX_PAIR_LENGTH:
            return self._graphs.run(forward, batch)
        return forward(batch)

    def apply_linear(self, x: Tensor, name: str, gelu: bool = False) -> Tensor:
        if self.config.requires_float32(name):
            return super().apply_linear(x, name, gelu)
        return self._apply_half_linear(functional.gelu(x) if gelu else x, name)

    def apply_mlp(self, x: Tensor, up_name: str, down_name: str) -> Tensor:
        if x.requires_grad or self.config.requires_float32(up_name):
            return super().apply_mlp(x, up_name, down_name)
        # cuBLASLt applies the bias and the GELU's tanh form, which is within 5e-4 of the exact one, in its epilogue.
        weight, bias = self._get_half_weight(f"{up_name}.weight"), self._get_half_weight(f"{up_name}.bias")
        activations = torch._addmm_activation(bias, self._convert_to_half(x), weight.T, use_gelu=True)
        return self.apply_linear(activations, down_name)

    def compute_first_token_attention(self, query: Tensor, x: Tensor, batch: PackedBatch, head_count: int) -> Tensor:
        """Projecting every token's key and value costs a sixth of a layer, and needs no padding."""
        x = self._convert_to_half(x)
        projections = query.to(self._dtype), *(self._apply_half_linear(x, f"last.{name}") for name in ("key", "value"))
        query, key, value = (projection.unflatten(1, (head_count, -1)) for projection in projections)
        query_offsets = torch.arange(len(query) + 1, dtype=torch.int32, device=query.device)
        return _run_flash_attention(query, key, value, query_offsets, 1, batch, None).float()

    def _apply_half_linear(self, x: Tensor, name: str) -> Tensor:
        x, weight = self._convert_to_half(x), self._get_half_weight(f"{name}.weight")
        bias = self._get_half_weight(f"{name}.bias") if f"{name}.bias" in self.weights else None
        if not x.requires_grad:
            return functional.linear(x, weight, bias)
        inputs = x.detach()

        def backward(gradient: Tensor) -> Tensor:
            weight_gradient = self._get_gradient(f"{name}.weight")
            torch.addmm(weight_gradient, gradient.T, inputs, out_dtype=torch.float32, out=weight_gradient)
            if bias is not None:
                self._add_column_sums(gradient, self._get_gradient(f"{name}.bias"))
            return gradient @ weight

        return attach_backward(functional.linear(inputs, weight, bias), backward, x)

    def _add_column_sums(self, x: Tensor, sums: Tensor) -> None:
        sums += x.sum(0, dtype=torch.float32)

    def _convert_to_half(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def _get_half_weight(self, name: str) -> Tensor:
        weight = self._half_weights.get(name, self.weights[name])
        return weight if weight.dtype == self._dtype else weight.detach().to(self._dtype)

    def _get_gradient(self, name: str) -> Tensor:
        gradient = self.weights[name].grad
        assert gradient is not None
        return gradient


def _run_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    max_queries: int,
    batch: PackedBatch,
    radius: int | None,
) -> Tensor:
    # The public `varlen_attn` prefers cuDNN on Hopper, which builds and keeps a graph for every distinct token count.
    layout = query_offsets, batch.device_offsets, max_queries, batch.max_length
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
    window = {"window_size_left": radius, "window_size_right": radius}
    return torch.ops.aten._flash_attention_forward(query, key, value, *layout, **options, **window)[0].flatten(1)
