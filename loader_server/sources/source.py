"""What a build needs of a source whose labels are read whole. `shards` has the others."""

import os
from dataclasses import dataclass

from loader_client.protocol.fields import Schema
from loader_server.sources.readers import Files, Reader
from loader_server.sources.table import Table
from loader_server.sources.watch import Watch
from loader_server.storage import objects, tree


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        table: Its rows, in order. Labels are in the pixels of the image as it is shown.
        schema: Its fields. The first is the image.
        reader: Gives the bytes and the version of a reference. It is plain data, for workers.
    """

    table: Table
    schema: Schema
    watch: Watch
    reader: Reader = Files()

    def watched(self) -> dict[bytes, int]:
        """The references beside its rows' own that it has read, with the versions that they had."""
        archives = tree.archives_in_use().items()
        return {os.fsencode(path): seen.version for path, seen in archives} | self.watch.versions()

    def confirm(self) -> None:
        """Once all is read. Raises if the bytes may be a mix of two versions."""
        for path, seen in tree.archives_in_use().items():
            objects.check_unchanged(path, seen)
