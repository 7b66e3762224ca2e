"""The entry point: run a command, and turn its end into a message and an exit status."""

import gc
import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from loader_client.protocol import shortages, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server import processes
from loader_server.messages import Failure, say

_WORDS = "LOADER_SERVER_WORDS"
_SIGNALS: list[int] = []


def _interrupt(number: int, _: object) -> None:
    _SIGNALS.append(number)
    raise KeyboardInterrupt


def status_of(command: Callable[[], int]) -> int:
    """Run a command, report its error if it is one that we expect, and return its exit status."""
    try:
        shortages.require(memory=shortages.IMPORT_BYTES)
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, Exception) as error:
        # An interrupt inside an import or a library can arrive as an error of another type.
        if _SIGNALS:
            say("Stopped.")
            return 128 + _SIGNALS[0]
        if shortage := shortages.behind(error):
            say(f"loader-server: {shortage}")
            return 1
        if not isinstance(error, LoaderError | OSError):
            raise
        say(f"loader-server: {error if isinstance(error, LoaderError) else printable(error)}")
        return 1 if isinstance(error, Failure | OSError) else 2


def exit_after(command: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    processes.allow_forks()
    status = status_of(command)
    gc.freeze()  # Python's last collections would only delay the exit.
    sys.exit(status)


def _run_command_line() -> int:
    """Import only what the command needs, and do it here, so that a shortage is named."""
    # numpy would start a thread for each core, which counts against the job's limits.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # It would take a sixth of the imports' time.
    from loader_server.cli.flags import parse

    name, flags = parse(sys.argv[1:])
    command = importlib.import_module(f"loader_server.cli.{name}")
    gc.freeze()
    gc.enable()
    return command.run(flags) or 0


def run() -> None:
    # Every user sees a command line, so we start again with a clean one if it has a URL's secrets.
    # The real words pass through the environment, which only its owner can read.
    words = sys.argv[1:]
    if _WORDS in os.environ:
        sys.argv[1:] = json.loads(os.environ.pop(_WORDS))
    elif (shown := list(map(urls.public, words))) != words:
        command = [sys.executable, *sys.orig_argv[1 : -len(words)], *shown]
        os.execve(sys.executable, command, os.environ | {_WORDS: json.dumps(words)})
    exit_after(_run_command_line)
