"""Initializes the process group under `torchrun`, and propagates one process's failure to all."""

import itertools
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from lcerank import progress
from lcerank.distributed.collectives import ProcessContext, get_world_size, process_context, wait_at_barrier
from lcerank.errors import LcerankError

if TYPE_CHECKING:
    from torch.distributed import Store

_COLLECTIVE_TIMEOUT = timedelta(hours=24)  # One process may build an index while the others wait.
_FAILURE_KEY = "failure"
_POLL_SECONDS = 0.2
_SHUTDOWN_TIMEOUT_SECONDS = 20  # torchrun sends SIGKILL after 30.
_group_ids = itertools.count()


def get_launcher_rank() -> int | None:
    """Return the rank that `torchrun` assigned, or None if it did not start several processes."""
    if {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1":
        return int(os.environ["RANK"])
    return None


@contextmanager
def together() -> Iterator[None]:
    """Under `torchrun`, the processes share the work in this block. Otherwise it does nothing."""
    if get_launcher_rank() is None or get_world_size() > 1:
        yield
        return
    import torch.distributed

    store, rank, world_size = _initialize_process_group()
    was_quiet, progress.quiet = progress.quiet, progress.quiet or rank > 0
    try:
        with (
            _propagate_failures(store, rank),
            tempfile.TemporaryDirectory(prefix="lcerank-") as scratch_directory,
            process_context.set(ProcessContext(rank, world_size, Path(scratch_directory).resolve() if rank else None)),
        ):
            progress.log_message(f"Sharing the work among {world_size} processes.")
            yield
            wait_at_barrier("finished")
    finally:
        progress.quiet = was_quiet
    torch.distributed.destroy_process_group()


def _initialize_process_group() -> tuple[Store, int, int]:
    import torch.distributed

    backend = "gloo"
    if torch.cuda.is_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    try:
        store, rank, world_size = next(torch.distributed.rendezvous("env://"))
        # torchrun's store outlives a restart of its processes, and still holds their failure.
        key_prefix = f"lcerank/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_group_ids)}"
        store = torch.distributed.PrefixStore(key_prefix, store)
        torch.distributed.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=_COLLECTIVE_TIMEOUT
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise LcerankError(
            f"The processes cannot reach each other. Check torchrun's address and GLOO_SOCKET_IFNAME. ({cause})"
        ) from error
    # The failure monitor needs a separate connection, which NCCL cannot block.
    return store.clone(), rank, world_size


@contextmanager
def _propagate_failures(store: Store, rank: int) -> Iterator[None]:
    """Publish the first failure of any process in `store`, and raise it in every other process."""
    block_exited, failures = threading.Event(), list[str]()
    monitor = threading.Thread(target=_monitor_failures, args=(store, block_exited, failures), name="lcerank-monitor")
    previous_handler = signal.signal(signal.SIGTERM, _raise_keyboard_interrupt)
    monitor.start()
    try:
        yield
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The process is already exiting.
        block_exited.set()
        local_failure = f"Process {rank} stopped: {str(error) or type(error).__name__}"
        with suppress(RuntimeError):  # The store's host may have exited.
            failures.append(store.compare_set(_FAILURE_KEY, "", local_failure).decode())
        if failures and failures[0] != local_failure:
            raise LcerankError(failures[0]) from error
        time.sleep(3 * _POLL_SECONDS)  # The others must poll the store before this exit closes it.
        raise
    else:
        signal.signal(signal.SIGTERM, previous_handler)
    finally:
        block_exited.set()
        monitor.join()


def _monitor_failures(store: Store, block_exited: threading.Event, failures: list[str]) -> None:
    with suppress(RuntimeError):
        while not failures and not block_exited.wait(_POLL_SECONDS):
            if store.check([_FAILURE_KEY]):
                failures.append(store.get(_FAILURE_KEY).decode())
    if failures and not block_exited.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        if not block_exited.wait(_SHUTDOWN_TIMEOUT_SECONDS):  # Signals do not interrupt a blocked NCCL call.
            print(f"lcerank: error: {failures[0]}", file=sys.stderr, flush=True)
            os._exit(1)


def _raise_keyboard_interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun and the monitor may both send it.
    raise KeyboardInterrupt
