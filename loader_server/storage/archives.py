"""Read a zip or a tar as a folder. Its members are read where they lie, and nothing is unpacked."""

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
from typing import IO, Any, NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import megabytes
from loader_server.problems import Fault
from loader_server.storage import objects, tars
from loader_server.storage.remote import Look

ENDINGS = (".zip", *tars.ENDINGS)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED, _UTF8, _UNICODE_PATH = 1, 1 << 11, 0x7075
# These are the Latin letters of code page 437. Its other signs come from a name in another page.
_LATIN = re.compile(r"[\0-\x7fÄÅÆÇÉÑÖÜßà-ÿ]*")
_MOST_LINKS = 40
# Reading in a gzipped tar starts from one of so many points, which take 32 KiB each.
_GZIP_POINTS, _LEAST_SPACING = 4096, 1 << 17


class Member(NamedTuple):
    """`place` is a zip's record of it, its start in a tar, or None for a link to nothing."""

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
            raise tars.DamagedArchive(self.path, error) from None

    def _add(self, written: str, member: Member | None) -> None:
        """Add a file, or with None a folder."""
        name, is_folder = tars.inner_name(self.path, written), member is None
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
        expanded = sum(info.file_size for info in infos if info.file_size <= tars.LARGEST_FILE)
        tars.check_expansion(self.path, self.seen.size, expanded)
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
        is_gzipped = self._stream.read(2) == tars.GZIP_MAGIC
        self._stream.seek(0)
        stream = gzip.GzipFile(fileobj=self._stream) if is_gzipped else self._stream
        for member in tars.members(self.path, self.seen.size, stream):  # type: ignore[arg-type]
            place = member.offset_data if tars.is_plain(member) else None
            found = None if member.isdir() else Member(member.size, place)
            if member.islnk():  # It is one more name for an earlier member.
                target = tars.inner_name(self.path, member.linkname) or ""
                found = self.files.get(target, found)
            elif member.issym() and (name := tars.inner_name(self.path, member.name)):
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
            tars.check_expansion(where, place.compress_size, size, tars.MEMBER_BYTES)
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
        if not tars.is_plain(member):
            target = archive().resolve(tars.inner_name(blocks.path, member.name) or "")
            size, place = archive().files.get(target, Member(0, None))
            if place is None:
                message = "is a link out of the tar, or no plain file. Pack the file itself."
                return "unreadable file", f"{member.name} {message}"
        if size > most:
            return "too large", f"{member.name} is past the limit of {megabytes(most)}. Shrink it."
        with tars.naming_damage(blocks.path):
            if len(content := archive().read(target) if target else stream.read(size)) < size:
                raise EOFError(f"it ends in {member.name}")
        return content

    buffered = io.BufferedReader(blocks, 1 << 16)
    try:
        is_gzipped = buffered.peek(2).startswith(tars.GZIP_MAGIC)
        stream: Any = gzip.GzipFile(fileobj=buffered) if is_gzipped else buffered
        for member in tars.members(blocks.path, blocks.seen.size, stream):
            if not member.isdir():
                yield member.name, functools.partial(read, member)
    finally:
        if not blocks.closed:
            buffered.detach()
