"""Turn the references of a source's samples into bytes, in any process."""

import os
from collections.abc import Iterable

import msgspec

from loader_client.protocol import shortages
from loader_server.codecs.errors import BadImage
from loader_server.problems import Fault
from loader_server.storage import tree, watch
from loader_server.storage.roots import ELSEWHERE

# This starts a reference to pixels from Python. Their offset, size and checksum follow.
SPOOLED = b"spool:"


class Files(msgspec.Struct, frozen=True):
    """A reference is a key of `carried`, a part of the `spool` file, or else a path or a URL.

    `carried` has the files that a shard holds, or those that were read for a worker which cannot
    simply open them. A file that could not be read has its fault there.
    """

    carried: dict[bytes, bytes | Fault] = {}
    spool: bytes = b""

    def read(self, reference: bytes) -> bytes:
        """Return the file's bytes, or raise BadImage if the fault is that of this reference."""
        if isinstance(content := self.fetch(reference), bytes):
            return content
        raise BadImage(*content)

    def fetch(self, reference: bytes) -> bytes | Fault:
        if reference in self.carried:
            return self.carried[reference]
        if reference.startswith(SPOOLED):
            offset, size, _ = map(int, reference.removeprefix(SPOOLED).split())
            with open(self.spool, "rb") as file:
                return os.pread(file.fileno(), size, offset)
        if (path := os.fsdecode(reference)) == ELSEWHERE:
            return "another host", "is on another host than --root. Download it."
        try:
            return tree.read(path)
        except tree.FileTooLarge:
            return "too large", "is past the limit of 2 GiB for a file. Shrink it."
        except (FileNotFoundError, ValueError):
            return "missing file", "does not exist. Correct the path."
        except OSError as error:
            if shortage := shortages.stated_by(error):
                raise shortage from None
            return "unreadable file", f"cannot be read: {error.strerror}."

    def version(self, reference: bytes) -> int:
        """Return a number that changes with the bytes, or `COVERED` if another file's does."""
        if not reference or reference in self.carried or reference.startswith(SPOOLED):
            return watch.COVERED
        return watch.stamp(os.fsdecode(reference))

    def far(self, references: Iterable[bytes]) -> list[bytes]:
        """Return those that a worker on this machine cannot read as cheaply as we can."""
        return [x for x in references if x in self.carried or not tree.is_here(os.fsdecode(x))]
