"""The operations that an architecture's forward pass is written in. Each backend implements them."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lcerank.nn.batch import PackedBatch
from lcerank.nn.model_config import ModelConfig, Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Ops(Protocol):
    """Differentiable operations on [token_count, width] tensors, bound to one set of `weights`.

    `name` is a module name: its parameters are `name.weight` and `name.bias`. A weight that requires a gradient must
    have a `.grad` tensor, which the backward pass adds to in place.
    """

    config: ModelConfig
    weights: Weights
    precision: str

    def run_forward(self, forward: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> Tensor:
        """Return `forward(batch)`, which has one value for each pair. A backend may replay it from a recorded graph.

        `forward` must therefore read per-token and per-pair data only from the device tensors of `batch`.
        """

    def lookup_embeddings(self, indices: Tensor, name: str) -> Tensor: ...

    def apply_linear(self, x: Tensor, name: str) -> Tensor: ...

    def apply_mlp(self, x: Tensor, up_name: str, down_name: str) -> Tensor:
        """Return down(GELU(up(x)))."""

    def apply_geglu(self, x: Tensor) -> Tensor:
        """Return the GELU of each row's first half, multiplied by its second half."""

    def add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return `x + residual`. May overwrite `x`."""

    def apply_layer_norm(self, x: Tensor, residual: Tensor | None, name: str) -> Tensor:
        """Return the layer norm of `x + residual`. May overwrite `x` if `residual` is not None."""

    def apply_dropout(self, x: Tensor, rate: float, keys: Tensor | None, site: int) -> Tensor:
        """Apply dropout, unless `keys` is None.

        A row's mask is a function of its int64 key and of `site`, the index of this dropout in the model, so it is
        independent of the batch that holds the row.
        """

    def apply_rope(self, qkv: Tensor, batch: PackedBatch, head_count: int, theta: float) -> Tensor:
        """Apply rotary position embeddings to the queries and keys. May overwrite `qkv`."""

    def compute_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        """Return self-attention within each pair, limited to `window_radius` tokens on each side unless that is None.

        Attention weights have no dropout, because variable-length attention on a GPU lacks it.
        """

    def compute_query_attention(
        self, qkv: Tensor, batch: PackedBatch, head_count: int, window_radius: int | None = None
    ) -> Tensor:
        """Return the rows of `compute_attention` for the tokens of the pairs' queries. Inference only."""

    def compute_first_token_attention(self, query: Tensor, x: Tensor, batch: PackedBatch, head_count: int) -> Tensor:
        """Return float32 attention from one `query` row per pair to `last.key` and `last.value` of its tokens `x`."""
