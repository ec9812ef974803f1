"""The interface between a model and the device that runs it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.nn.architectures.registry import create_encoder
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch, Pair, partition_by_cost
from lcerank.nn.encoder import Encoder
from lcerank.nn.model_config import ModelConfig, Weights
from lcerank.nn.ops import Ops

type AllReduce = Callable[[Tensor], Tensor]  # Sums a tensor over all processes, in place, and returns it.


@dataclass(frozen=True, kw_only=True)
class BackendLimits:
    """Sizes and default amounts of work that depend on the device. A maximum is `sys.maxsize` if there is none."""

    worker_count: int  # Batches that run concurrently.
    batch_tokens: int  # The target token count of one batch.
    scoring_chunk_size: int  # Pairs that are tokenised at a time.
    embedding_chunk_size: int  # Texts that are tokenised at a time.
    search_block_size: int  # Query-document scores in one block of exact dense search.
    max_exact_search_documents: int  # For a larger corpus, dense search is approximate by default.
    max_training_groups: int  # Caps the default training length.
    max_study_groups: int  # Caps the training length in a study, which trains dozens of models.
    max_hdct_passages: int  # Caps the training length of HDCT, the learned term weighting for BM25.
    min_evaluation_queries: int  # The lower bound on the default size of `fit`'s dev and test samples.
    supports_int8: bool  # Whether int8 scoring is available for this model.


class Optimizer(Protocol):
    """AdamW with gradient clipping. It owns the weights in training, and the `Ops` that compute with them."""

    weights: Weights
    replicas: list[Weights]  # For each worker: views of `weights` with that worker's own `.grad` tensors.
    replica_ops: Sequence[Ops]  # Bound to `replicas`.
    inference_ops: Ops  # Bound to `weights`, without gradients.

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return the value to differentiate: `loss`, times the loss scale in fp16."""

    def step(self, learning_rate: float, token_ids: NDArray[np.int32], all_reduce: AllReduce | None = None) -> None:
        """Apply and clear the gradients, summed over replicas and, with `all_reduce`, over processes.

        `token_ids` holds every token of the step, in all processes.
        """

    def state_dict(self) -> dict[str, Tensor]:
        """Return the weights and all other state that the next step depends on, uncopied. The keys are stored."""

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


class Backend(Protocol):
    """Runs a model of one `config` on one `device`. `select_backend` creates it."""

    config: ModelConfig
    device: torch.device
    precision: str
    threads: int  # Host threads.
    limits: BackendLimits

    def create_ops(self, weights: Weights) -> Ops:
        """Return inference operations that hold each of `weights` only in the layout and precision that they use."""

    def create_optimizer(
        self, weights: Weights, weight_decay: float, word_rate: float = 1.0, max_replicas: int = 1
    ) -> Optimizer:
        """Return an optimizer over a copy of `weights`. `word_rate` multiplies the word embeddings' learning rate."""

    def map_batches[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function` to each item on the workers, independently of the caller's gradient mode and autocast."""

    def get_free_memory(self) -> int:
        """Return the bytes of the device's memory that this process can still allocate."""

    def estimate_token_capacity(self, replica_count: int) -> int:
        """Return how many tokens' activations this process may hold for a backward pass."""

    def create_encoder(self, weights: Weights) -> Encoder:
        """Return an encoder for inference."""
        return create_encoder(self.create_ops(weights))

    def split_batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Partition the indices of `lengths` into batches of equal cost, the same number for each worker."""
        round_count = -(-sum(lengths) // (self.limits.worker_count * self.limits.batch_tokens))
        return partition_by_cost(lengths, round_count * self.limits.worker_count)

    def score_pairs(self, encoder: Encoder, pairs: Sequence[Pair]) -> Tensor:
        """Return the logits of `pairs` in order, on the device. Duplicates are scored once, so they tie exactly."""
        indices: dict[tuple[bytes, bytes], int] = {}
        inverse = [indices.setdefault((pair.query.tobytes(), pair.document.tobytes()), len(indices)) for pair in pairs]
        unique_pairs = list(dict(zip(inverse, pairs, strict=True)).values())
        batches = self.split_batches([len(pair) for pair in unique_pairs])
        scores = self.map_batches(
            lambda pair_indices: encoder.score_batch(PackedBatch([unique_pairs[i] for i in pair_indices], self.device)),
            batches,
        )
        order = copy_to_device(np.concatenate(batches).argsort()[inverse], self.device)
        return torch.cat(scores).index_select(0, order)
