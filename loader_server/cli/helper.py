"""Run a command for a client, which sends it one line of JSON and gets lines of JSON back.

The request may hold a URL's secrets, so it comes on standard input, which no other user sees.
"""

import gc
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from loader_client.protocol import shortages
from loader_client.protocol.errors import LoaderError, printable
from loader_server import plain_json

_Given = TypeVar("_Given")
Tell = Callable[[object], None]
_HEARTBEAT_SECONDS = 0.5


def run(kind: type[_Given], work: Callable[[_Given, Tell], None]) -> None:
    """Run `work` on the request, give signs of life, and end at once if the client has gone."""
    gc.freeze()
    gc.enable()
    if not (request := sys.stdin.readline()).endswith("\n"):
        os._exit(0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    out, lock = os.fdopen(os.dup(1), "w"), threading.Lock()
    os.dup2(2, 1)

    def tell(line: object) -> None:
        with lock:
            try:
                print(plain_json.dumps(line), file=out, flush=True)
            except BrokenPipeError:
                os._exit(0)

    def watch() -> None:
        while not select.select([0], [], [], _HEARTBEAT_SECONDS)[0]:
            # A client that pauses reads nothing, and must not block us.
            if select.select([], [out], [], 0)[1]:
                tell({})
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    try:
        work(plain_json.loads(request, kind), tell)
    except Exception as error:
        if known := shortages.behind(error) or isinstance(error, LoaderError) and error:
            tell({"error": str(known)})
        elif isinstance(error, OSError):
            tell({"error": f"loader-server failed: {printable(error)}"})
        else:
            raise
    os._exit(0)
