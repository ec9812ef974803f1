"""AdamW as two compiled passes over flat buffers, on all cores."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.data.ragged import compute_offsets
from lcerank.nn.backends import adamw
from lcerank.nn.backends.cpu.kernels import adamw as kernels
from lcerank.nn.backends.cpu.memory import allocate_zeros, as_matrix
from lcerank.nn.backends.cpu.ops import PackedWeights
from lcerank.nn.backends.cpu.workers import map_on_workers
from lcerank.nn.backends.protocol import AllReduce
from lcerank.nn.model_config import Weights
from lcerank.nn.ops import Ops


class CpuAdamW:
    """An `Optimizer` that skips a word's embedding, weight decay included, until the word first occurs."""

    def __init__(
        self,
        weights: Weights,
        bind_ops: Callable[[Weights], Ops],
        packed_weights: PackedWeights | None,
        weight_decay: float,
        word_rate: float,
        replica_count: int,
        threads: int,
    ) -> None:
        self._packed_weights, self._threads = packed_weights, threads
        self._weight_decay, self._word_rate, self._step_count = weight_decay, word_rate, 0
        block_counts = adamw.count_blocks(weights)
        block_ranges = dict(zip(weights, itertools.pairwise(compute_offsets(block_counts)), strict=True))
        self._word_range = word_range = range(*block_ranges.get(adamw.WORD_EMBEDDINGS, (0, 0)))
        boundaries = np.linspace(0, sum(block_counts), 4 * threads + 1).astype(int).tolist()
        self._spans = list(itertools.pairwise(sorted({*boundaries, word_range.start, word_range.stop})))
        self._buffer, self._gradients, self._moments = (
            torch.from_numpy(allocate_zeros(row_count, sum(block_counts) * adamw.BLOCK_SIZE))
            for row_count in (1, replica_count, 2)
        )
        views = adamw.split_buffer(self._buffer[0], weights)
        self.weights = {name: view.copy_(weights[name]) for name, view in views.items()}
        self.replicas = [adamw.create_replica(self.weights, gradient) for gradient in self._gradients]
        self.replica_ops: Sequence[Ops] = [bind_ops(replica) for replica in self.replicas]
        self.inference_ops = bind_ops(self.weights)
        modes = [kernels.WITH_DECAY if adamw.has_weight_decay(w) else kernels.WITHOUT_DECAY for w in weights.values()]
        self._block_modes = np.repeat(np.array(modes, dtype=np.uint8), block_counts)
        self._word_blocks = np.empty((self.inference_ops.config.vocab_size, 0), dtype=np.int64)  # By token id.
        if word_range and weights[adamw.WORD_EMBEDDINGS].shape[1] % adamw.BLOCK_SIZE == 0:
            vocabulary_size = len(weights[adamw.WORD_EMBEDDINGS])
            self._word_blocks = np.arange(word_range.start, word_range.stop).reshape(vocabulary_size, -1)
        self._block_modes[self._word_blocks] = kernels.INACTIVE
        self._dense_blocks = np.flatnonzero(self._block_modes != kernels.INACTIVE)
        self._pack_weights()

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def step(self, learning_rate: float, token_ids: NDArray[np.int32], all_reduce: AllReduce | None = None) -> None:
        self._step_count += 1
        word_blocks = self._word_blocks[np.unique(token_ids)].ravel()
        self._block_modes[word_blocks] = kernels.WITH_DECAY
        norm = self._reduce_gradients(len(self.replicas))
        if all_reduce:
            # Most of a small model is its word embeddings, and only the words of this step have a gradient.
            blocks = self._gradients[0].numpy().reshape(-1, adamw.BLOCK_SIZE)
            indices = np.append(self._dense_blocks, word_blocks)
            blocks[indices] = all_reduce(torch.from_numpy(blocks[indices])).numpy()
            norm = self._reduce_gradients(1)
        buffers = as_matrix(self._buffer), as_matrix(self._gradients), as_matrix(self._moments), self._block_modes
        clip_factor = min(1.0, adamw.MAX_GRADIENT_NORM / (norm + 1e-6))
        settings = float(self._weight_decay), self._step_count, (adamw.BETA1, adamw.BETA2, adamw.EPSILON)

        def update_span(span: tuple[int, int]) -> None:
            multiplier = self._word_rate if span[0] in self._word_range else 1
            kernels.update_weights(*buffers, *span, clip_factor, float(learning_rate * multiplier), *settings)

        map_on_workers(update_span, self._spans, self._threads)
        self._pack_weights()

    def state_dict(self) -> dict[str, Tensor]:
        block_modes, step_count = torch.from_numpy(self._block_modes), torch.tensor(self._step_count)
        return {"weights": self._buffer, "moments": self._moments, "kinds": block_modes, "steps": step_count}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self._step_count = int(state["steps"])
        self._pack_weights()

    def _reduce_gradients(self, replica_count: int) -> float:
        """Sum the gradients of the first `replica_count` replicas into replica 0, and return the sum's norm."""
        arguments = as_matrix(self._gradients), replica_count, self._block_modes
        squares = map_on_workers(lambda span: kernels.reduce_gradients(*arguments, *span), self._spans, self._threads)
        return math.sqrt(sum(squares))

    def _pack_weights(self) -> None:
        if self._packed_weights:
            self._packed_weights.pack_all(self.weights, self._threads)
