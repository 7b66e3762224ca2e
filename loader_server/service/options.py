"""What data a command works on, and how a server serves it. Paths are absolute."""

import dataclasses
from dataclasses import dataclass

from loader_server import machine
from loader_server.plugins import Plugin
from loader_server.sources.spec import ListSpec
from loader_server.store.options import Options


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The data: a `source` to build from, a finished `store`, or a source and its store."""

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
