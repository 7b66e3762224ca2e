"""Read zips and tars where they lie: as folders, or a tar's members in order.

An archive that is cut short, or expands without end, is refused.
"""

import contextlib
import functools
import gzip
import io
import posixpath
import re
import shlex
import struct
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, Self

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, megabytes
from loader_server.problems import Fault
from loader_server.storage import objects
from loader_server.storage.remote import Look

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
_GZIP_MAGIC = b"\x1f\x8b"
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
ENDINGS = (".zip", *TAR_ENDINGS)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED, _UTF8, _UNICODE_PATH = 1, 1 << 11, 0x7075
# These are the Latin letters of code page 437. Its other signs come from a name in another page.
_LATIN = re.compile(r"[\0-\x7fÄÅÆÇÉÑÖÜßà-ÿ]*")
_MOST_LINKS = 40
# Reading in a gzipped tar starts from one of so many points, which take 32 KiB each.
_GZIP_POINTS, _LEAST_SPACING = 4096, 1 << 17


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
    """A strict header. `tarfile` takes a bad one for the end, and reads names of any length."""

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
def _naming_tar_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error, RecursionError) as error:
        raise DamagedArchive(path, error) from None


@contextlib.contextmanager
def checking(blocks: objects.Blocks) -> Iterator[None]:
    """Refuse a file that changes during this block, and look for the cause of an error in it."""
    try:
        with _naming_tar_damage(blocks.path):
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


def _tar_members(path: str, size: int, stream: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of an expanded stream, which meanwhile stands at the member's data."""
    packed = stream.fileobj if isinstance(stream, gzip.GzipFile) else None
    with _naming_tar_damage(path):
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
    # Only a writer's padding may follow. Two joined tars look just like one with a hole.
    marked, end = archive.offset + 2 * tarfile.BLOCKSIZE, stream.tell()
    if goes_on or end > marked and end not in (marked + -marked % size for size in _RECORDS):
        raise LoaderError(
            f"{printable(path)} is cut short or damaged (it has zeros in place of a member at byte "
            f"{archive.offset}). Fetch or write it again. If tars were joined to it, or its blocks "
            "have a rare size, unpack it with `tar -xif` and pack it with `tar --sort=name`."
        )


def _is_plain(member: tarfile.TarInfo) -> bool:
    """Return whether its bytes follow its header."""
    return member.isreg() and not member.issparse()


class Member(NamedTuple):
    """A file in an archive. `place` is its zip record, its offset in a tar, or None for a link."""

    size: int
    place: zipfile.ZipInfo | int | None


class Archive:
    """An open zip or tar.

    Attributes:
        files: Its files, by their names from its top.
        folders: What each holds, with whether that is a folder. The top is "".
        refused: The names that lead out of it.
    """

    def __init__(self, path: str, seen: Look, known: Iterable[objects.Block] = ()) -> None:
        self.path, self.seen = path, seen
        self.files: dict[str, Member] = {}
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        self.refused: list[str] = []
        self._links: dict[str, str] = {}
        self._lost_folders: set[str] = set()
        self._lock = threading.Lock()
        self._stream: IO[bytes] = io.BufferedReader(objects.Blocks(path, seen, known))
        with self._naming_damage():
            (self._list_zip if path.lower().endswith(".zip") else self._list_tar)()

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (LoaderError, zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            objects.check_unchanged(self.path, self.seen)
            if isinstance(error, LoaderError):
                raise
            raise DamagedArchive(self.path, error) from None

    def _add(self, written: str, member: Member | None) -> None:
        """Add a file, or with None a folder."""
        name, is_folder = inner_name(self.path, written), member is None
        if name is None and not is_folder:
            self.refused.append(written)
        elif name and member is not None:
            self.files[name] = member
        elif name:
            self.folders.setdefault(name, {})
        while name:
            name, _, last = name.rpartition("/")
            self.folders.setdefault(name, {})[last], is_folder = is_folder, True

    def _list_zip(self) -> None:
        self._zip = zipfile.ZipFile(self._stream)
        infos = self._zip.infolist()
        expanded = sum(info.file_size for info in infos if info.file_size <= LARGEST_FILE)
        check_expansion(self.path, self.seen.size, expanded)
        for info in infos:
            if info.flag_bits & _ENCRYPTED or info.compress_type not in _ZIP_METHODS:
                how = "is encrypted" if info.flag_bits & _ENCRYPTED else "has a rare compression"
                raise LoaderError(
                    f"{printable(self.path)}: {printable(info.filename)} {how}. Unpack the zip, "
                    "or pack it again with `zip -r`."
                )
            name = _name_in_zip(self.path, info)
            self._add(name, None if name.endswith(("/", "\\")) else Member(info.file_size, info))

    def _list_tar(self) -> None:
        is_gzipped = self._stream.read(2) == _GZIP_MAGIC
        self._stream.seek(0)
        stream = gzip.GzipFile(fileobj=self._stream) if is_gzipped else self._stream
        for member in _tar_members(self.path, self.seen.size, stream):  # type: ignore[arg-type]
            place = member.offset_data if _is_plain(member) else None
            found = None if member.isdir() else Member(member.size, place)
            if member.islnk():  # It is one more name for an earlier member.
                target = inner_name(self.path, member.linkname) or ""
                found = self.files.get(target, found)
            elif member.issym() and (name := inner_name(self.path, member.name)):
                self._links[name] = member.linkname
            self._add(member.name, found)
        # A link out of the archive is taken for a folder if its name has no ending.
        lost = [name for name in self._links if self.resolve(name) in self._links]
        self._lost_folders = {name for name in lost if "." not in posixpath.basename(name)}
        self.folders |= {name: {} for name in self._lost_folders}
        for name in self._links:
            if self.resolve(name) in self.folders:
                self.files.pop(name, None)
                folder, _, last = name.rpartition("/")
                self.folders[folder][last] = True
        if is_gzipped:
            import indexed_gzip

            spacing = max(stream.tell() // _GZIP_POINTS, _LEAST_SPACING)
            self._stream.seek(0)
            sizes = {"readbuf_size": _LEAST_SPACING, "buffer_size": _LEAST_SPACING}
            self._stream = indexed_gzip.IndexedGzipFile(self._stream, spacing=spacing, **sizes)

    def resolve(self, name: str) -> str:
        """Return the name with its symbolic links followed. A link to nothing stays as it is."""
        if not self._links:
            return name
        done: list[str] = []
        left, followed = name.split("/")[::-1], 0
        while left:
            part = left.pop()
            if part == ".." and done:
                done.pop()
            elif part not in ("", "."):
                done.append(part)
            if (target := self._links.get("/".join(done))) is not None:
                if target.startswith("/") or (followed := followed + 1) > _MOST_LINKS:
                    return name
                left += [*target.split("/")[::-1], ".."]
            if done[:1] == [".."]:
                return name
        real = "/".join(done)
        return real if real in self.files or real in self.folders else name

    def entries(self, folder: str) -> dict[str, bool] | None:
        """Return what a folder holds, or None if there is no such folder."""
        if folder in self._lost_folders:
            raise LoaderError(
                f"{printable(self.path)}: {printable(folder)} is a link to something that the tar "
                "lacks. Pack it with `tar -h`, or leave the link out."
            )
        return self.folders.get(folder)

    @property
    def top(self) -> str:
        """Return its single top folder with a slash, or nothing."""
        shown = {name: x for name, x in self.folders[""].items() if not name.startswith(".")}
        return f"{min(shown)}/" if list(shown.values()) == [True] else ""

    def read(self, name: str, limit: int = -1) -> bytes:
        """Return a file's bytes, or raise OSError if the fault is that of this member."""
        size, place = self.files[name]
        size = size if limit < 0 else min(size, limit)
        if place is None:
            raise OSError(0, "it is a link out of the archive, or no plain file")
        with self._lock:
            if isinstance(place, int):
                with self._naming_damage():
                    self._stream.seek(place)
                    return self._stream.read(size)
            where = f"{self.path}/{name}"
            check_expansion(where, place.compress_size, size, MEMBER_BYTES)
            try:
                with self._zip.open(place) as member:
                    return member.read(size + (limit < 0))
            except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError):
                objects.check_unchanged(self.path, self.seen)
                raise OSError(0, "it is damaged in the archive") from None


def _name_in_zip(path: str, info: zipfile.ZipInfo) -> str:
    """Return a member's name in its stated encoding, or else in UTF-8 or code page 437."""
    name = info.orig_filename
    if info.flag_bits & _UTF8:
        return name
    written, extra = name.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        data, extra = extra[4 : 4 + size], extra[4 + size :]
        # The checksum shows that no tool has renamed the member since.
        if kind == _UNICODE_PATH and data[:5] == struct.pack("<BI", 1, zlib.crc32(written)):
            return data[5:].decode()
    with contextlib.suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
        return written.decode()
    if _LATIN.fullmatch(name):
        return name
    raise LoaderError(
        f"{printable(path)} does not state the encoding of its names, such as {printable(name)}. "
        "Unpack it with the right one, such as gbk, shift_jis or cp866, and give that folder: "
        f"python -m zipfile --metadata-encoding gbk -e {printable(shlex.quote(path))} FOLDER"
    )


def files_in_order(blocks: objects.Blocks) -> Iterator[tuple[str, Callable[[int], bytes | Fault]]]:
    """Yield the name of each file in a tar, with a function that reads it until the next is asked.

    That function takes the largest size that is allowed. The tar is read once, unless a link is.
    """
    archive = functools.cache(lambda: Archive(blocks.path, blocks.seen, blocks.known))

    def read(member: tarfile.TarInfo, most: int) -> bytes | Fault:
        size, target = member.size, None
        if not _is_plain(member):
            target = archive().resolve(inner_name(blocks.path, member.name) or "")
            size, place = archive().files.get(target, Member(0, None))
            if place is None:
                message = "is a link out of the tar, or no plain file. Pack the file itself."
                return "unreadable file", f"{member.name} {message}"
        if size > most:
            return "too large", f"{member.name} is past the limit of {megabytes(most)}. Shrink it."
        with _naming_tar_damage(blocks.path):
            if len(content := archive().read(target) if target else stream.read(size)) < size:
                raise EOFError(f"it ends in {member.name}")
        return content

    buffered = io.BufferedReader(blocks, 1 << 16)
    try:
        is_gzipped = buffered.peek(2).startswith(_GZIP_MAGIC)
        stream: Any = gzip.GzipFile(fileobj=buffered) if is_gzipped else buffered
        for member in _tar_members(blocks.path, blocks.seen.size, stream):
            if not member.isdir():
                yield member.name, functools.partial(read, member)
    finally:
        if not blocks.closed:
            buffered.detach()
