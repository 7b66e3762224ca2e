"""The table of readers: what turns a source's references into bytes, in any process."""

import os

import msgspec

from loader_client.protocol import shortages
from loader_server.codecs.errors import BadImage
from loader_server.sources import watch
from loader_server.sources.roots import ELSEWHERE
from loader_server.storage import tree

TOO_LARGE = "too large", "is past the limit of 2 GiB for a file. Shrink it."


class Files(msgspec.Struct, frozen=True, tag=True):
    """A reference is an absolute path or a URL, which may lead into an archive."""

    def read(self, reference: bytes) -> bytes:
        """Raises BadImage if the fault is that of this reference."""
        if (path := os.fsdecode(reference)) == ELSEWHERE:
            raise BadImage("another host", "is on another host than --root. Download it.")
        try:
            return tree.read(path)
        except tree.TooLarge:
            raise BadImage(*TOO_LARGE) from None
        except (FileNotFoundError, ValueError):
            raise BadImage("missing file", "does not exist. Correct the path.") from None
        except OSError as error:
            unreadable = BadImage("unreadable file", f"cannot be read: {error.strerror}.")
            raise shortages.stated_by(error) or unreadable from None

    def version(self, reference: bytes) -> int:
        """A 64-bit number that changes with the bytes. 0 if there are none.

        `watch.COVERED` says that another reference, which the source watches, changes with them.
        """
        return watch.stamp(os.fsdecode(reference))

    def is_near(self, reference: bytes) -> bool:
        """Whether a worker on this machine reads it as cheaply as we do."""
        return tree.is_here(os.fsdecode(reference))


class Spool(Files, frozen=True, tag=True):
    """A reference is an absolute path, or `offset size checksum` of a part of the file `path`."""

    path: bytes

    def read(self, reference: bytes) -> bytes:
        if reference.startswith(b"/"):
            return super().read(reference)
        offset, size, _ = map(int, reference.split())
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def version(self, reference: bytes) -> int:
        is_path = reference.startswith(b"/")
        return super().version(reference) if is_path else int(reference.split()[2])


class Carried(msgspec.Struct, frozen=True, tag=True):
    """Bytes that come with a job, for a worker on another machine, or the faults in their place."""

    files: dict[bytes, bytes]
    faults: dict[bytes, tuple[str, str]]

    def read(self, reference: bytes) -> bytes:
        if reference in self.faults:
            raise BadImage(*self.faults[reference])
        return self.files[reference]

    def version(self, reference: bytes) -> int:
        return watch.COVERED

    def is_near(self, reference: bytes) -> bool:
        return False


Reader = Files | Spool | Carried
