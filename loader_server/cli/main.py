"""The entry point: run a command, and turn its end into a message and an exit status."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from loader_client.errors import LoaderError, printable
from loader_server.messages import Failure, say


def main(words: Sequence[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        from loader_server.cli.flags import parse

        flags = parse(words)
        # Each command imports only what it needs, so that a server is quick to start.
        return int(importlib.import_module(f"loader_server.cli.{flags.command}").run(flags) or 0)
    except KeyboardInterrupt:
        say("Stopped.")
        return 0
    except LoaderError as error:
        say(f"loader-server: {error}")
        return 1 if isinstance(error, Failure) else 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        say(f"loader-server: {printable(error) or 'out of memory'}")
        return 1


def run() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))
