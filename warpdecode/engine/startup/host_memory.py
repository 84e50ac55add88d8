"""How much of the host's memory is free, within the limit of a container, job or service."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_available(num_ranks: int) -> int:
    """A rank's part of the host's free memory, or less inside a container that has a limit."""
    available = psutil.virtual_memory().available
    own = psutil.Process().memory_info().rss * num_ranks
    for path, kinds in _cgroup_limits():
        if (limit := _text(path).strip()).isdigit():
            # The group's other processes count too, but not files that the kernel can drop.
            sizes = re.findall(rf"^(?:{kinds}) (\d+)", _text(path.with_name("memory.stat")), re.M)
            available = min(available, int(limit) - max(own, sum(map(int, sizes))))
    return available // num_ranks


def _cgroup_limits() -> Iterator[tuple[Path, str]]:
    """For this process's group and each above it: a limit's file, and the memory that counts."""
    for group in map(Path, [".", *re.findall(r":(?:memory)?:/(.+)", _text(_OWN_CGROUPS))]):
        for folder in (group, *group.parents):
            yield _CGROUPS / folder / "memory.max", "anon|shmem"
            yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes", "total_rss|total_shmem"


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
