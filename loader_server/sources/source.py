"""What a build needs of any source of samples. Nothing above this knows what a path is."""

from collections.abc import Iterator
from typing import Protocol

from loader_client.protocol.fields import Schema
from loader_server.sources.readers import Reader
from loader_server.sources.table import Table


class Source(Protocol):
    @property
    def schema(self) -> Schema:
        """Its fields. The first is the image."""

    @property
    def reader(self) -> Reader:
        """Gives the bytes and the version of a reference. It is plain data, and goes to workers."""

    def chunks(self) -> Iterator[Table]:
        """Its rows, in order. Labels are in the pixels of the image as it is shown."""

    def watched(self) -> dict[bytes, int]:
        """The references beside its rows' own that it has read, with the versions that they had."""
