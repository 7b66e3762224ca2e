"""One file or folder to read, with all that the flags say of it."""

from dataclasses import dataclass, field, replace

from loader_client.protocol.errors import LoaderError, printable
from loader_server.sources.assumptions import Assumptions
from loader_server.sources.roles.overrides import NO_OVERRIDES, Overrides
from loader_server.sources.roots import Root
from loader_server.sources.watch import Watch


@dataclass(frozen=True)
class Request:
    """`wanted` is `--format`. A file `is_joined` unless it is the first `--list`."""

    file: str
    root: Root
    watch: Watch
    wanted: str | None = None
    overrides: Overrides = NO_OVERRIDES
    assumed: Assumptions = field(default_factory=Assumptions)
    is_joined: bool = False

    def allows(self, *formats: str) -> bool:
        return self.wanted is None or self.wanted in formats

    def for_joined(self, file: str) -> "Request":
        return replace(self, file=file, wanted=None, is_joined=True)

    def wrong_format(self) -> LoaderError:
        return LoaderError(
            f"{printable(self.file)} cannot be read as --format {self.wanted}. Leave it out."
        )
