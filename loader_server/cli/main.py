"""The entry point: run a command, and turn its end into a message and an exit status."""

import importlib
import io
import json
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from loader_client.protocol import shortages, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server.cli import interrupts
from loader_server.messages import Failure, say

_WORDS = "LOADER_SERVER_WORDS"


def _status_of(command: Callable[[], int]) -> int:
    interrupts.raise_on_signals()
    # numpy would start a thread for each core, which counts against the job's limits.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        shortages.require(memory=shortages.IMPORT_BYTES)
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, Exception) as error:
        # An interrupt inside an import or a library can arrive as an error of another type.
        if interrupts.received:
            say("Stopped.")
            return 128 + interrupts.received[0]
        if shortage := shortages.behind(error):
            say(f"loader-server: {shortage}")
            return 1
        if not isinstance(error, LoaderError | OSError):
            raise
        say(f"loader-server: {error if isinstance(error, LoaderError) else printable(error)}")
        return 1 if isinstance(error, Failure | OSError) else 2


def exit_after(command: Callable[[], int]) -> NoReturn:
    """The command imports its libraries itself, so that a shortage in an import is named too."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(_status_of(command))


def _run_command_line() -> int:
    from loader_server.cli.flags import parse

    name, options = parse(sys.argv[1:])
    # Each command imports only what it needs, so that a server is quick to start.
    return int(importlib.import_module(f"loader_server.cli.{name}").run(options) or 0)


def _hide_secrets() -> None:
    """Every user sees a command line, so start again with a clean one if it has a URL's secrets.

    The words pass through the environment, which only its owner can read.
    """
    words = sys.argv[1:]
    if _WORDS in os.environ:
        sys.argv[1:] = json.loads(os.environ.pop(_WORDS))
    elif (shown := list(map(urls.public, words))) != words:
        command = [sys.executable, *sys.orig_argv[1 : -len(words)], *shown]
        os.execve(sys.executable, command, os.environ | {_WORDS: json.dumps(words)})


def run() -> None:
    _hide_secrets()
    exit_after(_run_command_line)
