"""What data a command works on, how a server serves it, and how to start one that does."""

import dataclasses
import os
import subprocess
from dataclasses import dataclass

from loader_server import machine, plain_json, processes
from loader_server.plugins import Plugin
from loader_server.service.logs import Log
from loader_server.sources.spec import ListSpec
from loader_server.store.options import Options

# The exit status of a server that found its name taken.
RUNS_ALREADY = 3


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """A `source` to build from, a finished `store`, or both. Paths are absolute."""

    source: ListSpec | None = None
    options: Options = Options()
    store: str | None = None
    strict: bool = False
    workers: int | None = None

    @property
    def path(self) -> str:
        """What the user knows the data by: its first list, or else its store."""
        return self.source.lists[0] if self.source else self.store or ""

    @property
    def worker_count(self) -> int:
        return self.workers or machine.usable_cores()

    @property
    def scheme_override(self) -> str | None:
        """The landmark scheme that takes the place of a finished store's own."""
        return None if self.source else self.options.landmark_scheme

    def once_built(self, store: str) -> "DataOptions":
        """Return the options that still matter once the data is in this store."""
        options = Options(landmark_scheme=self.scheme_override)
        return DataOptions(options=options, store=store, workers=self.workers)


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The flags of the same names. `plugins` are modules or files, as the user wrote them."""

    data: DataOptions
    plugins: tuple[str, ...] = ()
    binds: tuple[str, ...] = ()
    keys: str | None = None
    metrics: str | None = None
    hang_timeout: float = 30.0
    cache_bytes: int | None = None

    def with_plugin_files(self, found: list[Plugin]) -> "ServeOptions":
        """Return the options in a form that means the same in any working folder."""
        return dataclasses.replace(self, plugins=tuple(plugin.file for plugin in found))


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
