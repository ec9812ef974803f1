"""A packed batch (sequences concatenated without padding), and the partitioning of pairs into batches."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lcerank.data.ragged import compute_offsets, concatenate_ranges
from lcerank.nn.backends.transfer import copy_to_device

_POSITION_HASH_MULTIPLIER = 0x9E3779B1  # A prime near 2**32 over the golden ratio.
_ATTENTION_PARITY_LENGTH = 2000  # The sequence length at which attention costs as much as the rest of a layer.


@dataclass(frozen=True)
class Pair:
    """The tokens of `[CLS] query [SEP]`, and those of `document [SEP]`."""

    query: NDArray[np.int32]
    document: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.query) + len(self.document)


class PackedBatch:
    """Concatenated pairs. Lengths stay on the host, so that reading them never synchronises with a GPU."""

    def __init__(self, pairs: Sequence[Pair], device: torch.device, seeds: NDArray[np.int64] | None = None) -> None:
        """`seeds` holds the dropout seed of each pair, or is None to disable dropout."""
        self.device, self.pairs, self.seeds = device, pairs, seeds
        self.query_lengths = np.array([len(pair.query) for pair in pairs], dtype=np.int64)
        self.lengths = np.array([len(pair) for pair in pairs], dtype=np.int64)
        self.offsets = compute_offsets(self.lengths)
        self.max_length = int(self.lengths.max())

    @cached_property
    def inputs(self) -> Tensor:
        """int64 rows on the device: token ids, positions, segment ids and, with `seeds`, dropout keys."""
        inputs = np.empty((3 if self.seeds is None else 4, self.offsets[-1]), dtype=np.int64)
        np.concatenate([ids for pair in self.pairs for ids in (pair.query, pair.document)], out=inputs[0])
        np.subtract(np.arange(self.offsets[-1]), self.offsets[:-1].repeat(self.lengths), out=inputs[1])
        inputs[2] = inputs[1] >= self.query_lengths.repeat(self.lengths)
        if self.seeds is not None:
            inputs[3] = self.seeds.repeat(self.lengths) + inputs[1] * _POSITION_HASH_MULTIPLIER
        return self.copy_to_device(inputs)

    @property
    def token_ids(self) -> Tensor:
        return self.inputs[0]

    @property
    def positions(self) -> Tensor:
        return self.inputs[1]

    @property
    def segment_ids(self) -> Tensor:
        return self.inputs[2]

    @property
    def dropout_keys(self) -> Tensor | None:
        """The seed of each token's dropout mask, derived from its pair's seed and its position."""
        return None if self.seeds is None else self.inputs[3]

    @property
    def first_token_dropout_keys(self) -> Tensor | None:
        return None if self.dropout_keys is None else self.dropout_keys.index_select(0, self.device_offsets[:-1])

    def copy_to_device(self, array: NDArray[np.generic]) -> Tensor:
        return copy_to_device(array, self.device)

    def select_pairs(self, indices: NDArray[np.intp]) -> PackedBatch:
        seeds = None if self.seeds is None else self.seeds[indices]
        return PackedBatch([self.pairs[i] for i in indices], self.device, seeds)

    @cached_property
    def device_offsets(self) -> Tensor:
        """`offsets` as int32 on the device."""
        return self.copy_to_device(self.offsets.astype(np.int32))

    @cached_property
    def query_token_indices(self) -> Tensor:
        return self.copy_to_device(concatenate_ranges(self.offsets[:-1], self.query_lengths))

    @cached_property
    def attention_mask(self) -> Tensor:
        """[pair_count, max_length]: True where the padded batch holds a token."""
        return self.copy_to_device(np.arange(self.max_length) < self.lengths[:, None])

    @cached_property
    def _padding_indices(self) -> Tensor:
        """The index of the token that fills each position of the padded batch."""
        positions = np.minimum(np.arange(self.max_length), self.lengths[:, None] - 1)
        return self.copy_to_device((self.offsets[:-1, None] + positions).ravel())

    @cached_property
    def _unpadding_indices(self) -> Tensor:
        return self.copy_to_device(concatenate_ranges(np.arange(len(self.lengths)) * self.max_length, self.lengths))

    def compute_roberta_positions(self, pad_token_id: int) -> Tensor:
        """Return RoBERTa's position ids, which start after `pad_token_id` and skip any padding token in a text."""
        is_not_padding = self.token_ids != pad_token_id
        token_counts = is_not_padding.cumsum(0)
        first_indices = torch.arange(len(token_counts), device=self.device) - self.positions
        return (token_counts - token_counts[first_indices] + 1) * is_not_padding + pad_token_id

    def pad_rows(self, x: Tensor) -> Tensor:
        """Reshape `x` from [token_count, width] to [pair_count, max_length, width], repeating each last token."""
        return x.index_select(0, self._padding_indices).unflatten(0, (-1, self.max_length))

    def unpad_rows(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._unpadding_indices)


def mean_pool_ranges(x: Tensor, offsets: Tensor) -> Tensor:
    """Return the float32 mean of the rows `offsets[i]:offsets[i + 1]` of `x`, for each i."""
    row_indices = torch.arange(len(x), device=x.device)
    return functional.embedding_bag(row_indices, x.float(), offsets[:-1].long(), mode="mean")


def partition_by_cost(lengths: Sequence[int], batch_count: int) -> list[list[int]]:
    """Partition the indices of `lengths` into at most `batch_count` batches of nearly equal compute cost."""
    batches: list[list[int]] = [[] for _ in range(min(batch_count, len(lengths)))]
    cost_heap = [(0.0, batch_index) for batch_index in range(len(batches))]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        cost, batch_index = cost_heap[0]
        batches[batch_index].append(index)
        cost += lengths[index] * (1 + lengths[index] / _ATTENTION_PARITY_LENGTH)
        heapq.heapreplace(cost_heap, (cost, batch_index))
    return batches
