"""CUDA graphs of the forward and backward passes, one for each bucket of batch sizes.

Launching a small batch's kernels from Python takes longer than running them, and a graph is launched in one call.
A graph has fixed tensor sizes, so a batch is padded to its bucket with extra pairs, whose scores are discarded.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lcerank.nn.backends.autograd import attach_backward
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.model_config import Weights

MAX_PAIR_LENGTH = 512

_MIN_TOKEN_STEP = 128
_capture_lock = threading.Lock()  # torch allows one capture at a time in a process.


def pad_batch(batch: PackedBatch, max_length: int) -> PackedBatch:
    """Append pairs of 1 to `max_length` tokens, up to a power of two of pairs and a bucket size of tokens."""
    pair_count, token_count = len(batch.lengths), int(batch.offsets[-1])
    extra_pair_count = (1 << pair_count.bit_length()) - pair_count
    while True:
        min_token_count = token_count + extra_pair_count
        step = max(1 << min_token_count.bit_length() >> 4, _MIN_TOKEN_STEP)  # Eight buckets per doubling.
        extra_token_count = -(-min_token_count // step) * step - token_count
        if extra_token_count <= extra_pair_count * max_length:
            break
        extra_pair_count += pair_count + extra_pair_count
    length, longer_count = divmod(extra_token_count, extra_pair_count)
    zeros = np.zeros(length + 1, np.int32)
    longer, shorter = Pair(zeros, zeros[:0]), Pair(zeros[:length], zeros[:0])
    pairs = [*batch.pairs, *[longer] * longer_count, *[shorter] * (extra_pair_count - longer_count)]
    seeds = None if batch.seeds is None else np.concatenate([batch.seeds, np.zeros(extra_pair_count, np.int64)])
    return PackedBatch(pairs, batch.device, seeds)


@dataclass(frozen=True)
class _Recording:
    """The graphs of one bucket, and the tensors at the addresses that they read and write."""

    inputs: PackedBatch
    scores: Tensor
    score_gradients: Tensor
    forward_graph: torch.cuda.CUDAGraph
    backward_graph: torch.cuda.CUDAGraph | None


class GraphRunner:
    """Records and replays a forward pass that reads `weights`, and its backward pass if they require gradients.

    All graphs share one memory pool, so a replay overwrites the activations of the previous one. Thread-safe.
    """

    def __init__(self, weights: Weights, max_length: int) -> None:
        self._weights, self._max_length = weights, min(max_length, MAX_PAIR_LENGTH)
        self._first_weight = next(iter(weights.values()))
        self._recordings: dict[tuple[int, int, bool], _Recording] = {}
        self._lock = threading.Lock()
        self._capture_stream = torch.cuda.Stream(self._first_weight.device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._last_stream = torch.cuda.current_stream(self._first_weight.device)
        self._resident_batch: PackedBatch | None = None  # The batch whose activations are in the pool.

    def run(self, forward: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> Tensor:
        padded, pair_count = pad_batch(batch, self._max_length), len(batch.lengths)
        key = len(padded.lengths), int(padded.offsets[-1]), padded.seeds is None
        with self._acquire_pool():
            if key not in self._recordings:
                self._recordings[key] = self._record(forward, pad_batch(batch, self._max_length))
            recording = self._recordings[key]
            self._replay_forward(recording, padded)
            scores = recording.scores[:pair_count].clone()

        def backward(gradient: Tensor) -> None:
            assert recording.backward_graph is not None
            with self._acquire_pool():
                if self._resident_batch is not padded:
                    self._replay_forward(recording, padded)
                recording.score_gradients.zero_()[:pair_count] = gradient
                recording.backward_graph.replay()
                self._resident_batch = None

        return attach_backward(scores, backward, self._first_weight.detach().requires_grad_(self._is_training))

    @property
    def _is_training(self) -> bool:
        return self._first_weight.requires_grad

    @contextmanager
    def _acquire_pool(self) -> Iterator[None]:
        """Exclude other threads, and order the current stream after the last one that used the pool."""
        with self._lock:
            stream = torch.cuda.current_stream(self._first_weight.device)
            if stream != self._last_stream:
                stream.wait_stream(self._last_stream)
                self._last_stream = stream
            yield

    def _replay_forward(self, recording: _Recording, batch: PackedBatch) -> None:
        recording.inputs.inputs.copy_(batch.inputs)
        recording.inputs.device_offsets.copy_(batch.device_offsets)
        recording.forward_graph.replay()
        self._resident_batch = batch

    def _record(self, forward: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> _Recording:
        batch.max_length = self._max_length  # The attention kernels' grid must cover every later batch.
        score_gradients = torch.zeros(
            len(batch.device_offsets) - 1, device=batch.inputs.device
        )  # Both are now on the device.
        forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph() if self._is_training else None
        self._capture_stream.wait_stream(self._last_stream)
        with (
            _capture_lock,
            self._use_new_leaves(),
            torch.cuda.stream(self._capture_stream),
            torch.autograd.set_multithreading_enabled(False),
        ):
            # An eager pass first compiles kernels and creates library handles, which a capture forbids.
            scores = forward(batch)
            if backward_graph is not None:
                scores.backward(score_gradients)  # They are zero, so no weight's gradient changes.
            with self._capture(forward_graph):
                scores = forward(batch)
            if backward_graph is not None:
                with self._capture(backward_graph):
                    scores.backward(score_gradients)
        self._last_stream.wait_stream(self._capture_stream)
        return _Recording(batch, scores.detach(), score_gradients, forward_graph, backward_graph)

    @contextmanager
    def _capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Like `torch.cuda.graph`, without its device synchronisation and its emptying of the allocator's cache."""
        was_gc_enabled = gc.isenabled()
        gc.disable()  # Collecting another model's graphs would invalidate the capture.
        try:
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        finally:
            if was_gc_enabled:
                gc.enable()

    @contextmanager
    def _use_new_leaves(self) -> Iterator[None]:
        """A leaf in a live autograd graph accumulates on that graph's stream, which the capture must not wait for."""
        leaves = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        for name, leaf in leaves.items():
            self._weights[name] = leaf.detach().requires_grad_()
            self._weights[name].grad = leaf.grad
        try:
            yield
        finally:
            self._weights.update(leaves)
