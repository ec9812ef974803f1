"""Thread pools for code that releases the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lcerank.errors import InputError


def resolve_thread_count(threads: int | None = None) -> int:
    """Return `threads`, or if None this process's share of the cores within its affinity and cgroup CPU limit."""
    if threads is None:
        import joblib

        return max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)  # torchrun sets it.
    if threads < 1:
        raise InputError(f"`threads` must be at least 1; got {threads}. Omit it to use every core.")
    return threads


class _ThreadPool:
    """A pool of daemon threads. `ThreadPoolExecutor` rejects tasks after the main thread exits, even in a server."""

    def __init__(self, thread_count: int) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        for _ in range(thread_count):
            Thread(target=self._run_worker, name="lcerank", daemon=True).start()

    def submit[T, R](self, function: Callable[[T], R], item: T) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((future, partial(function, item)))
        return future

    def _run_worker(self) -> None:
        while True:
            _resolve_future(*self._tasks.get())


def _resolve_future[R](future: Future[R], function: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


_get_pool = cache(_ThreadPool)

if hasattr(os, "register_at_fork"):  # A forked child inherits the pools without their threads.
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> list[R]:
    """Apply `function` to `items` on a shared pool and return the results in order. Nested calls would deadlock.

    After an error or an interrupt, no task is still running when this returns.
    """
    pool = _get_pool(resolve_thread_count(threads))
    futures = [pool.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    except BaseException:
        wait([future for future in futures if not future.cancel()])
        raise


def prefetch_items[T, R](prepare: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `prepare(item)` for each of `items`, computing the next result while the caller uses the current one."""
    if not items:
        return
    result = prepare(items[0])
    for item in items[1:]:
        next_result: Future[R] = Future()
        Thread(target=_resolve_future, args=(next_result, partial(prepare, item)), name="lcerank-prefetch").start()
        yield result
        result = next_result.result()
    yield result
