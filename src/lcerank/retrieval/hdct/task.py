"""The term weighter, which predicts each word's importance in its passage, and its training task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from lcerank.config.runtime import RuntimeConfig
from lcerank.data.ragged import compute_offsets
from lcerank.errors import DivergedError, InputError
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.encoder import Encoder
from lcerank.retrieval.hdct.passages import Passage, PassageReader
from lcerank.retrieval.hdct.targets import QueriesByRow, compute_targets
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.storage.resume import open_cache_resume_directory
from lcerank.training.loop import run_training_loop
from lcerank.training.replicas import ModelReplicas
from lcerank.training.schedule import TrainingSchedule
from lcerank.training.state import TrainingStateStore
from lcerank.training.task import Batch, TrainingExample, TrainingTask

_BATCH_SIZE, _EPOCH_COUNT = 16, 3
_SHUFFLE_BUFFER_ROWS = 512


@dataclass(frozen=True)
class PassageExample(TrainingExample):
    passage: Passage
    targets: np.ndarray  # One per word.


class TermWeightTask(TrainingTask[PassageExample]):
    """Fits the encoder and a new linear head by mean squared error. A group is one passage."""

    progress_title, progress_unit = "Training the term weighter", "passages"

    def __init__(
        self,
        checkpoint: Checkpoint,
        index: InvertedIndex,
        reader: PassageReader,
        queries_by_row: QueriesByRow,
        seed: int,
        runtime: RuntimeConfig,
    ) -> None:
        self._index, self._reader, self._queries_by_row, self._seed = index, reader, queries_by_row, seed
        backend = select_backend(checkpoint.config, runtime.device, "auto", runtime.threads, training=True)
        encoder_weights = {
            name: weight for name, weight in checkpoint.weights.items() if not name.startswith("classifier.")
        }
        self.model = ModelReplicas(
            replace(checkpoint, weights=encoder_weights).with_head(seed).weights,
            backend,
            examples_per_step=_BATCH_SIZE,
            weight_decay=0.01,
            micro_batch_tokens=_BATCH_SIZE * checkpoint.config.max_sequence_length,  # A full batch, memory permitting.
        )
        sampled_rows = np.random.default_rng([3, seed]).permutation(list(queries_by_row))[:_SHUFFLE_BUFFER_ROWS]
        passage_count = round(
            _EPOCH_COUNT * len(queries_by_row) * len(reader.read_passages(sampled_rows)) / len(sampled_rows)
        )
        if not passage_count:
            raise InputError("The training documents for hdct have no words. Check the text column.")
        passage_count = min(passage_count, backend.limits.max_hdct_passages)
        step_count = -(-passage_count // _BATCH_SIZE)
        # 2e-5 is the paper's rate for BERT-base. A smaller hidden size needs a higher rate.
        learning_rate = 2e-5 * max(768 / max(checkpoint.config.hidden_size, 128), 1) ** 2
        self.schedule = TrainingSchedule(
            step_count * _BATCH_SIZE, step_count, learning_rate, step_count // 10, (step_count,)
        )
        self._batches, self._last_step = self._generate_batches(), 0

    def sample_batch(self, step: int) -> Batch[PassageExample]:
        # A document's passage count is unknown until it is tokenized, so seeking replays the seeded stream.
        if step <= self._last_step:
            self._batches, self._last_step = self._generate_batches(), 0
        skipped_count, self._last_step = step - self._last_step - 1, step
        return next(islice(self._batches, skipped_count, None))

    def _generate_batches(self) -> Iterator[Batch[PassageExample]]:
        rng, rows = np.random.default_rng([3, self._seed]), list(self._queries_by_row)
        rng.permutation(rows)  # The first permutation is the sample that estimates the passage count.
        pending: list[tuple[Passage, np.ndarray]] = []
        while True:
            for buffer_rows in np.array_split(rng.permutation(rows), -(-len(rows) // _SHUFFLE_BUFFER_ROWS)):
                passages = self._reader.read_passages(buffer_rows)
                all_targets = compute_targets(passages, self._queries_by_row, self._index)
                for index in rng.permutation(len(passages)):
                    pending.append((passages[index], all_targets[index]))
                    if len(pending) == _BATCH_SIZE:
                        dropout_seeds = rng.integers(2**32, size=_BATCH_SIZE)
                        yield [
                            [PassageExample(passage.pair, seed, len(targets), passage, targets)]
                            for (passage, targets), seed in zip(pending, dropout_seeds, strict=True)
                        ]
                        pending = []

    def compute_outputs(self, encoder: Encoder, inputs: PackedBatch, examples: Sequence[PassageExample]) -> Tensor:
        return _compute_word_importance(encoder, inputs, [example.passage for example in examples])

    def compute_loss(self, outputs: Tensor, micro_batch: Batch[PassageExample], batch: Batch[PassageExample]) -> Tensor:
        targets = copy_to_device(np.concatenate([example.targets for (example,) in micro_batch]), outputs.device)
        return (outputs - targets).square().sum() / sum(example.output_size for (example,) in batch)


def train_weighter(task: TermWeightTask, job_key: str, output_path: Path) -> None:
    """Train `task`, resuming an interrupted run with the same `job_key`, and save its weights to `output_path`."""
    backend = task.model.backend
    with open_cache_resume_directory("weighter", [job_key, backend.precision, backend.device.type]) as directory:
        record = run_training_loop(
            task, TrainingStateStore(directory / "training"), lambda weights: save_file(weights, output_path)
        )
    if record.diverged_at:
        raise DivergedError(f"The term weighter diverged by step {record.diverged_at:,}. Choose another --weighter.")


def predict_word_importance(encoder: Encoder, backend: Backend, passages: Sequence[Passage]) -> list[np.ndarray]:
    """Return the importance of each word of each passage."""

    def predict_batch(indices: list[int]) -> Tensor:
        batch_passages = [passages[index] for index in indices]
        return _compute_word_importance(
            encoder, PackedBatch([passage.pair for passage in batch_passages], backend.device), batch_passages
        )

    batches = backend.split_batches([len(passage.pair) for passage in passages])
    outputs, order = torch.cat(backend.map_batches(predict_batch, batches)).cpu().numpy(), np.concatenate(batches)
    passage_outputs = np.split(outputs, compute_offsets([len(passages[index].token_indices) for index in order])[1:-1])
    return [passage_outputs[index] for index in order.argsort()]


def _compute_word_importance(encoder: Encoder, inputs: PackedBatch, passages: Sequence[Passage]) -> Tensor:
    token_indices = [passage.token_indices + offset for passage, offset in zip(passages, inputs.offsets, strict=False)]
    device_indices = inputs.copy_to_device(np.concatenate(token_indices))
    hidden_states = encoder.compute_hidden_states(inputs).index_select(0, device_indices).float()
    weights = encoder.ops.weights
    return torch.addmv(weights["classifier.bias"], hidden_states, weights["classifier.weight"][0])
