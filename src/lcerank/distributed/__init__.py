"""Data-parallel execution under `torchrun`.

Inside `together()`, every process runs the same code on the same inputs, and must call the collectives in the same
order. Outside it, and on other threads, each function has its single-process behaviour and does not import torch.
"""

from lcerank.distributed.collectives import (
    add_up,
    agreed,
    all_gather_object,
    disable_collectives,
    get_rank,
    get_world_size,
    is_main_process,
    once,
    sharded,
    wait_at_barrier,
)
from lcerank.distributed.directories import mirror, own
from lcerank.distributed.process_group import get_launcher_rank, together

__all__ = [
    "add_up",
    "agreed",
    "all_gather_object",
    "disable_collectives",
    "get_launcher_rank",
    "get_rank",
    "get_world_size",
    "is_main_process",
    "mirror",
    "once",
    "own",
    "sharded",
    "together",
    "wait_at_barrier",
]
