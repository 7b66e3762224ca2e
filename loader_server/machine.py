"""The cores and the memory that this job may use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroup_folders(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """Yield our cgroup and all above it, in either version. Slurm may set limits on any."""
    yield from (root, root / controller)
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                base = root / controller if controllers else root
                yield from (base / part for part in (group, *group.parents))


def cpu_quota(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> float:
    quota = math.inf
    for folder in _cgroup_folders("cpu", membership, root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # A file that is missing, or says "max" or -1, sets no quota.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                if int(words[0]) > 0:
                    quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def usable_memory(membership: Path = _MEMBERSHIP, root: Path = _CGROUPS) -> int:
    """Return the machine's memory in bytes, or less under a cgroup's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory", membership, root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                total = min(total, int((folder / name).read_text()))
    return total


def own_cores() -> set[int]:
    has_mask = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Return the number of cores in our affinity mask, or fewer under a cgroup's quota."""
    return max(math.ceil(min(len(own_cores()), cpu_quota())), 1)


def keep_freed_memory() -> None:
    """Let glibc use an image's memory again, where it would ask the kernel for fresh pages."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 128 << 20)


def wait_for_turns() -> None:
    """Keep this thread, and what it starts later, from interrupting a busy core on waking.

    They then run after a time slice, and handle what has gathered in one go. Each wake-up finds
    the CPU's caches full of pixels, and so costs more than its work.
    """
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def bind(pids: Iterable[int], cores: set[int]) -> None:
    """Let every thread of these processes run on these cores, as far as their cpuset allows."""
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(OSError):  # It has ended.
                os.sched_setaffinity(int(thread.name), cores)
