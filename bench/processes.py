"""Run each contender in a separate process, to isolate its peak memory and thread pools."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from lcerank import progress

_instance: Any = None


def _create_instance(factory: Callable[..., Any], *arguments: Any) -> None:
    global _instance
    progress.quiet = True
    _instance = factory(*arguments)


def _call_with_instance(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_instance, *arguments)


def _get_peak_bytes(device: str) -> int:
    if device == "cuda":
        import torch

        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _create_executor() -> ProcessPoolExecutor:
    # A spawned process would start with its parent's peak memory; one from the fork server does not.
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new process."""
    with _create_executor() as executor:
        return executor.submit(function, *arguments).result()


class Worker:
    """A process that owns the instance `factory(*arguments)`. The first `call` waits for its construction."""

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._executor = _create_executor()
        self._construction = self._executor.submit(_create_instance, factory, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(instance, *arguments)`, computed in the worker process."""
        self._construction.result()
        return self._executor.submit(_call_with_instance, function, *arguments).result()

    def get_peak_megabytes(self, device: str) -> float:
        """Return the peak resident memory if `device` is cpu, or the peak allocated memory if it is cuda."""
        return self._executor.submit(_get_peak_bytes, device).result() / 1e6

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self._executor.shutdown()
