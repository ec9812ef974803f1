"""The host memory that this process can use."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

# By controller name, for cgroups v2 and v1: the mount directory, the limit file, and the unreclaimable memory's key.
_CGROUP_FILES = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def get_free_host_memory(root: Path = Path("/")) -> int:
    """Return this process's share of the available bytes, under the limits of its cgroup and every parent cgroup."""
    free_bytes, membership_path = psutil.virtual_memory().available, root / "proc/self/cgroup"
    for line in membership_path.read_text(encoding="utf-8").splitlines() if membership_path.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _CGROUP_FILES:
            mount, limit_file, usage_key = _CGROUP_FILES[controller]
            for level in Path(group), *Path(group).parents:
                directory = root / "sys/fs/cgroup" / mount / level.relative_to("/")
                with suppress(OSError, ValueError, KeyError):  # The level is not visible, or has no limit.
                    usage = dict(map(str.split, (directory / "memory.stat").read_text(encoding="utf-8").splitlines()))
                    limit = int((directory / limit_file).read_text(encoding="utf-8"))
                    free_bytes = min(free_bytes, limit - int(usage[usage_key]))
    return free_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun sets it.


def floor_power_of_two(value: int) -> int:
    """Round down, to at least 1, so that a small change in free memory seldom changes how a step is split."""
    return 1 << (max(value, 1).bit_length() - 1)
