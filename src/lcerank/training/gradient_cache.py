"""The gradient of a step's loss, accumulated over micro-batches, workers and processes.

A loss combines outputs from several workers and processes, so the autograd graph is detached at the outputs. That also
permits gradient caching (Gao et al., 2021) for a group whose activations exceed the memory: they are discarded, and
recomputed with the same dropout once the gradient of the outputs is known.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lcerank import distributed
from lcerank.data.ragged import compute_offsets, concatenate_ranges
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch, partition_by_cost
from lcerank.training.replicas import ModelReplicas
from lcerank.training.task import Batch, TrainingExample, TrainingTask

type _Chunk = list[list[int]]  # Example indices that run concurrently: one list per worker.


def accumulate_gradients[E: TrainingExample](task: TrainingTask[E], batch: Batch[E]) -> Tensor:
    """Add the gradient of the loss of `batch` to `task.model`, and return the loss, still on the device."""
    micro_batches = _split_batch(batch, task.model.micro_batch_tokens * distributed.get_world_size())
    return torch.stack([_backpropagate_micro_batch(task, micro_batch, batch) for micro_batch in micro_batches]).sum()


def _split_batch[E: TrainingExample](batch: Batch[E], max_tokens: int) -> Iterator[Batch[E]]:
    """Yield micro-batches of whole groups. Only a single group can exceed `max_tokens`."""
    start, token_count = 0, 0
    for index, group in enumerate(batch):
        group_tokens = sum(len(example.pair) for example in group)
        if index > start and token_count + group_tokens > max_tokens:
            yield batch[start:index]
            start, token_count = index, 0
        token_count += group_tokens
    yield batch[start:]


def _backpropagate_micro_batch[E: TrainingExample](
    task: TrainingTask[E], micro_batch: Batch[E], batch: Batch[E]
) -> Tensor:
    model, backend = task.model, task.model.backend
    examples = [example for group in micro_batch for example in group]
    lengths = [len(example.pair) for example in examples]
    output_sizes = np.array([example.output_size for example in examples])
    output_offsets = compute_offsets(output_sizes)

    def run_worker(worker_index: int, indices: list[int]) -> Tensor:
        selected = [examples[index] for index in indices]
        seeds = None if selected[0].dropout_seed is None else np.array([example.dropout_seed for example in selected])
        inputs = PackedBatch([example.pair for example in selected], backend.device, seeds)
        return task.compute_outputs(model.encoders[worker_index], inputs, selected).flatten()

    def run_forward(chunk: _Chunk) -> list[Tensor]:
        return backend.map_batches(lambda item: run_worker(*item), enumerate(chunk))

    def get_output_indices(chunk: _Chunk) -> Tensor:
        indices = np.concatenate(chunk)
        return copy_to_device(concatenate_ranges(output_offsets[indices], output_sizes[indices]), backend.device)

    chunks = _assign_chunks(model, lengths)
    chunk_tokens = [sum(lengths[index] for indices in chunk for index in indices) for chunk in chunks]
    retained_outputs: list[list[Tensor]] = []  # With their graphs, for as many of the last chunks as fit in memory.
    outputs = torch.zeros(output_offsets[-1], dtype=torch.float32, device=backend.device)
    for chunk_index, chunk in enumerate(chunks):
        retained_outputs.append(run_forward(chunk))
        outputs[get_output_indices(chunk)] = torch.cat([output.detach() for output in retained_outputs[-1]])
        if chunk is not chunks[-1] and sum(chunk_tokens[chunk_index:]) > model.max_activation_tokens:
            retained_outputs.clear()
    with torch.enable_grad():
        loss = task.compute_loss(distributed.add_up(outputs).requires_grad_(), micro_batch, batch)
        (output_gradients,) = torch.autograd.grad(model.optimizer.scale_loss(loss), outputs)
    for chunk in reversed(chunks):
        chunk_outputs = retained_outputs.pop() if retained_outputs else run_forward(chunk)
        gradients = output_gradients[get_output_indices(chunk)].split([len(output) for output in chunk_outputs])
        backend.map_batches(lambda item: item[0].backward(item[1]), zip(chunk_outputs, gradients, strict=True))
    return loss.detach()


def _assign_chunks(model: ModelReplicas, lengths: Sequence[int]) -> list[_Chunk]:
    """Return this process's indices into `lengths`, as chunks that each fit in memory. There may be none."""
    shards = partition_by_cost(lengths, distributed.get_world_size())
    shard = shards[distributed.get_rank()] if distributed.get_rank() < len(shards) else []
    token_count, worker_count = sum(lengths) // distributed.get_world_size(), len(model.encoders)
    partition_count = worker_count
    if token_count > model.max_activation_tokens:
        partition_count *= -(-token_count // model.micro_batch_tokens)
        worker_count = min(
            worker_count, max(model.max_activation_tokens // max(lengths), 1)
        )  # Limit activation memory.
    partitions = [
        [shard[i] for i in partition] for partition in partition_by_cost([lengths[i] for i in shard], partition_count)
    ]
    return [partitions[start : start + worker_count] for start in range(0, len(partitions), worker_count)]
