"""The bi-encoder's training task: a softmax over the cosine similarities of each query to the batch's documents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn import functional

from lcerank.nn.backends.protocol import Backend
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.embedder import EmbeddingTokenizer
from lcerank.nn.encoder import Encoder
from lcerank.nn.sentence_modules import SentenceModules
from lcerank.retrieval.tuned_dense.config import BiEncoderTrainingConfig
from lcerank.retrieval.tuned_dense.pairs import TrainingPairs
from lcerank.training.replicas import ModelReplicas
from lcerank.training.schedule import TrainingSchedule
from lcerank.training.task import Batch, TrainingExample, TrainingTask

_TEMPERATURE = 0.05
_DEFAULT_EPOCHS = 3
_PAIRS_PER_RERANKER_GROUP = 4  # Pairs that cost about as much to train on as one group of a reranker.


@dataclass(frozen=True)
class TextExample(TrainingExample):
    prefix_length: int  # Leading tokens that pooling excludes.


@dataclass(frozen=True)
class QueryExample(TextExample):
    target: int  # The index of its positive among the batch's documents.
    mask: np.ndarray  # For each of the batch's documents: whether the softmax excludes it.


def get_max_default_pairs(backend: Backend) -> int:
    """Return the cap on the pairs that training processes if `dense_epochs` is not set."""
    return _PAIRS_PER_RERANKER_GROUP * backend.limits.max_training_groups


class BiEncoderTask(TrainingTask[TextExample]):
    """Trains the transformer, without dropout. The layers after pooling are frozen.

    All outputs of a step interact, so a batch is a single group: the queries, then the documents.
    """

    progress_title, progress_unit = "Training the retriever", "steps"

    def __init__(
        self,
        checkpoint: Checkpoint,
        modules: SentenceModules,
        backend: Backend,
        pairs: TrainingPairs,
        config: BiEncoderTrainingConfig,
        seed: int,
    ) -> None:
        self._modules, self.pairs, self._config, self._seed = modules, pairs, config, seed
        self._tokenizer = EmbeddingTokenizer(checkpoint, modules, backend.threads)
        batch_size = min(config.dense_batch_size, len(pairs))
        self.model = ModelReplicas(
            checkpoint.with_head(seed).weights, backend, examples_per_step=2 * batch_size, weight_decay=0.01
        )
        self._steps_per_epoch = math.ceil(len(pairs) / batch_size)
        step_count = math.ceil((config.dense_epochs or _DEFAULT_EPOCHS) * self._steps_per_epoch)
        if config.dense_epochs is None:
            step_count = min(step_count, math.ceil(get_max_default_pairs(backend) / batch_size))
        learning_rate = config.dense_learning_rate or 5e-5 * 384 / max(checkpoint.config.hidden_size, 128)
        self.schedule = TrainingSchedule(step_count, step_count, learning_rate, step_count // 10, (step_count,))

    def sample_pair_indices(self, step: int) -> np.ndarray:
        """Return the pairs of `step`, counted from 1. An epoch has each pair once, in batches of nearly equal size."""
        epoch, batch_index = divmod(step - 1, self._steps_per_epoch)
        epoch_order = np.random.default_rng([4, self._seed, epoch]).permutation(len(self.pairs))
        return epoch_order[batch_index :: self._steps_per_epoch]

    def sample_batch(self, step: int) -> Batch[TextExample]:
        pairs, modules, tokenizer = self.pairs, self._modules, self._tokenizer
        pair_indices, rng = self.sample_pair_indices(step), np.random.default_rng([5, self._seed, step])
        rows, targets, masks = pairs.sample_documents(pair_indices, self._config.dense_negatives, rng)
        queries = [pairs.queries[index] for index in pairs.query_indices[pair_indices]]
        query_inputs = tokenizer.tokenize_texts(queries, modules.query_prefix)
        document_inputs = tokenizer.tokenize_texts(pairs.corpus.get_texts(rows), modules.document_prefix)
        query_prefix_length = tokenizer.count_unpooled_tokens(modules.query_prefix)
        document_prefix_length = tokenizer.count_unpooled_tokens(modules.document_prefix)
        examples: list[TextExample] = [
            QueryExample(pair, None, modules.dimensions, query_prefix_length, target, mask)
            for pair, target, mask in zip(query_inputs, targets, masks, strict=True)
        ]
        return [
            examples + [TextExample(pair, None, modules.dimensions, document_prefix_length) for pair in document_inputs]
        ]

    def compute_outputs(self, encoder: Encoder, inputs: PackedBatch, examples: Sequence[TextExample]) -> Tensor:
        prefix_lengths = np.array([example.prefix_length for example in examples])
        return self._modules.compute_vectors(encoder.compute_hidden_states(inputs).float(), inputs, prefix_lengths)

    def compute_loss(self, outputs: Tensor, micro_batch: Batch[TextExample], batch: Batch[TextExample]) -> Tensor:
        queries = [example for example in batch[0] if isinstance(example, QueryExample)]
        vectors = functional.normalize(outputs.view(-1, self._modules.dimensions))
        logits = vectors[: len(queries)] @ vectors[len(queries) :].T / _TEMPERATURE
        mask = copy_to_device(np.stack([query.mask for query in queries]), outputs.device)
        targets = copy_to_device(np.array([query.target for query in queries], np.int64), outputs.device)
        return functional.cross_entropy(logits.masked_fill(mask, -math.inf), targets)
