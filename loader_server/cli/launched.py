"""LAUNCH: a server that a dataset or a Ray replica starts, from a `Launch` in JSON."""

import gc
import sys

from loader_server.cli import main
from loader_server.messages import say


def _serve() -> int:
    gc.disable()  # It would take a sixth of the imports' time.
    from loader_server import plain_json
    from loader_server.cli import serve
    from loader_server.service import launch, server

    gc.freeze()
    gc.enable()
    asked = plain_json.loads(sys.argv[1], launch.Launch)
    try:
        serve.run(asked.options, asked.for_clients)
    except server.RunsAlready as error:
        say(f"loader-server: {error}")
        return launch.RUNS_ALREADY
    return 0


if __name__ == "__main__":
    main.exit_after(_serve)
