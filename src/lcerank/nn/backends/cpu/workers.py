"""Worker threads on which torch is single-threaded."""

import threading
from collections.abc import Callable, Iterable

import torch

from lcerank.parallel import map_parallel

_thread_count_lock = threading.Lock()


def map_on_workers[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Like `map_parallel`, but never enters torch's thread pool, which ignores `threads` and hangs after a fork."""

    def call_single_threaded(item: T) -> R:
        _disable_intra_op_parallelism()
        return function(item)

    torch.get_num_threads()  # Initialises the caller's thread-local count before a worker changes the default.
    return map_parallel(call_single_threaded, items, threads)


def _disable_intra_op_parallelism() -> None:
    with _thread_count_lock:
        default_count = torch.get_num_threads()
        if default_count != 1:
            # This sets the calling thread's count and the default for new threads. Another thread restores the default.
            torch.set_num_threads(1)
            restore_thread = threading.Thread(target=torch.set_num_threads, args=(default_count,))
            restore_thread.start()
            restore_thread.join()
