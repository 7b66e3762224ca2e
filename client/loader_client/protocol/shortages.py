"""Tell when a process has run out of memory, descriptors or processes, and say what to do.

Libraries report these as errors of any type, or abort. Left alone, they would be blamed on
whatever was in hand: an image, the disk, an address. Only the standard library is imported here.
"""

import contextlib
import enum
import errno
import mmap
import os
import resource
import threading

from loader_client.protocol.errors import LoaderError, printable

# Room for numpy, whose BLAS ends the process if its first allocation fails.
IMPORT_BYTES = 256 << 20
# More than the largest library that we load.
_LIBRARY_BYTES = 256 << 20
_STACK_BYTES = 16 << 20


class Resource(enum.IntEnum):
    """What a process can run out of. Each value is the exit status of a child that did."""

    MEMORY = 80
    FILES = 81
    PROCESSES = 82


_BY_ERRNO = {
    errno.ENOMEM: Resource.MEMORY,
    errno.EMFILE: Resource.FILES,
    errno.ENFILE: Resource.FILES,
}


class Shortage(LoaderError):
    """The input was good, and the machine or the job's limits are too small for it."""

    def __init__(self, lacking: Resource, context: str = "") -> None:
        super().__init__(lacking, context)
        self.lacking, self._text = lacking, f"{context} {advice(lacking)}".strip()

    def __str__(self) -> str:
        return self._text


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    return None if soft == resource.RLIM_INFINITY else soft


def memory_ulimit() -> str | None:
    """Return the limit on this process's memory as a shell would set it, if there is one."""
    for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if (limit := _limit(kind)) is not None:
            return f"`ulimit {flag}` is {limit >> 10} ({limit >> 20} MiB)"
    return None


def advice(lacking: Resource) -> str:
    if lacking == Resource.FILES:
        return (
            f"Too many open files: `ulimit -n` is {_limit(resource.RLIMIT_NOFILE)}. Raise it to "
            "4096 or more."
        )
    if lacking == Resource.PROCESSES:
        return (
            "No more processes or threads can be started: `ulimit -u` is "
            f"{_limit(resource.RLIMIT_NPROC) or 'unlimited'}. Raise it or the job's limit of "
            "tasks, or pass fewer --workers."
        )
    if ulimit := memory_ulimit():
        return (
            f"Out of memory: {ulimit}. Raise it: each process maps its libraries (1 GiB), the "
            "whole store, and its batches."
        )
    return "Out of memory. Give the job more memory, or use fewer --workers or smaller batches."


def has_memory(size: int) -> bool:
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True


def _has_files(count: int) -> bool:
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(count):
                stack.enter_context(open(os.devnull, "rb", 0))
        except OSError as error:
            return error.errno not in _BY_ERRNO
    return True


def _has_threads(count: int) -> bool:
    done, started = threading.Event(), []
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(count):
                (thread := threading.Thread(target=done.wait, daemon=True)).start()
                started.append(thread)
    finally:
        done.set()
    for thread in started:
        thread.join()
    return len(started) == count


def _probe(memory: int, files: int, threads: int) -> Resource | None:
    memory += threads * _STACK_BYTES
    if memory and not has_memory(memory):
        return Resource.MEMORY
    if not _has_files(files):
        return Resource.FILES
    return None if _has_threads(threads) else Resource.PROCESSES


def require(memory: int = 0, files: int = 0, threads: int = 0, context: str = "") -> None:
    """Raise a `Shortage` unless this much is left, since a library would abort for lack of it."""
    if lacking := _probe(memory, files, threads):
        raise Shortage(lacking, context)


def stated_by(error: BaseException | None) -> Shortage | None:
    """Return the shortage that this error or one behind it names, by its type or its number."""
    while error is not None and not isinstance(error, Shortage):
        if isinstance(error, MemoryError):
            return Shortage(Resource.MEMORY)
        if lacking := _BY_ERRNO.get(getattr(error, "errno", 0)):
            return Shortage(lacking)
        error = error.__context__
    return error


def behind(error: BaseException) -> Shortage | None:
    """Return the shortage that an error states, or that a probe finds after an unexpected one."""
    if (stated := stated_by(error)) or isinstance(error, LoaderError):
        return stated
    lacking = _probe(_LIBRARY_BYTES, files=8, threads=2)
    context = f"{type(error).__name__}: {printable(error, 200)}."
    return None if lacking is None else Shortage(lacking, context)


def of_status(status: int) -> Shortage | None:
    """Return the shortage that a child's exit status stands for, if any."""
    return Shortage(Resource(status)) if status in list(Resource) else None
