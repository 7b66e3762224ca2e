"""The entry point: run a command, and turn its end into a message and an exit status."""

import importlib
import os
import sys
from collections.abc import Sequence

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server.cli import interrupts
from loader_server.messages import Failure, say


def main(words: Sequence[str]) -> int:
    interrupts.raise_on_signals()
    # numpy would start a thread for each core, which counts against the job's limits.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        shortages.require(memory=shortages.IMPORT_BYTES)
        from loader_server.cli.flags import parse

        flags = parse(words)
        # Each command imports only what it needs, so that a server is quick to start.
        return int(importlib.import_module(f"loader_server.cli.{flags.command}").run(flags) or 0)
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


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))
