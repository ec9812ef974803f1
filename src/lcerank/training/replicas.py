"""A model in training: its optimizer, and one encoder per worker."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lcerank import distributed
from lcerank.nn.architectures.registry import create_encoder
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.batch import Pair
from lcerank.nn.model_config import Weights


class ModelReplicas:
    """The `encoders` share the weights, and each accumulates its own gradients. Every process has the whole model.

    The gradients of the weights in `frozen_names` are discarded. `micro_batch_tokens` defaults to the backend's
    preferred batch size for all workers, and is capped by the free memory.
    """

    def __init__(
        self,
        weights: Weights,
        backend: Backend,
        *,
        examples_per_step: int,
        weight_decay: float,
        word_rate: float = 1.0,
        frozen_names: Sequence[str] = (),
        micro_batch_tokens: int | None = None,
    ) -> None:
        self.backend, self._frozen_names = backend, frozen_names
        # A replica's gradients cost memory and a summation pass, which is not worthwhile for under two examples.
        max_replicas = examples_per_step // (2 * distributed.get_world_size())
        self.optimizer = backend.create_optimizer(weights, weight_decay, word_rate, max_replicas)
        self.encoders = [create_encoder(ops) for ops in self.optimizer.replica_ops]
        self.inference_encoder = create_encoder(self.optimizer.inference_ops)
        # Tokens whose activations fit in this process's memory.
        self.max_activation_tokens = backend.estimate_token_capacity(len(self.encoders))
        # Tokens per process. All processes must split a step into the same micro-batches.
        requested_tokens = micro_batch_tokens or len(self.encoders) * backend.limits.batch_tokens
        self.micro_batch_tokens = min(distributed.all_gather_object(min(requested_tokens, self.max_activation_tokens)))

    def copy_weights(self) -> Weights:
        return {name: weight.to("cpu", copy=True) for name, weight in self.optimizer.weights.items()}

    def score_pairs(self, pairs: Sequence[Pair]) -> NDArray[np.float32]:
        """Return the logits of `pairs` under the current weights, without gradients, sharded over the processes."""
        return distributed.sharded(
            len(pairs), lambda shard: self.backend.score_pairs(self.inference_encoder, pairs[shard]).cpu().numpy()
        )

    def apply_gradients(self, learning_rate: float, pairs: Iterable[Pair]) -> None:
        """Update the weights and clear the gradients, which came from `pairs` (those of all processes)."""
        for replica in self.optimizer.replicas:
            for name in self._frozen_names:
                if name in replica and (gradient := replica[name].grad) is not None:
                    gradient.zero_()
        token_ids = np.concatenate([ids for pair in pairs for ids in (pair.query, pair.document)])
        self.optimizer.step(learning_rate, token_ids, distributed.add_up if distributed.get_world_size() > 1 else None)
