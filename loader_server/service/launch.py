"""How a dataset's helper or a Ray replica starts a server: with its options as JSON."""

import os
import subprocess
from dataclasses import dataclass

from loader_server import plain_json, processes
from loader_server.service.logs import Log
from loader_server.service.options import ServeOptions

# The exit status of a server that found its name taken.
RUNS_ALREADY = 3


@dataclass(frozen=True)
class Launch:
    """All that it takes to start a server.

    Attributes:
        folder: The server's working folder, from which plugins are looked for.
        name: What its clients know it by, if it should end when they have left.
        fingerprint: The version of the store that those clients read.
        parent: The pid of the process that it should end with, if any.
    """

    options: ServeOptions
    folder: str
    name: str | None = None
    fingerprint: str | None = None
    parent: int | None = None

    def start(self, log: Log) -> "subprocess.Popen[bytes]":
        """Start the server. Its `stdout` gets the line that says that it is ready."""
        with log.pipe:
            return subprocess.Popen(
                [*processes.COMMAND, "loader_server.cli.serve", plain_json.dumps(self)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log.pipe,
                cwd=self.folder if os.path.isdir(self.folder) else "/",
                start_new_session=self.parent is None,
            )
