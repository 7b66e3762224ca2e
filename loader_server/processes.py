"""Child processes that end with their parent."""

import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.shortages import Resource, Shortage
from loader_server.messages import Failure

_PR_SET_PDEATHSIG = 1


def start_child(module: str, *descriptors: int) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run a module that calls `join_parent`, and return it with our end of a socket to it.

    The child has its own process group, so Ctrl-C reaches only the parent, which ends it.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        shared = (theirs.fileno(), *descriptors)
        arguments = [module, str(os.getpid()), *map(str, shared)]
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "loader_server.child", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=shared,
                process_group=0,
            )
        except BlockingIOError:
            ours.close()
            raise Shortage(Resource.PROCESSES) from None
    return process, ours


class _WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def load_arrow() -> None:
    """Load pyarrow for a build, unless the user's code has loaded it or pandas in this process.

    Its first array would import pandas, for 40 MiB, and its own allocator keeps what is freed.
    """
    if "pyarrow" in sys.modules or "pandas" in sys.modules:
        return
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    import pyarrow

    sys.meta_path.insert(0, finder := _WithoutPandas())
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)


def describe(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.Signals(-status).name


def shortage_behind(status: int, context: str) -> Shortage | None:
    """The shortage that ended a child, if its status says so.

    The kernel ends a process with SIGKILL when its job is out of memory.
    """
    if status in list(Resource):
        return Shortage(Resource(status), f"{context}.")
    if status == -signal.SIGKILL:
        return Shortage(Resource.MEMORY, f"{context} (SIGKILL).")
    return None


def failure_to_start(status: int) -> LoaderError:
    context = "Workers end as they start"
    if shortage := shortage_behind(status, context):
        return shortage
    if shortages.memory_ulimit():  # A library that fails to allocate as it loads just crashes.
        return Shortage(Resource.MEMORY, f"{context} ({describe(status)}).")
    return Failure(f"{context} ({describe(status)}). Their errors are above.")


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(0)


def join_parent() -> tuple[socket.socket, list[int]]:
    """In a child: the socket to the parent, and the descriptors that it passed."""
    parent, channel, *descriptors = map(int, sys.argv[1:])
    die_with(parent)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Outside the terminal's foreground group, a write to it could stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # The original stays open until the exit status is set. A parent that saw the socket end
    # before that would kill us, and take its own signal for the kernel's.
    return socket.socket(fileno=os.dup(channel)), descriptors


if __name__ == "__main__":
    # PARENT ARGUMENTS...: become Python with these arguments, and end when that parent does.
    die_with(int(sys.argv[1]))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
