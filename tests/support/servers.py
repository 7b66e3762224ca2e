"""Real servers and commands for tests."""

import contextlib
import ctypes
import hashlib
import importlib
import io
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait

import msgspec
import numpy as np
import psutil

from loader_server.cli import flags as command_line
from loader_server.cli import main
from loader_server.cli.status import ask
from loader_server.service import registry

COMMAND = [sys.executable, "-m", "loader_server"]


def until(holds, what, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return result


def run(*flags, **options):
    return subprocess.run(
        [*COMMAND, *map(str, flags)], capture_output=True, text=True, timeout=200, **options
    )


def call(*flags):
    """Run a command in this process, which is quicker than `run`, and return the same."""

    def command():
        name, parsed = command_line.parse(list(map(str, flags)))
        return importlib.import_module(f"loader_server.cli.{name}").run(parsed) or 0

    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main.status_of(command)
    return subprocess.CompletedProcess(flags, status, out.getvalue(), err.getvalue())


def python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


@contextlib.contextmanager
def local_and_remote(store, folder):
    """Serve a store with one worker, and give its local and its TCP address."""
    local, remote = f"ipc://{folder}/s", free_address()
    with lasting("--store", store, "--workers=1", "--bind", local, "--bind", remote, "--insecure"):
        yield local, remote


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def over_tcp():
    """Return the flags that serve without keys on a free port."""
    return "--bind", free_address(), "--insecure"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_pids():
    return set(map(int, filter(str.isdecimal, os.listdir("/proc"))))


def processes_of(runtime, older=frozenset()):
    """The processes that one test started: they alone have its runtime folder."""
    found = []
    for pid in all_pids() - older - {os.getpid()}:
        with contextlib.suppress(psutil.Error, OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if f"XDG_RUNTIME_DIR={runtime}".encode() in file.read().split(b"\0"):
                found.append(psutil.Process(pid))
    return found


def started_by_clients():
    return [entry for entry in registry.serving() if entry.for_clients]


def stop_started_by_clients():
    for entry in started_by_clients():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(entry.pid).terminate()


def digest(batch):
    import torch  # The process that only hands out the tests does without it.

    hashed = hashlib.sha256()
    for key in sorted(batch):
        if isinstance(batch[key], list):
            hashed.update(repr(batch[key]).encode())
        else:
            hashed.update(batch[key].cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()


def numbers(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def digests(dataset, epochs=1):
    return [digest(batch) for _ in range(epochs) for batch in dataset]


class Server:
    def __init__(self, *flags, command=COMMAND, **options):
        self.command, self._options = [*command, *map(str, flags)], options
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self.command,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
            **self._options,
        )
        with self.process.stdout:
            is_up = wait([self.process.stdout], 200)
            line = self.process.stdout.readline() if is_up else ""
        if not line.startswith("ready "):
            self.kill()
            raise AssertionError(self.log())
        self.address = line.removeprefix("ready ").strip()

    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def status(self):
        return msgspec.to_builtins(ask(self.address))

    def workers(self):
        until(lambda: all(each["ready"] for each in self.status()["workers"]), "the workers")
        return [each["pid"] for each in self.status()["workers"]]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.kill()
            self._log.close()


@contextlib.contextmanager
def lasting(*flags):
    """A server that outlasts a test, and so has a runtime folder of its own."""
    with (
        tempfile.TemporaryDirectory(prefix="ls-", dir="/tmp") as runtime,
        Server(*flags, env=os.environ | {"XDG_RUNTIME_DIR": runtime}) as server,
    ):
        yield server


def torchrun(*arguments):
    """Two ranks on loopback. Returns what they printed."""
    port = free_address().rpartition(":")[2]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=settings, timeout=250
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def slots_held(datasets):
    """The slots of these local datasets that take memory, as the kernel counts their pages."""
    held = 0
    for ds in datasets:
        (link,) = ds._session.fetcher.connection.links
        slots = link.slots
        pages = np.zeros(len(slots.memory) // mmap.PAGESIZE, np.uint8)
        start = np.frombuffer(slots.memory, np.uint8).ctypes
        assert not ctypes.CDLL(None).mincore(
            start, ctypes.c_size_t(len(slots.memory)), pages.ctypes
        )
        held += int((pages & 1).reshape(slots.count, -1).any(axis=1).sum())
    return held
