"""Look at objects at URLs, list them and read them. What cannot be reached is never a gap."""

import contextlib
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from loader_client.protocol import urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure
from loader_server.storage import secrets, snapshot
from loader_server.storage.asking import Denied, ask, is_busy

# After so many looks into one folder, listing it is cheaper.
_LOOKS_BEFORE_LISTING = 16
_HASHED_AT_ONCE = 32 << 20
# What file systems call an object's version, the best first.
_VERSIONS = (
    *("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify"),
)
_received = 0


class Look(NamedTuple):
    """`version` is a 64-bit number that changes with a file's bytes.

    Where the server tells no version, `is_hashed` is set, and the number is a hash of the bytes.
    """

    is_folder: bool
    size: int = 0
    version: int = 0
    is_hashed: bool = False


class Changed(Failure):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{printable(path)} changed while it was being read. Build again once nothing "
            "writes to it, or from a copy."
        )


@dataclass
class _Seen:
    """What one snapshot has seen.

    Attributes:
        looks: They are kept by the whole URL, as a row may bring a file's secrets later.
        asked: How many looks went into each folder.
        hiding: Whether each folder answers 403 for what is missing.
        witnesses: A file that was there, for each host.
    """

    looks: dict[urls.Url, Look | Denied | None] = field(default_factory=dict)
    listings: dict[str, dict[str, Look] | None] = field(default_factory=dict)
    asked: Counter[str] = field(default_factory=Counter)
    hiding: dict[str, bool] = field(default_factory=dict)
    witnesses: dict[str, str] = field(default_factory=dict)


def received() -> int:
    """Return the bytes that this process has read from URLs."""
    return _received


def _look_of(info: dict[str, Any]) -> Look:
    """What is to be hashed has no version yet, and a size of -1 if that is not told either."""
    if info["type"] == "directory":
        return Look(True)
    size, mark = info.get("size"), next((info[key] for key in _VERSIONS if info.get(key)), "")
    if size is None or not mark:
        return Look(False, -1 if size is None else size, is_hashed=True)
    return Look(False, size, xxhash.xxh3_64_intdigest(f"{size} {mark}".encode()))


def _told(url: str) -> Look | None:
    try:
        return _look_of(ask(url, lambda system, whole: system.info(whole)))
    except FileNotFoundError:
        return None


def is_surely_file(url: str) -> bool:
    """Tell without reading it, which a look may have to."""
    try:
        return (told := _told(url)) is not None and not told.is_folder
    except Denied as denied:
        if denied.may_be_missing:
            return False
        raise


def _hashed(url: str, told: Look) -> Look:
    """Only its bytes can show that a file without a version is unchanged, so it is read."""
    state, size = xxhash.xxh3_64(), 0
    if told.size < 0:
        try:
            data = read(url)
        except FileNotFoundError:
            raise Changed(url) from None
        return Look(False, len(data), xxhash.xxh3_64_intdigest(data), is_hashed=True)
    while size < told.size:
        start, data = read_range(url, told, size, min(size + _HASHED_AT_ONCE, told.size))
        state.update(memoryview(data)[size - start :])
        size = start + len(data)
    return Look(False, size, state.intdigest(), is_hashed=True)


def look_again(url: str, seen: Look) -> Look | None:
    """Look past the snapshot, in the way that gave `seen`."""
    told = _told(url)
    if told and not told.is_folder and seen.is_hashed:
        return _hashed(url, told._replace(is_hashed=True))
    return told


def look(url: str) -> Look | None:
    """Return None if it is surely missing."""
    url, seen = url.rstrip("/"), snapshot.own(_Seen)
    if "://" not in url:  # This is above any bucket or host.
        return None
    if (whole := secrets.whole(url)) not in seen.looks:
        folder, _, name = url.rpartition("/")
        seen.asked[folder] += 1
        if seen.asked[folder] == _LOOKS_BEFORE_LISTING:
            with contextlib.suppress(LoaderError):  # One may be allowed to read, and not to list.
                listing(folder)
        try:
            told = listed.get(name) if (listed := seen.listings.get(folder)) else _told(url)
            if listed and not (told and told.is_hashed):
                return told
            seen.looks[whole] = _hashed(url, told) if told and told.is_hashed else told
        except Denied as denied:
            seen.looks[whole] = denied
    if isinstance(found := seen.looks[whole], Denied):
        raise found.with_traceback(None)
    if found and not found.is_folder:
        seen.witnesses.setdefault(secrets.origin_of(url), url)
    return found


def probe(url: str) -> Look | None:
    """Look for a file that may well be missing.

    Without the right to list, a bucket answers 403 for that. We believe it if a name that nothing
    has gets the same answer, and a file that was there still is, so that no signature has expired.
    """
    try:
        return look(url)
    except Denied as denied:
        seen, folder = snapshot.own(_Seen), url.rstrip("/").rpartition("/")[0]
        if denied.is_at_folder:
            return None
        if not denied.may_be_missing:
            raise
        if folder not in seen.hiding:
            seen.hiding[folder] = folder.endswith(":/") or _is_denied(f"{folder}/{uuid.uuid4()}")
        if not seen.hiding[folder]:
            raise
        if witness := seen.witnesses.get(secrets.origin_of(url)):
            _told(witness)
        return None


def _is_denied(url: str) -> bool:
    with contextlib.suppress(Denied):
        _told(url)
        return False
    return True


def listing(url: str) -> dict[str, Look] | None:
    """Return what a folder holds, by name, or None if there is no such folder."""
    url, listings = url.rstrip("/"), snapshot.own(_Seen).listings
    if url not in listings:
        found = None
        if "://" in url and urls.scheme_of(url) not in urls.WEB:
            with contextlib.suppress(FileNotFoundError):
                found = ask(url, _list, "listed")
        listings[url] = found
    return listings[url]


def _list(system: Any, url: str) -> dict[str, Look]:
    own = system._strip_protocol(url).rstrip("/")
    # A bucket may hold an empty object with the folder's own name.
    infos = (info for info in system.ls(url, detail=True) if info["name"].rstrip("/") != own)
    return {info["name"].rstrip("/").rpartition("/")[2]: _look_of(info) for info in infos}


def _counted(data: bytes) -> bytes:
    global _received
    _received += len(data)
    return data


def read(url: str) -> bytes:
    return _counted(ask(url, lambda system, whole: system.cat_file(whole)))


def read_range(url: str, seen: Look, start: int, stop: int) -> tuple[int, bytes]:
    """Return the bytes and where they start. A plain web server answers with the whole file."""

    def fetch(system: Any, whole: str) -> bytes:
        try:
            data: bytes = system.cat_file(whole, start=start, end=stop)
            if len(data) not in (stop - start, seen.size):
                raise ConnectionError(f"{len(data)} of {stop - start} bytes came")
        except Exception as error:
            if not is_busy(error) and _differs(_look_of(system.info(whole)), seen):
                raise Changed(url) from None
            raise
        return data

    try:
        data = _counted(ask(url, fetch))
    except FileNotFoundError:
        raise Changed(url) from None
    return 0 if len(data) == seen.size else start, data


def _differs(told: Look, seen: Look) -> bool:
    return told.size not in (-1, seen.size) if seen.is_hashed else told != seen
