"""`CudaOps` with fused Triton kernels for layer norm, dropout, bias gradients and inference attention."""

from typing import Any

import torch
from torch import Tensor

from lcerank.nn.backends.autograd import attach_backward
from lcerank.nn.backends.cuda import kernels
from lcerank.nn.backends.cuda.ops import CudaOps
from lcerank.nn.batch import PackedBatch

_HALF_COPY = "lcerank_half_copy"  # An attribute of a float32 layer norm output: the same values in half precision.
_NORM_BLOCK_ELEMENTS = 2048
_MAX_NORM_BACKWARD_PROGRAMS = 1024  # Each adds its sums to the weight gradients atomically.
# By head size.
_ATTENTION_CONFIGS = {
    32: {"block_queries": 64, "block_keys": 64, "num_warps": 4, "num_stages": 3},
    64: {"block_queries": 64, "block_keys": 64, "num_warps": 4, "num_stages": 3},
}


class TritonOps(CudaOps):
    def apply_layer_norm(self, x: Tensor, residual: Tensor | None, name: str) -> Tensor:
        inputs = x.contiguous(), residual if residual is None else residual.contiguous()
        parameters = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        run = _LayerNorm.apply if x.requires_grad else _run_layer_norm
        output, half_output = run(*inputs, parameters, self._epsilon, self._dtype)
        if half_output is not None:
            setattr(output, _HALF_COPY, half_output)
        return output

    def apply_dropout(self, x: Tensor, rate: float, keys: Tensor | None, site: int) -> Tensor:
        if keys is None or rate == 0:
            return x

        def apply_mask(values: Tensor) -> Tensor:
            (row_count, width), output = values.shape, torch.empty_like(values)
            kernels.apply_dropout[row_count,](values, keys, output, site, float(rate), width, _ceil_power_of_two(width))
            return output

        return attach_backward(apply_mask(x.contiguous()), apply_mask, x)

    def compute_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        head_size = qkv.shape[1] // (3 * head_count)
        if qkv.requires_grad or head_size not in _ATTENTION_CONFIGS:
            return super().compute_attention(qkv, batch, head_count, window_radius)
        config, context = _ATTENTION_CONFIGS[head_size], qkv.new_empty(len(qkv), head_count * head_size)
        block_count = -(-batch.max_length // config["block_queries"])
        kernels.compute_attention[block_count * head_count * len(batch.lengths),](
            qkv.contiguous(), batch.device_offsets, context, block_count, window_radius, head_count, head_size, **config
        )
        return context

    def _add_column_sums(self, x: Tensor, sums: Tensor) -> None:
        (row_count, width), block_size = x.shape, 128
        grid = -(-row_count // block_size), -(-width // block_size)
        kernels.add_column_sums[grid](x, sums, row_count, width, block_size, block_size, num_warps=8)

    def _convert_to_half(self, x: Tensor) -> Tensor:
        return getattr(x, _HALF_COPY, x).to(self._dtype)


def _ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _get_norm_blocks(x: Tensor) -> tuple[int, int, int]:
    """Return the number of blocks of `x`, and a block's rows and columns."""
    block_columns = _ceil_power_of_two(x.shape[1])
    block_rows = max(_NORM_BLOCK_ELEMENTS // block_columns, 1)
    return -(-len(x) // block_rows), block_rows, block_columns


def _run_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    parameters: tuple[Tensor, Tensor | None],
    epsilon: float,
    half_dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """Return the output in the weight's dtype and, unless that is `half_dtype`, a copy for the next linear layer."""
    output = torch.empty_like(x, dtype=parameters[0].dtype)
    half_output = None if output.dtype == half_dtype else torch.empty_like(x, dtype=half_dtype)
    block_count, *block_size = _get_norm_blocks(x)
    tensors = x, residual, *parameters, output, half_output
    kernels.apply_layer_norm[block_count,](*tensors, len(x), epsilon, x.shape[1], *block_size)
    return output, half_output


class _LayerNorm(torch.autograd.Function):
    """`_run_layer_norm`, with a backward pass that adds to the parameters' `.grad` in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(x, residual)
        ctx.set_materialize_grads(False)
        ctx.parameters, ctx.epsilon, _ = settings
        return _run_layer_norm(x, residual, *settings)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, residual), (weight, bias) = ctx.saved_tensors, ctx.parameters
        upstream = [*(gradient.contiguous() for gradient in output_gradients if gradient is not None), None][:2]
        gradients = torch.empty_like(x), None if residual is None else torch.empty_like(residual)
        block_count, *block_size = _get_norm_blocks(x)
        tensors = x, residual, weight, *upstream, *gradients, weight.grad, None if bias is None else bias.grad
        grid = (min(block_count, _MAX_NORM_BACKWARD_PROGRAMS),)
        kernels.backpropagate_layer_norm[grid](*tensors, len(x), ctx.epsilon, x.shape[1], *block_size)
        return *gradients, None, None, None
