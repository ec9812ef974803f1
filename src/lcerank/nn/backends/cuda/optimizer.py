"""AdamW as one Triton kernel over flat buffers, for bf16, which needs no loss scaling."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.nn.backends import adamw
from lcerank.nn.backends.cuda import kernels
from lcerank.nn.backends.protocol import AllReduce
from lcerank.nn.model_config import Weights
from lcerank.nn.ops import Ops

_BLOCKS_PER_PROGRAM = 16


class CudaAdamW:
    """An `Optimizer` that also maintains the weights' bf16 copies. Its state has the keys of `TorchAdamW`'s.

    `bind_ops` takes the float32 weights and their copies.
    """

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        bind_ops: Callable[[Weights, Weights], Ops],
        weight_decay: float,
        word_rate: float,
    ) -> None:
        self._weight_decay, self._word_rate, self._step_count = weight_decay, word_rate, 0
        block_counts = adamw.count_blocks(weights)
        block_ranges = dict(
            zip(weights, itertools.pairwise(itertools.accumulate(block_counts, initial=0)), strict=True)
        )
        self._word_range = block_ranges.get(adamw.WORD_EMBEDDINGS, (0, 0))
        has_decay = np.repeat([adamw.has_weight_decay(weight) for weight in weights.values()], block_counts)
        self._has_decay = torch.from_numpy(has_decay).to(device, torch.uint8)
        self._buffer, self._gradient, *self._moments = (
            torch.zeros(len(has_decay) * adamw.BLOCK_SIZE, dtype=torch.float32, device=device) for _ in range(4)
        )
        views = adamw.split_buffer(self._buffer, weights)
        self.weights = {name: view.copy_(weights[name]) for name, view in views.items()}
        self._half_buffer = self._buffer.bfloat16()
        half_weights = adamw.split_buffer(self._half_buffer, weights)
        self.replicas = [adamw.create_replica(self.weights, self._gradient)]
        self.replica_ops: Sequence[Ops] = [bind_ops(self.replicas[0], half_weights)]
        self.inference_ops = bind_ops(self.weights, half_weights)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def step(self, learning_rate: float, token_ids: NDArray[np.int32], all_reduce: AllReduce | None = None) -> None:
        self._step_count += 1
        if all_reduce:
            all_reduce(self._gradient)
        buffers = self._buffer, self._half_buffer, self._gradient, *self._moments, self._has_decay
        norm, block_count = torch.linalg.vector_norm(self._gradient), len(self._has_decay)
        rates = float(learning_rate), float(self._word_rate), float(self._weight_decay)
        corrections = (1 / (1 - beta**self._step_count) for beta in (adamw.BETA1, adamw.BETA2))
        constants = adamw.BETA1, adamw.BETA2, adamw.EPSILON, adamw.MAX_GRADIENT_NORM, adamw.BLOCK_SIZE
        with torch.cuda.device_of(norm):
            kernels.update_weights[-(-block_count // _BLOCKS_PER_PROGRAM),](
                *buffers, norm, block_count, *self._word_range, *rates, *corrections, *constants, _BLOCKS_PER_PROGRAM
            )

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"weights/{name}": weight for name, weight in self.weights.items()}
        first_moments, second_moments = (adamw.split_buffer(moments, self.weights) for moments in self._moments)
        groups = adamw.group_weight_names(self.weights, self._weight_decay, self._word_rate)
        for index, name in enumerate(itertools.chain(*groups.values())):
            state[f"adamw/{index}/step"] = torch.tensor(float(self._step_count))
            state[f"adamw/{index}/exp_avg"] = first_moments[name]
            state[f"adamw/{index}/exp_avg_sq"] = second_moments[name]
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self._step_count = int(state["adamw/0/step"])
        self._half_buffer.copy_(self._buffer)
