"""Ask for objects at URLs, through fsspec. What cannot be reached is an error, never a gap."""

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import xxhash

from loader_client.protocol import shortages, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, lacking_extra
from loader_server.storage import secrets

_T = TypeVar("_T")
_TRIES, _FIRST_PAUSE, _SILENT_SECONDS = 7, 0.2, 30
# After so many looks into one folder, listing it is cheaper.
_LOOKS_BEFORE_LISTING = 16
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "remote", "https": "remote"}
# What file systems call an object's version, the best first.
_VERSIONS = (
    *("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify"),
)


class Look(NamedTuple):
    """`version` is a 64-bit number that changes with a file's bytes."""

    is_folder: bool
    size: int = 0
    version: int = 0


class Changed(Failure):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{printable(path)} changed while it was being read. Build again once nothing "
            "writes to it."
        )


class _Memory:
    """What was seen since `forget`."""

    looks: dict[str, Look | None] = {}
    listings: dict[str, dict[str, Look] | None] = {}
    asked: Counter[str] = Counter()
    received = 0


def forget() -> None:
    _Memory.looks, _Memory.listings, _Memory.asked = {}, {}, Counter()


def received() -> int:
    """The bytes that this process has read from URLs."""
    return _Memory.received


def _options(scheme: str) -> dict[str, object]:
    """The libraries try only once, so that our bound on the tries holds."""
    import fsspec

    if scheme in ("http", "https"):
        import aiohttp

        patience = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        own = fsspec.config.conf.get(scheme, {}).get("client_kwargs", {})
        return {"encoded": True, "client_kwargs": {"timeout": patience, "trust_env": True} | own}
    if scheme in ("s3", "s3a"):
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": {"retries": {"total_max_attempts": 1}} | own}
    return {}


@functools.lru_cache(16)
def _system(origin: str, _environment: int) -> Any:
    scheme = urls.scheme_of(origin)
    try:
        import fsspec

        system, _ = fsspec.url_to_fs(
            origin, use_listings_cache=False, skip_instance_cache=True, **_options(scheme)
        )
    except ImportError as error:
        if scheme in _EXTRAS or error.name == "fsspec":
            raise lacking_extra(f"Reading {scheme}://", _EXTRAS.get(scheme, "remote")) from None
        raise LoaderError(f"{scheme}:// cannot be read: {printable(error)}") from None
    except ValueError as error:
        raise LoaderError(
            f"{printable(origin)} cannot be read: {printable(error)}. Give a path, or a URL that "
            "fsspec knows, such as s3:// or https://."
        ) from None
    system.retries = 1
    return system


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _verdict(error: Exception) -> str:
    """missing, denied or failed. For HTTP, fsspec calls each failure a missing file."""
    *_, first = _causes(error)
    status, name = getattr(first, "status", None), type(first).__name__
    is_refused = isinstance(error, PermissionError) or status in (401, 403)
    if is_refused or "Credential" in name or name in ("ProfileNotFound", "TokenRetrievalError"):
        return "denied"
    is_plain = first is error or hasattr(first, "response") or isinstance(first, FileNotFoundError)
    is_missing = status in (404, 410) or isinstance(error, FileNotFoundError) and is_plain
    return "missing" if is_missing else "failed"


def ask(url: str, action: Callable[[Any, str], _T], verb: str = "read") -> _T:
    """`action` gets the file system and the URL. Raises FileNotFoundError if that is sure."""
    whole, tries = secrets.whole(url), 0
    while True:
        try:
            environment = hash(tuple(x for x in os.environ.items() if x[0].startswith("AWS_")))
            return action(_system(secrets.origin_of(whole), environment), whole)
        except LoaderError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            if shortage := shortages.stated_by(error):
                raise shortage from None
            verdict, tries = _verdict(error), tries + 1
            *_, first = _causes(error)
            reason = printable(str(first).replace(whole, url) or type(first).__name__, 300)
        if verdict == "missing":
            raise FileNotFoundError(2, "No such file or directory")
        if verdict == "denied":
            raise LoaderError(
                f"{printable(url)} cannot be {verb}: access is denied ({reason}). "
                + _advice_on_access(url)
            )
        if tries == _TRIES:
            raise Failure(
                f"{printable(url)} cannot be {verb}, in {_TRIES} tries: {reason}. Check the "
                "address and the network, and try again: what is finished is kept."
            )
        time.sleep(_FIRST_PAUSE * 2 ** (tries - 1))


def _advice_on_access(url: str) -> str:
    if not url.startswith("s3"):
        return "Check the credentials, and that a signed URL has not expired."
    return (
        "Check the credentials: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. For "
        "a public bucket, set FSSPEC_S3_ANON=true."
    )


def _look_of(url: str, info: dict[str, Any]) -> Look:
    if info["type"] == "directory":
        return Look(True)
    if info.get("size") is None:
        raise LoaderError(f"The server does not tell the size of {printable(url)}. Download it.")
    mark = next((info[key] for key in _VERSIONS if info.get(key)), "")
    return Look(False, info["size"], xxhash.xxh3_64_intdigest(f"{info['size']} {mark}".encode()))


def look_anew(url: str) -> Look | None:
    try:
        return _look_of(url, ask(url, lambda system, whole: system.info(whole)))
    except FileNotFoundError:
        return None


def look(url: str) -> Look | None:
    url = url.rstrip("/")
    if "://" not in url:  # Above any bucket or host.
        return None
    if url not in _Memory.looks:
        folder, _, name = url.rpartition("/")
        _Memory.asked[folder] += 1
        if _Memory.asked[folder] == _LOOKS_BEFORE_LISTING:
            with contextlib.suppress(LoaderError):  # One may be allowed to read, and not to list.
                listing(folder)
        if listed := _Memory.listings.get(folder):
            return listed.get(name)
        _Memory.looks[url] = look_anew(url)
    return _Memory.looks[url]


def listing(url: str) -> dict[str, Look] | None:
    """What a folder holds, by name. None if there is no such folder."""
    url = url.rstrip("/")
    if url not in _Memory.listings:
        found = None
        with contextlib.suppress(FileNotFoundError):
            found = ask(url, _list) if "://" in url and not url.startswith("http") else None
        _Memory.listings[url] = found
    return _Memory.listings[url]


def _list(system: Any, url: str) -> dict[str, Look]:
    own = system._strip_protocol(url).rstrip("/")
    # A bucket may hold an empty object with the folder's own name.
    infos = (info for info in system.ls(url, detail=True) if info["name"].rstrip("/") != own)
    return {info["name"].rstrip("/").rpartition("/")[2]: _look_of(url, info) for info in infos}


def read(url: str) -> bytes:
    data: bytes = ask(url, lambda system, whole: system.cat_file(whole))
    _Memory.received += len(data)
    return data


def read_range(url: str, seen: Look, start: int, stop: int) -> tuple[int, bytes]:
    """The bytes and where they start. A plain web server answers with the whole file."""

    def fetch(system: Any, whole: str) -> bytes:
        try:
            data: bytes = system.cat_file(whole, start=start, end=stop)
            if len(data) not in (stop - start, seen.size):
                raise ConnectionError(f"{len(data)} of {stop - start} bytes came")
        except Exception:
            with contextlib.suppress(FileNotFoundError):
                if _look_of(url, system.info(whole)) != seen:
                    raise Changed(url) from None
            raise
        return data

    try:
        data = ask(url, fetch)
    except FileNotFoundError:
        raise Changed(url) from None
    _Memory.received += len(data)
    return 0 if len(data) == seen.size else start, data
