"""Child processes that end with their parent, and how many of them this machine can run."""

import contextlib
import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def usable_cores() -> int:
    """The cores of our affinity mask, or fewer under a cgroup's quota."""
    has_mask = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return max(
        math.ceil(min(cores, cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")))), 1
    )


def cpu_quota(membership: Path, root: Path) -> float:
    folders = [root, root / "cpu"]
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            folders += [
                base / part for base in (root, root / "cpu") for part in (own, *own.parents)
            ]
    quota = math.inf
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # A file that is missing, or says "max" or -1, sets no quota.
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                if int(words[0]) > 0:
                    quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def start_child(module: str, *descriptors: int) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run a module that calls `join_parent`, and return it with our end of a socket to it.

    The child has its own process group, so Ctrl-C reaches only the parent, which ends it.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        shared = (theirs.fileno(), *descriptors)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(os.getpid()), *map(str, shared)],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=shared,
            process_group=0,
            env=os.environ | _ONE_THREAD,
        )
    return process, ours


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(0)


def join_parent() -> tuple[socket.socket, list[int]]:
    """In a child: the socket to the parent, and the descriptors that it passed."""
    parent, channel, *descriptors = map(int, sys.argv[1:])
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Outside the terminal's foreground group, a write to it could stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    return socket.socket(fileno=channel), descriptors


if __name__ == "__main__":
    # PARENT ARGUMENTS...: become Python with these arguments, and end when that parent does.
    die_with(int(sys.argv[1]))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
