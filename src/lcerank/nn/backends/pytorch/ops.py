"""The encoder's operations in plain PyTorch, for any device. `Ops` documents each one."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lcerank.nn.batch import PackedBatch
from lcerank.nn.model_config import ModelConfig, PackedConfig, Weights
from lcerank.nn.ops import DTYPES, Ops

_MASK_OFFSET_BITS = 22
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64  # 2**64 over the golden ratio, as an int64.
_QUERY_BLOCK_SIZE = 512
_MAX_PADDED_LENGTH = 512  # A batch with a longer pair is processed pair by pair, so that padding stays bounded.


class TorchOps(Ops):
    def __init__(self, config: ModelConfig, weights: Weights, precision: str) -> None:
        self.config = config
        self.weights = weights
        self.precision = precision
        self._epsilon = float(config.norm_epsilon) if isinstance(config, PackedConfig) else 0.0

    def run_forward(self, forward: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> Tensor:
        return forward(batch)

    def lookup_embeddings(self, indices: Tensor, name: str) -> Tensor:
        return _EmbeddingLookup.apply(self.weights[f"{name}.weight"], indices)

    def apply_linear(self, x: Tensor, name: str, gelu: bool = False) -> Tensor:
        """With `gelu`, the input is GELU(x)."""
        dtype = torch.float32 if self.config.requires_float32(name) else DTYPES[self.precision]
        weight, bias = self.weights[f"{name}.weight"].to(dtype), self.weights.get(f"{name}.bias")
        x = functional.gelu(x) if gelu else x
        return functional.linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))

    def apply_mlp(self, x: Tensor, up_name: str, down_name: str) -> Tensor:
        return self.apply_linear(self.apply_linear(x, up_name), down_name, gelu=True)

    def apply_geglu(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=1)
        return functional.gelu(gate) * value

    def add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        return x + residual

    def apply_layer_norm(self, x: Tensor, residual: Tensor | None, name: str) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return functional.layer_norm(x if residual is None else x + residual, weight.shape, weight, bias, self._epsilon)

    def apply_dropout(self, x: Tensor, rate: float, keys: Tensor | None, site: int) -> Tensor:
        if keys is None or rate == 0:
            return x
        # A row's mask is a slice of one long mask, at an offset that is a hash of its key, so one gather suffices.
        hashes = (keys + site * 0x632BE5AB) * _HASH_MULTIPLIER
        offsets = (hashes >> (64 - _MASK_OFFSET_BITS)) & (2**_MASK_OFFSET_BITS - 1)
        return x * _get_dropout_masks(rate, x.shape[1], x.device, x.dtype)[offsets]

    def apply_rope(self, qkv: Tensor, batch: PackedBatch, head_count: int, theta: float) -> Tensor:
        queries_and_keys, values = qkv.unflatten(1, (3 * head_count, -1)).split(2 * head_count, dim=1)
        table = get_rope_table(theta, values.shape[2], self.config.max_sequence_length, qkv.device)
        (cos, sin), (a, b) = table[batch.positions, None].chunk(2, dim=2), queries_and_keys.chunk(2, dim=2)
        rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)
        return torch.cat([rotated.to(qkv.dtype), values], dim=1).flatten(1)

    def compute_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        if batch.max_length <= _MAX_PADDED_LENGTH:
            return batch.unpad_rows(
                _compute_padded_attention(batch.pad_rows(qkv), batch.attention_mask, head_count, window_radius)
            )
        pairs = qkv[None].split(batch.lengths.tolist(), dim=1)
        return torch.cat([_compute_padded_attention(pair, None, head_count, window_radius)[0] for pair in pairs])

    def compute_query_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        return self.compute_attention(qkv, batch, head_count, window_radius).index_select(0, batch.query_token_indices)

    def compute_first_token_attention(self, query: Tensor, x: Tensor, batch: PackedBatch, head_count: int) -> Tensor:
        key_weight, value_weight = (
            self.weights[f"last.{name}.weight"].unflatten(0, (head_count, -1)) for name in ("key", "value")
        )
        # query · (K x) = (Kᵀ query) · x, and the key bias shifts all of a head's scores equally: no key is needed.
        probes = (query.unflatten(1, (head_count, -1)).transpose(0, 1) @ key_weight).transpose(0, 1)
        pooled = self.pool_tokens(x, probes / math.sqrt(key_weight.shape[1]), batch)
        # The value projection is linear, so it commutes with the weighted mean.
        values = pooled.transpose(0, 1) @ value_weight.mT
        return values.transpose(0, 1).flatten(1) + self.weights["last.value.bias"]

    def pool_tokens(self, x: Tensor, probes: Tensor, batch: PackedBatch) -> Tensor:
        """For each of `probes`, [pair, head, hidden], average the pair's tokens `x` by softmax(probe · token)."""
        if batch.max_length <= _MAX_PADDED_LENGTH:
            states = batch.pad_rows(x).float()
            return (probes @ states.mT).where(batch.attention_mask[:, None], -math.inf).softmax(-1) @ states
        pairs = zip(probes, x.float().split(batch.lengths.tolist()), strict=True)
        return torch.stack([(pair_probes @ states.T).softmax(-1) @ states for pair_probes, states in pairs])


@cache
def get_rope_table(theta: float, head_size: int, position_count: int, device: torch.device) -> Tensor:
    """Return [position_count, head_size]: each position's cosines, followed by its sines."""
    # The angles are rounded to float32, as in transformers. At high positions that changes their third decimal.
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    angles = torch.arange(position_count, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(device)


def _compute_padded_attention(qkv: Tensor, is_token: Tensor | None, head_count: int, radius: int | None) -> Tensor:
    """Attend within [pair, length, width], in blocks of queries, so that no tensor is quadratic in the length."""
    query, key, value = qkv.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    positions, blocks = torch.arange(qkv.shape[1], device=qkv.device), []
    for start in range(0, len(positions), _QUERY_BLOCK_SIZE):
        rows = slice(start, start + _QUERY_BLOCK_SIZE)
        columns = slice(None) if radius is None else slice(max(start - radius, 0), rows.stop + radius)
        mask = None if is_token is None else is_token[:, None, None, columns]
        if radius is not None:
            in_window = (positions[rows, None] - positions[columns]).abs() <= radius
            # Padding may attend to padding, so that no row is fully masked.
            mask = (
                in_window if is_token is None or mask is None else in_window & (mask | ~is_token[:, None, rows, None])
            )
        blocks.append(
            functional.scaled_dot_product_attention(query[:, :, rows], key[:, :, columns], value[:, :, columns], mask)
        )
    return torch.cat([block.transpose(1, 2) for block in blocks], dim=1).flatten(2)


@cache
def _get_dropout_masks(rate: float, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    keep_mask = np.random.default_rng(0).random(2**_MASK_OFFSET_BITS + width) >= rate
    return torch.from_numpy(keep_mask / (1 - rate)).to(dtype).to(device).unfold(0, width, 1)


class _EmbeddingLookup(torch.autograd.Function):
    """Adds the gradient directly to the selected rows, where torch would allocate a dense gradient of the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor) -> Tensor:
        ctx.table, ctx.indices = table, indices
        return table.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.table.grad.index_add_(0, ctx.indices, gradient)
        return None, None
