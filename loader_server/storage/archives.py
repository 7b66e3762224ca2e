"""A zip or a tar as a folder. Its members are read where they lie, and nothing is unpacked."""

import contextlib
import gzip
import io
import posixpath
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from loader_client.protocol.errors import LoaderError, printable
from loader_server.storage import objects, tars
from loader_server.storage.remote import Look

ENDINGS = (".zip", *tars.ENDINGS)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED, _UTF8 = 1, 1 << 11
# Reading in a gzipped tar starts from one of so many points, which take 32 KiB each.
_GZIP_POINTS, _LEAST_SPACING = 4096, 1 << 17


class Member(NamedTuple):
    """`place` is a zip's record of it, or where it starts in a tar. None for a link to nothing."""

    size: int
    place: zipfile.ZipInfo | int | None


class Archive:
    """
    Attributes:
        files: By their names from its top.
        folders: What each holds, with whether that is a folder. The top is "".
        refused: The names that lead out of it.
    """

    def __init__(self, path: str, seen: Look) -> None:
        self.path, self.seen = path, seen
        self.files: dict[str, Member] = {}
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        self.refused: list[str] = []
        self._lock = threading.Lock()
        self._stream: IO[bytes] = io.BufferedReader(objects.Blocks(path, seen))
        with self._naming_damage():
            if path.lower().endswith(".zip"):
                self._list_zip()
            else:
                self._list_tar()

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (LoaderError, zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            objects.check_unchanged(self.path, self.seen)
            if isinstance(error, LoaderError):
                raise
            raise tars.Damaged(self.path, error) from None

    def _add(self, written: str, member: Member | None) -> None:
        """None is a folder."""
        if (name := tars.inner_name(self.path, written)) is None:
            self.refused += [written] * (member is not None)
        elif name:
            if member is None:
                self.folders.setdefault(name, {})
            else:
                self.files[name] = member
            is_folder = member is None
            while name:
                name, _, own = name.rpartition("/")
                self.folders.setdefault(name, {})[own], is_folder = is_folder, True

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
            name = info.filename
            if not info.flag_bits & _UTF8:  # The bytes as they are, as `unzip` would write them.
                name = name.encode("cp437").decode("utf-8", "surrogateescape")
            self._add(name, None if name.endswith(("/", "\\")) else Member(info.file_size, info))

    def _list_tar(self) -> None:
        is_gzipped = self._stream.read(2) == tars.GZIP_MAGIC
        self._stream.seek(0)
        stream = gzip.GzipFile(fileobj=self._stream) if is_gzipped else self._stream
        links = {}
        for member in tars.members(self.path, self.seen.size, stream):  # type: ignore[arg-type]
            place = member.offset_data if tars.is_plain(member) else None
            self._add(member.name, None if member.isdir() else Member(member.size, place))
            if member.islnk() or member.issym():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links[member.name] = posixpath.normpath(posixpath.join(start, member.linkname))
        for name, target in links.items():
            if found := self.files.get(tars.inner_name(self.path, target) or ""):
                self._add(name, found)
        if is_gzipped:
            import indexed_gzip

            spacing = max(stream.tell() // _GZIP_POINTS, _LEAST_SPACING)
            self._stream.seek(0)
            self._stream = indexed_gzip.IndexedGzipFile(
                fileobj=self._stream,
                spacing=spacing,
                readbuf_size=_LEAST_SPACING,
                buffer_size=_LEAST_SPACING,
            )

    @property
    def top(self) -> str:
        """Its single top folder with a slash, or nothing."""
        shown = {name: x for name, x in self.folders[""].items() if not name.startswith(".")}
        return f"{min(shown)}/" if list(shown.values()) == [True] else ""

    def read(self, name: str, limit: int = -1) -> bytes:
        """Raises OSError if the fault is that of this member."""
        size, place = self.files[name]
        size = size if limit < 0 else min(size, limit)
        if place is None:
            raise OSError(0, "it is a link out of the archive, or no plain file")
        with self._lock:
            if isinstance(place, int):
                with self._naming_damage():
                    self._stream.seek(place)
                    return self._stream.read(size)
            tars.check_expansion(
                f"{self.path}/{name}", place.compress_size, size, tars.MEMBER_BYTES
            )
            try:
                with self._zip.open(place) as member:
                    return member.read(size + (limit < 0))
            except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError):
                objects.check_unchanged(self.path, self.seen)
                raise OSError(0, "it is damaged in the archive") from None
