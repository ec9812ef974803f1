"""The encoder's operations as compiled kernels, each run on the calling thread.

Tensors are float32 between operations. A matrix product rounds its operands to its own precision as it reads them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lcerank.nn.backends.autograd import attach_backward
from lcerank.nn.backends.cpu.kernels import attention, attention_int8, linear, rows
from lcerank.nn.backends.cpu.kernels.tile import BF16, FP32, INT8, NATIVE_BF16, NATIVE_INT8, TILE_COLUMNS
from lcerank.nn.backends.cpu.kernels.vectors import FEATURES, Matrix
from lcerank.nn.backends.cpu.memory import Workspace, allocate_zeros, as_matrix
from lcerank.nn.backends.cpu.workers import map_on_workers
from lcerank.nn.backends.pytorch.ops import TorchOps, get_rope_table
from lcerank.nn.batch import PackedBatch
from lcerank.nn.model_config import ModelConfig, PackedConfig, Weights

_PRECISIONS = {"fp32": FP32, "bf16": BF16, "int8": INT8}
_UNPACKED_LAYERS = "last.key", "last.value", "classifier"
_NULL_MATRIX = 0, 0
# Intel AMX is several times as wide as the vectors that the kernels use, and torch's matrix products use it.
_BF16_IN_TORCH = "amx-bf16" in FEATURES
# Attention's dot products are short, so int8 outweighs the cost of quantisation only if the alternative is float32.
_INT8_ATTENTION = BF16 if NATIVE_BF16 else INT8 if NATIVE_INT8 else FP32


def fits_kernels(config: ModelConfig) -> bool:
    """Return whether the kernels support the architecture and the sizes of `config`."""
    return (
        isinstance(config, PackedConfig)
        and all(size % 64 == 0 for size in (config.embedding_size, config.hidden_size, config.intermediate_size))
        and config.hidden_size // config.head_count % 32 == 0
    )


@dataclass(frozen=True)
class _PackedLinear:
    precision: int
    forward_panels: Tensor  # Of the transposed weight.
    backward_panels: Tensor | None  # Of the weight, in training.
    channel_parameters: Tensor  # Three rows: the bias and, in int8, each output's scale and weight sum.


class PackedWeights:
    """The linear layers' weights, packed into the kernels' panels (column blocks) and shared by all threads."""

    def __init__(self, config: ModelConfig, precision: str, training: bool) -> None:
        # Attention's backward pass needs the most scratch for long pairs, and a weight gradient for wide models.
        self.max_width = max(map(max, config.get_linear_shapes().values()))
        self.workspace = Workspace(
            (config.max_sequence_length + 512) * (10 * config.hidden_size + 2 * self.max_width + 512)
        )
        sizes = {name: size for name, size in config.get_linear_shapes().items() if name not in _UNPACKED_LAYERS}
        if precision == "bf16" and _BF16_IN_TORCH:
            sizes = {name: size for name, size in sizes.items() if config.requires_float32(name)}
        precisions = {name: FP32 if config.requires_float32(name) else _PRECISIONS[precision] for name in sizes}
        word_counts = [
            output_size * input_size // precisions[name] for name, (output_size, input_size) in sizes.items()
        ]
        # A single allocation is large enough for huge pages.
        blocks = torch.from_numpy(allocate_zeros(1 + training, sum(word_counts))).split(word_counts, dim=1)
        self.layers: dict[str, _PackedLinear] = {}
        for name, block in zip(sizes, blocks, strict=True):
            panels = block.unflatten(1, (-1, TILE_COLUMNS))
            parameters = torch.from_numpy(allocate_zeros(3, sizes[name][0]))
            self.layers[name] = _PackedLinear(precisions[name], panels[0], panels[1] if training else None, parameters)

    def pack_all(self, weights: Weights, threads: int) -> None:
        map_on_workers(partial(self.pack_weight, weights), self.layers, threads)

    def pack_weight(self, weights: Weights, name: str) -> None:
        """Copy the current values of layer `name` from `weights`."""
        layer, weight = self.layers[name], weights[f"{name}.weight"]
        parameters, precision = layer.channel_parameters.numpy(), layer.precision
        if f"{name}.bias" in weights:
            parameters[0] = weights[f"{name}.bias"].numpy()
        if precision == INT8:
            scale = weight.abs().amax(1).clamp_min(1e-30) / 127
            quantized = (weight / scale[:, None]).round()
            parameters[1], parameters[2] = scale.numpy(), (scale * quantized.sum(1)).numpy()
            weight, precision = quantized.to(torch.int8).view(torch.float32), FP32  # FP32 copies words unchanged.
        backward_panels = _NULL_MATRIX if layer.backward_panels is None else as_matrix(layer.backward_panels)
        panels = as_matrix(layer.forward_panels), backward_panels
        linear.pack_weight(precision, as_matrix(weight), *weight.shape, *panels, self.workspace.scratch)


class CpuOps(TorchOps):
    def __init__(self, config: ModelConfig, weights: Weights, precision: str, packed_weights: PackedWeights) -> None:
        super().__init__(config, weights, precision)
        self._layers, self._workspace = packed_weights.layers, packed_weights.workspace
        self._allocate = self._workspace.allocate_tensor
        self._attention_precision = _INT8_ATTENTION if precision == "int8" else _PRECISIONS[precision]
        # Substitutes for the bias and its gradient in a layer that has no bias.
        self._zero_bias, self._discarded_gradient = torch.from_numpy(allocate_zeros(2, packed_weights.max_width))

    def apply_linear(self, x: Tensor, name: str, gelu: bool = False) -> Tensor:
        if name not in self._layers:
            # oneDNN compiles a kernel for each new shape, so the row count is rounded up.
            return super().apply_linear(functional.pad(x, (0, 0, 0, -len(x) % 64)), name, gelu)[: len(x)].float()
        layer, x = self._layers[name], x.contiguous()

        def backward(gradient: Tensor) -> Tensor:
            assert layer.backward_panels is not None
            x_gradient = self._multiply(layer.precision, gradient, layer.backward_panels, _NULL_MATRIX)
            if gelu:
                linear.backpropagate_gelu(layer.precision, as_matrix(x), *x.shape, as_matrix(x_gradient))
            operands = as_matrix(x), *x.shape, as_matrix(gradient), gradient.shape[1]
            linear.add_weight_gradient(layer.precision, *operands, *self._get_gradients(name), self._workspace.scratch)
            return x_gradient

        output = self._multiply(layer.precision, x, layer.forward_panels, as_matrix(layer.channel_parameters), gelu)
        return attach_backward(output, backward, x)

    def apply_geglu(self, x: Tensor) -> Tensor:
        output, approximate = self._allocate(len(x), x.shape[1] // 2), self.precision != "fp32"
        size = output.shape

        def backward(gradient: Tensor) -> Tensor:
            x_gradient = self._allocate(*x.shape)
            rows.backpropagate_geglu(as_matrix(x), as_matrix(gradient), *size, approximate, as_matrix(x_gradient))
            return x_gradient

        rows.apply_geglu(as_matrix(x), *size, approximate, as_matrix(output))
        return attach_backward(output, backward, x)

    def add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        return x.add_(residual)

    def apply_layer_norm(self, x: Tensor, residual: Tensor | None, name: str) -> Tensor:
        weight, epsilon = as_matrix(self.weights[f"{name}.weight"]), self._epsilon
        bias = as_matrix(self.weights.get(f"{name}.bias", self._zero_bias))

        def backward(gradient: Tensor) -> Tensor:
            x_gradient = self._allocate(*x.shape)
            gradients = *self._get_gradients(name), as_matrix(x_gradient)
            rows.backpropagate_layer_norm(as_matrix(x), as_matrix(gradient), *x.shape, weight, epsilon, *gradients)
            return x_gradient

        output, addend = self._allocate(*x.shape), _NULL_MATRIX if residual is None else as_matrix(residual)
        rows.apply_layer_norm(as_matrix(x), addend, *x.shape, weight, bias, epsilon, as_matrix(output))
        return attach_backward(output, backward, *([x] if residual is None else [x, residual]))

    def apply_dropout(self, x: Tensor, rate: float, keys: Tensor | None, site: int) -> Tensor:
        if keys is None or rate == 0:
            return x

        def apply_mask(values: Tensor) -> Tensor:
            output = self._allocate(*values.shape)
            rows.apply_dropout(as_matrix(values), keys.numpy(), site, values.shape[1], rate, as_matrix(output))
            return output

        return attach_backward(apply_mask(x), apply_mask, x)

    def apply_rope(self, qkv: Tensor, batch: PackedBatch, head_count: int, theta: float) -> Tensor:
        table = get_rope_table(theta, qkv.shape[1] // (3 * head_count), self.config.max_sequence_length, qkv.device)

        def rotate_in_place(values: Tensor, direction: float) -> Tensor:
            rows.apply_rope(as_matrix(values), batch.positions.numpy(), as_matrix(table), 2 * head_count, direction)
            return values

        def backward(gradient: Tensor) -> Tensor:
            return rotate_in_place(self._allocate(*gradient.shape).copy_(gradient), -1.0)

        return attach_backward(rotate_in_place(qkv.detach(), 1.0), backward, qkv)

    def compute_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        def backward(gradient: Tensor) -> Tensor:
            qkv_gradient = self._allocate(*qkv.shape)
            radius = batch.max_length if window_radius is None else window_radius
            inputs = self._attention_precision, as_matrix(qkv), as_matrix(gradient)
            layout = batch.offsets, head_count, gradient.shape[1] // head_count, radius
            attention.backpropagate_attention(*inputs, *layout, as_matrix(qkv_gradient), self._workspace.scratch)
            return qkv_gradient

        context = self._compute_prefix_attention(qkv, batch, head_count, window_radius, batch.lengths)
        return attach_backward(context, backward, qkv)

    def compute_query_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        return self._compute_prefix_attention(qkv, batch, head_count, window_radius, batch.query_lengths)

    def pool_tokens(self, x: Tensor, probes: Tensor, batch: PackedBatch) -> Tensor:
        if probes.requires_grad:
            return super().pool_tokens(x, probes, batch)
        probes = probes.contiguous()
        pooled = torch.empty_like(probes)
        inputs = as_matrix(x), as_matrix(probes), batch.offsets, *probes.shape[1:]
        attention.pool_tokens(*inputs, as_matrix(pooled), self._workspace.scratch)
        return pooled

    def _multiply(self, precision: int, x: Tensor, panels: Tensor, parameters: Matrix, gelu: bool = False) -> Tensor:
        row_count, input_size = x.shape
        output_size = panels.numel() * precision // input_size
        output = self._allocate(row_count, output_size)
        inputs = as_matrix(x), row_count, input_size, gelu, as_matrix(panels), parameters, output_size
        linear.apply_linear(precision, *inputs, as_matrix(output), self._workspace.scratch)
        return output

    def _compute_prefix_attention(
        self,
        qkv: Tensor,
        batch: PackedBatch,
        head_count: int,
        window_radius: int | None,
        prefix_lengths: NDArray[np.int64],
    ) -> Tensor:
        """Return the attention output of the first `prefix_lengths[i]` tokens of each pair i."""
        context = self._allocate(int(prefix_lengths.sum()), qkv.shape[1] // 3)
        radius = batch.max_length if window_radius is None else window_radius
        layout = batch.offsets, prefix_lengths, head_count, context.shape[1] // head_count, radius
        arguments = as_matrix(qkv), *layout, as_matrix(context), self._workspace.scratch
        if self._attention_precision == INT8:
            attention_int8.compute_attention(*arguments)
        else:
            attention.compute_attention(self._attention_precision, *arguments)
        return context

    def _get_gradients(self, name: str) -> tuple[Matrix, Matrix]:
        weight = self.weights[f"{name}.weight"].grad
        bias = self.weights[f"{name}.bias"].grad if f"{name}.bias" in self.weights else self._discarded_gradient
        assert weight is not None
        assert bias is not None
        return as_matrix(weight), as_matrix(bias)
