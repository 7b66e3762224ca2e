"""Read a tar's members in order. One that is cut short, or expands without end, is refused."""

import contextlib
import gzip
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, Self

from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import megabytes

ENDINGS = (".tar", ".tar.gz", ".tgz")
GZIP_MAGIC = b"\x1f\x8b"
# An archive may expand to the first, and the second times its own size.
_ALLOWED_BYTES, _ALLOWED_RATIO = 4 << 30, 200
_LONGEST_HEADER = 1 << 20
# Other sizes than the usual 10 KiB that `tar -b` fills up to.
_RECORDS = [tarfile.BLOCKSIZE * blocks for blocks in (126, *(2**power for power in range(5, 14)))]
_HEADER_TYPES = (b"x", b"g", b"X", b"L", b"K")


class Damaged(LoaderError):
    def __init__(self, path: str, why: object) -> None:
        super().__init__(
            f"{printable(path)} is cut short or damaged ({printable(why, 120)}). Fetch or write it "
            "again, as a plain or gzipped tar, or leave it out."
        )


def check_expansion(path: str, size: int, expanded: int) -> None:
    if expanded > _ALLOWED_BYTES + _ALLOWED_RATIO * size:
        raise LoaderError(
            f"{printable(path)} has {megabytes(size)} and expands to at least "
            f"{megabytes(expanded)}, past the limit of 4 GiB and {_ALLOWED_RATIO} times its size. "
            "If that is right, pack it without compression."
        )


def leads_out(name: str) -> tuple[str, str]:
    """The cause and the message of such a member's problem."""
    return "name with ..", f"{name} has '..' in its name. Rename it."


def inner_name(name: str) -> str | None:
    """A member's name from the archive's top. Empty for a Mac's leftovers, None if it has `..`."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        return None
    is_leftover = "__MACOSX" in parts or any(x.startswith("._") or x == ".DS_Store" for x in parts)
    return "" if is_leftover else "/".join(parts)


class _Member(tarfile.TarInfo):
    """`tarfile` would take a missing or bad header for the end, and read a name of any length."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise EOFError(f"{error} at byte {archive.offset}") from None

    def _proc_member(self, archive: Any) -> Any:
        if self.size < 0 or self.type in _HEADER_TYPES and self.size > _LONGEST_HEADER:
            raise EOFError(f"a header of {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


@contextlib.contextmanager
def naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error, RecursionError) as error:
        raise Damaged(path, error) from None


def members(path: str, size: int, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """`stream` is the expanded file. It stands at each member's data as that is given.

    Tars that were put end to end are read as one.
    """
    with naming_damage(path):
        while True:
            start = stream.tell()
            # It has nothing of its own to close.
            archive = tarfile.TarFile(fileobj=stream, tarinfo=_Member, encoding="utf-8")
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]
                check_expansion(path, size, member.offset_data + member.size)
                yield member
            end = archive.offset - start
            # Reading to the end also has gzip compare its checksum.
            while (block := stream.read(tarfile.BLOCKSIZE)) and not block.strip(b"\0"):
                if stream.tell() - start - end > 2 * _RECORDS[-1]:
                    break
            if not _is_padded(end, stream.tell() - len(block) - start):
                raise EOFError(f"it has zeros in place of data from byte {start + end}")
            if not block:
                return
            stream.seek(-len(block), 1)


def _is_padded(end: int, size: int) -> bool:
    """Whether a writer left these zeros. A download that was cut may leave any number."""
    marked = end + 2 * tarfile.BLOCKSIZE
    is_usual = size <= marked + tarfile.RECORDSIZE
    return is_usual or any(size == marked + -marked % record for record in _RECORDS)


def is_plain(member: tarfile.TarInfo) -> bool:
    """Whether its bytes follow its header."""
    return member.isreg() and not member.issparse()
