"""Collective operations, and the context that says which processes take part."""

from __future__ import annotations  # `inspect.signature` must not evaluate the names under TYPE_CHECKING.

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lcerank.errors import InputError, LcerankError

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor


@dataclass(frozen=True)
class ProcessContext:
    rank: int = 0
    world_size: int = 1
    scratch_directory: Path | None = None  # Receives the outputs of every process but the main one.


_SINGLE_PROCESS = ProcessContext()
process_context = ContextVar("process_context", default=_SINGLE_PROCESS)


def disable_collectives() -> Token[ProcessContext]:
    """Return a context manager for a block that not all processes enter. Inside it the world size is 1."""
    return process_context.set(_SINGLE_PROCESS)


def get_rank() -> int:
    return process_context.get().rank


def get_world_size() -> int:
    return process_context.get().world_size


def is_main_process() -> bool:
    """Return whether this is the process that writes the user's outputs."""
    return get_rank() == 0


def all_gather_object[T](value: T, tag: object = None) -> list[T]:
    """Return each process's `value`, by rank. Raises `InputError` if `tag` differs between the processes."""
    if get_world_size() == 1:
        return [value]
    messages: list[Any] = [None] * get_world_size()
    with _translate_network_errors() as torch_distributed:
        torch_distributed.all_gather_object(messages, (tag, value))
    tags, values = zip(*messages, strict=True)
    if mismatched_ranks := [rank for rank, received_tag in enumerate(tags) if received_tag != tags[0]]:
        raise InputError(
            f"Processes 0 and {mismatched_ranks[0]} are not doing the same work. "
            "Use the same command, files, model and lcerank version on every machine."
        )
    return list(values)


def wait_at_barrier(tag: object) -> None:
    """Block until every process has called this function with an equal `tag`."""
    all_gather_object(None, tag)


def agreed[T](value: T) -> T:
    """Broadcast the main process's `value`. Use it for control-flow inputs that vary by process, such as a time."""
    if get_world_size() == 1:
        return value
    wait_at_barrier("agreed")
    objects = [value]
    with _translate_network_errors() as torch_distributed:
        torch_distributed.broadcast_object_list(objects, src=0)
    return objects[0]


def once[T](work: Callable[[], T]) -> T:
    """Call `work` in the main process only, and broadcast its result."""
    result: Any = None
    if is_main_process():
        with disable_collectives():
            result = work()
    return agreed(result)


def sharded(count: int, work: Callable[[slice], ndarray]) -> ndarray:
    """Call `work` on this process's slice of `count` items, and return all processes' results, concatenated by rank."""
    if get_world_size() == 1 or count == 0:
        return work(slice(0, count))
    import numpy as np

    start, stop = (count * rank // get_world_size() for rank in (get_rank(), get_rank() + 1))
    with disable_collectives():
        local_result = work(slice(start, stop)) if start < stop else None
    results = all_gather_object(local_result, ("sharded", count))
    return np.concatenate([result for result in results if result is not None])


def add_up(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the processes in place (all-reduce), and return it."""
    if get_world_size() > 1:
        with _translate_network_errors() as torch_distributed:
            torch_distributed.all_reduce(tensor)
    return tensor


@contextmanager
def _translate_network_errors() -> Iterator[Any]:
    """Yield `torch.distributed`, and convert its `RuntimeError` to `LcerankError`."""
    import torch.distributed

    try:
        yield torch.distributed
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise LcerankError(f"Another process has exited or is unreachable. Run the command again. ({cause})") from error
