"""How a dataset's helper or a Ray replica starts a server: with its options as JSON."""

import sys
from dataclasses import dataclass

from loader_server import plain_json
from loader_server.service.options import ServeOptions

# The exit status of a server that found its name taken.
RUNS_ALREADY = 3


@dataclass(frozen=True)
class ForClients:
    """The name that clients know the server by, and the version of the store that they read."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Launch:
    """A server `for_clients` ends when they have left. Any other is as if started by hand."""

    options: ServeOptions
    for_clients: ForClients | None = None

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "loader_server.cli.launched", plain_json.dumps(self)]
