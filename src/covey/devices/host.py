"""The host's memory. psutil sees the whole machine, but a container or a Slurm job is killed at its own limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, of which version 2 names none: the limit's file, and the counters of what cannot be reclaimed.
_LAYOUTS = {"": ("memory.max", ("anon", "shmem")), "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem"))}


class _Quota(NamedTuple):
    limit: int
    used: int  # by all the group's processes


def total() -> int:
    return min([psutil.virtual_memory().total, *(quota.limit for quota in _quotas())])


def available() -> int:
    return min([psutil.virtual_memory().available, *(max(0, quota.limit - quota.used) for quota in _quotas())])


def _quotas() -> Iterator[_Quota]:
    for controller, folder in _groups():
        file, counters = _LAYOUTS[controller]
        with suppress(OSError, ValueError):  # a container does not see this group, or its limit is "max"
            yield _Quota(int((folder / file).read_text()), _used(folder, counters))


def _groups() -> Iterator[tuple[str, Path]]:
    """This process's, and those above them: Slurm puts the limit on the job, and the process in one of its tasks."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _LAYOUTS:
                own = PurePosixPath(path.lstrip("/"))
                yield from ((controller, CONTROL_GROUPS / controller / group) for group in (own, *own.parents))


def _used(folder: Path, counters: tuple[str, ...]) -> int:
    try:
        lines = (folder / "memory.stat").read_text().splitlines()
    except OSError:  # a sandbox may give only the limit
        return psutil.Process().memory_info().rss
    return sum(int(value) for name, value in map(str.split, lines) if name in counters)
