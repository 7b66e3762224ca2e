"""Read a tar's members in order. One that is cut short, or expands without end, is refused."""

import contextlib
import gzip
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, Self

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, megabytes
from loader_server.storage import objects

ENDINGS = (".tar", ".tar.gz", ".tgz")
GZIP_MAGIC = b"\x1f\x8b"
LARGEST_FILE = 2 << 30
# What is compressed may expand to `_RATIO` times its size, and by one of these beyond that. A zip's
# sizes are known at once, while a gzipped tar must be expanded to learn them.
_ALLOWED_BYTES, _GZIP_BYTES, MEMBER_BYTES, _RATIO = 4 << 30, 1 << 30, 256 << 20, 200
_UNPACKED = "If that is right, pack it without compression."
_LONGEST_HEADER = 1 << 20
# A writer fills its last record with zeros. These are the sizes that people give to `tar -b`.
_RECORDS = [tarfile.BLOCKSIZE * blocks for blocks in (10, 20, 126, *(2**n for n in range(14)))]
_LFS_POINTER, _LONGEST_POINTER = b"version https://git-lfs", 1024
# It has a name, a size and a checksum, the type 0, and no prefix for its name.
_PLAIN_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})\0.{12}([0-7]{6})\0 0.{188}\0.{166}")
_HEADER_TYPES = (b"x", b"g", b"X", b"L", b"K")


class DamagedArchive(LoaderError):
    def __init__(self, path: str, why: object) -> None:
        is_tar = not path.lower().endswith((".zip", ".parquet"))
        super().__init__(
            f"{printable(path)} is cut short or damaged ({printable(why, 120)}). Fetch or write it "
            f"again, or leave it out.{' A tar must be plain or gzipped.' if is_tar else ''}"
        )


def most_bytes(size: int, allowed: int = _ALLOWED_BYTES) -> int:
    return allowed + _RATIO * size


def check_expansion(
    what: str, size: int, expanded: int, allowed: int = _ALLOWED_BYTES, cure: str = _UNPACKED
) -> None:
    """Refuse `size` bytes that expand too far."""
    if expanded > most_bytes(size, allowed):
        raise LoaderError(
            f"{printable(what)} expands from {megabytes(size)} to {megabytes(expanded)}, past the "
            f"limit of {megabytes(allowed)} plus {_RATIO} times its size. {cure}"
        )


def check_depth(path: str, depth: int) -> None:
    if depth > limits.FOLDER_DEPTH:
        raise LoaderError(
            f"{printable(path, 200)} leads {depth} folders deep, past the limit of "
            f"{limits.FOLDER_DEPTH}. Move its files up, or leave it out."
        )


def leads_out(name: str) -> tuple[str, str]:
    """Return the fault of a member whose name leads out of its archive."""
    return "name with ..", f"{name} has '..' in its name. Rename it."


def inner_name(path: str, name: str) -> str | None:
    """Return a name from the archive's top, "" for a Mac's leftovers, or None if it has `..`."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    check_depth(f"{path}/{name}", len(parts) - 1)
    if ".." in parts:
        return None
    is_leftover = "__MACOSX" in parts or any(x.startswith("._") or x == ".DS_Store" for x in parts)
    return "" if is_leftover else "/".join(parts)


class _Member(tarfile.TarInfo):
    """`tarfile` would take a missing or bad header for the end, and read a name of any length."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Self:
        """Take only the name and the size from a plain file's header, which is much quicker."""
        found = _PLAIN_HEADER.fullmatch(buf)
        # The checksum counts its own eight bytes as blanks.
        if not found or int(found[3], 8) != sum(buf) - sum(buf[148:156]) + 8 * ord(" "):
            return super().frombuf(buf, encoding, errors)
        member = cls(found[1].partition(b"\0")[0].decode(encoding, errors))
        member.size = int(found[2], 8)
        return member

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
        raise DamagedArchive(path, error) from None


@contextlib.contextmanager
def checking(blocks: objects.Blocks) -> Iterator[None]:
    """Refuse a file that changes during this block, and look for the cause of an error in it."""
    try:
        with naming_damage(blocks.path):
            yield
    except Failure:
        raise
    except LoaderError:
        blocks.check_unchanged()
        blocks.seek(0)
        if blocks.seen.size < _LONGEST_POINTER and blocks.read(len(_LFS_POINTER)) == _LFS_POINTER:
            message = "is only Git LFS's pointer to it. Run `git lfs pull`."
            raise LoaderError(f"{printable(blocks.path)} {message}") from None
        raise
    blocks.check_unchanged()


def members(path: str, size: int, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of an expanded stream, which meanwhile stands at the member's data."""
    packed = stream.fileobj if isinstance(stream, gzip.GzipFile) else None
    with naming_damage(path):
        archive = tarfile.TarFile(fileobj=stream, tarinfo=_Member, encoding="utf-8")
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            # Even passing over a gzipped member means expanding it, so its header must decide.
            if packed and max(member.offset, member.size) > MEMBER_BYTES:
                name = member.name
                if member.size > LARGEST_FILE:
                    raise LoaderError(
                        f"{printable(path)}: {printable(name)} has {megabytes(member.size)}, past "
                        "the limit of 2 GiB for a member of a gzipped tar. Leave it out, or gunzip."
                    )
                check_expansion(f"{path}, for {name} alone,", size, member.size, MEMBER_BYTES)
                check_expansion(f"{path}, up to {name},", packed.tell(), member.offset, _GZIP_BYTES)
            yield member
        # Reading to the end also has gzip compare its checksum.
        goes_on = stream.read(2 * max(_RECORDS)).strip(b"\0")
    # Only a writer's zeros may follow. The seam of two tars has the very bytes of a hole.
    marked, end = archive.offset + 2 * tarfile.BLOCKSIZE, stream.tell()
    if goes_on or end > marked and end not in (marked + -marked % size for size in _RECORDS):
        raise LoaderError(
            f"{printable(path)} is cut short or damaged (it has zeros in place of a member at byte "
            f"{archive.offset}). Fetch or write it again. If tars were joined to it, or its blocks "
            "have a rare size, unpack it with `tar -xif` and pack it with `tar --sort=name`."
        )


def is_plain(member: tarfile.TarInfo) -> bool:
    """Return whether its bytes follow its header."""
    return member.isreg() and not member.issparse()
