"""Start child processes that end with their parent.

Run as a module with `MODULE ARGUMENTS...`, this file is such a child. If the child runs out of a
resource, even in an import, its exit status tells the parent which one.
"""

import contextlib
import ctypes
import gc
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError
from loader_client.protocol.shortages import Resource, Shortage
from loader_server.messages import Failure

COMMAND = (sys.executable, "-P", "-m", "loader_server.processes")
_PR_SET_PDEATHSIG = 1
_BAR_FORKS = ("pyarrow", "fsspec")
_HARMLESS_THREADS: set[threading.Thread] = set()


class Child(NamedTuple):
    """A child process. `wait` reaps it, and returns its exit status."""

    pid: int
    wait: Callable[[], int]


def fork(run: Callable[[], object]) -> Child:
    """Call `run` in a copy of this process, which ends without running our exit handlers."""
    parent = os.getpid()
    print(end="", flush=True)  # Unlike `sys.stdout.flush`, this allows for a closed stdout.
    # Python would swallow an interrupt that is raised within the libraries' hooks for a fork.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        if pid := os.fork():
            return Child(pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except BlockingIOError:
        raise Shortage(Resource.PROCESSES) from None
    finally:
        if os.getpid() == parent:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        die_with(parent)
        gc.freeze()  # A collection would copy every page that the two processes share.
        run()
    except (ConnectionError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def allow_forks() -> None:
    """Say that this process runs only our code, and that a fork can do without its threads."""
    _HARMLESS_THREADS.update(threading.enumerate())
    # If our launcher ignores this signal, we inherit that, and would get no child's exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def is_safe_to_fork() -> bool:
    """Return whether a fork of this process would be as good as a fresh child.

    It would not be with further threads, with the memory of a build (pyarrow), or with cached
    connections whose descriptors the fork closes (fsspec). And under a limit on memory, a library
    that fails to allocate as it loads must crash a child, not us.
    """
    try:
        threads = len(os.listdir("/proc/self/task"))
    except OSError:
        return False
    is_plain = threads == len(_HARMLESS_THREADS) and sys.modules.keys().isdisjoint(_BAR_FORKS)
    return is_plain and not shortages.memory_ulimit()


def start_child(module: str, descriptors: tuple[int, ...], as_fork: bool) -> Child:
    """Run a module as `__main__`. Its arguments are our pid and the descriptors that it inherits.

    The child has its own process group, so Ctrl-C reaches only the parent, which ends it.
    """
    arguments = [module, str(os.getpid()), *map(str, descriptors)]
    if as_fork:
        return fork(lambda: _run_as_if_fresh(arguments, descriptors))
    try:
        process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=descriptors,
            process_group=0,
        )
    except BlockingIOError:
        raise Shortage(Resource.PROCESSES) from None
    return Child(process.pid, process.wait)


def _run_as_if_fresh(arguments: list[str], descriptors: tuple[int, ...]) -> None:
    """Give a fork the group, the descriptors and the path of a fresh child, and run its module."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)
    sys.stderr = sys.__stderr__  # The parent may have redirected it.
    os.closerange(0, 1)  # Close stdin first, as listing the others takes a free descriptor.
    # The objects that own these are never freed, since a fork does not return to its caller.
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *descriptors}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # It gets the number 0.
    if not sys.flags.safe_path:
        del sys.path[0]
    sys.modules.pop(arguments[0], None)
    _run_module(arguments)


def _run_module(arguments: list[str]) -> None:
    # Each library would start a thread for each core, which counts against the job's limits.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"
    sys.argv[:] = arguments
    gc.disable()  # It would take a sixth of the imports' time. The module turns it on again.
    try:
        shortages.require(memory=shortages.IMPORT_BYTES)
        runpy.run_module(arguments[0], run_name="__main__")
    except Exception as error:
        if shortage := shortages.behind(error):
            os._exit(shortage.lacking)
        raise


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(0)


def describe(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.Signals(-status).name


def shortage_behind(status: int, context: str) -> Shortage | None:
    """Return the shortage that ended a child, if its exit status names one."""
    if status in list(Resource):
        return Shortage(Resource(status), f"{context}.")
    if status == -signal.SIGKILL:  # That is how the kernel ends a job that is out of memory.
        return Shortage(Resource.MEMORY, f"{context} (SIGKILL).")
    return None


def failure_to_start(status: int) -> LoaderError:
    context = "Workers end as they start"
    if shortage := shortage_behind(status, context):
        return shortage
    if shortages.memory_ulimit():  # A library that fails to allocate as it loads just crashes.
        return Shortage(Resource.MEMORY, f"{context} ({describe(status)}).")
    return Failure(f"{context} ({describe(status)}). Their errors are above.")


class _WithoutPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def load_arrow() -> None:
    """Load pyarrow for a build, unless the user's code has loaded it or pandas in this process.

    Its first array would import pandas, which takes 40 MiB, and its default allocator keeps what
    is freed. Both are avoided here.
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


if __name__ == "__main__":
    _run_module(sys.argv[1:])
