"""Look at objects at URLs, list them and read them, through fsspec.

A request that fails is tried again. What cannot be reached is an error, and never a gap.
"""

import contextlib
import email.utils
import functools
import os
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import xxhash

from loader_client.protocol import shortages, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, lacking_extra, say
from loader_server.storage import secrets, snapshot

_T = TypeVar("_T")
_TRIES, _FIRST_PAUSE = 7, 0.2
# One request waits at most so long for a server that says when to come back.
_PATIENT_SECONDS, _NOTED_SECONDS = 300, 5
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "remote", "https": "remote"}
# After so many looks into one folder, listing it is cheaper.
_LOOKS_BEFORE_LISTING, _PIECE_BYTES = 16, 32 << 20
# These are the names that file systems give to an object's version, the best first.
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest")
_TIMES = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "modify")
# This is the time at which each host has asked us to come back. It holds for all threads.
_busy_until: dict[str, float] = {}


class Look(NamedTuple):
    """What was seen of a file or folder. `version` has 64 bits, and changes with a file's bytes.

    Where the server states no version, `is_hashed` is set, and the number is a hash of the bytes.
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


class Denied(LoaderError):
    """A server has refused access.

    Attributes:
        may_be_missing: The answer was 403, which a bucket also gives for a missing key.
        is_at_folder: That came after a redirect to a folder, which a web server does not show.
    """

    may_be_missing = is_at_folder = False


@functools.lru_cache(16)
def _system(root: str, _environment: int) -> Any:
    """Return a file system that tries only once, so that our bound on the tries holds."""
    scheme, options = urls.scheme_of(root), {}
    try:
        import fsspec

        if scheme in urls.WEB:
            from loader_server.storage.web import Web

            return Web()
        if scheme in ("s3", "s3a"):
            users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options = {"config_kwargs": {"retries": {"total_max_attempts": 1}} | users}
        system, _ = fsspec.url_to_fs(
            root, use_listings_cache=False, skip_instance_cache=True, **options
        )
    except ImportError as error:
        if scheme in _EXTRAS or error.name == "fsspec":
            raise lacking_extra(f"Reading {scheme}://", _EXTRAS.get(scheme, "remote")) from None
        raise LoaderError(f"{scheme}:// cannot be read: {printable(error)}") from None
    except ValueError as error:
        raise LoaderError(
            f"{printable(root)} cannot be read: {printable(error)}. Give a path, or a URL that "
            "fsspec knows, such as s3:// or https://."
        ) from None
    system.retries = 1
    return system


def _answer(error: BaseException) -> tuple[BaseException, int | None, Mapping[str, str]]:
    """Return an error's first cause, with the status and headers that aiohttp or boto gave it."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(response := getattr(error, "response", None), dict):
        details = response.get("ResponseMetadata", {})
        return error, details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
    return error, getattr(error, "status", None), getattr(error, "headers", None) or {}


def is_busy(error: BaseException) -> bool:
    """Return whether the server said that it gets too many requests."""
    return _answer(error)[1] in (429, 503)


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks us to wait. A date counts from the server's clock."""
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    with contextlib.suppress(ValueError, TypeError):
        now = headers.get("date") or email.utils.formatdate(usegmt=True)
        then, sent = map(email.utils.parsedate_to_datetime, (value, now))
        return (then - sent).total_seconds()
    return 0


def _reason_to_retry(url: str, verb: str, error: Exception) -> str:
    """Say why a request failed, or raise if no other try can help."""
    if shortage := shortages.stated_by(error):
        raise shortage from None
    first, status, _ = _answer(error)
    reason = printable(str(first) or type(first).__name__, 300)
    name = type(first).__name__
    if hasattr(first, "request_info"):  # aiohttp's own words hold the whole URL.
        reason = printable(f"{status} {getattr(first, 'message', '')}".strip()) if status else name
    lacks_keys = "Credential" in name or name in ("ProfileNotFound", "TokenRetrievalError")
    if isinstance(error, PermissionError) or status in (401, 403) or lacks_keys:
        doubt = ", or it is missing" if status == 403 and verb == "read" else ""
        advice = ", and that a signed URL has not expired."
        if url.startswith("s3"):
            advice = ": AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. For a public "
            advice += "bucket, set FSSPEC_S3_ANON=true."
        denied = Denied(
            f"{printable(url)} cannot be {verb}: access is denied{doubt} ({reason}). Check the "
            f"name and the credentials{advice}"
        )
        denied.may_be_missing = status == 403
        if status == 403 and (redirects := getattr(first, "history", None)):
            denied.is_at_folder = redirects[-1].headers.get("Location", "").endswith("/")
        raise denied from None
    is_plain = first is error or hasattr(first, "response") or isinstance(first, FileNotFoundError)
    if status in (404, 410) or isinstance(error, FileNotFoundError) and is_plain:
        raise FileNotFoundError(2, "No such file or directory") from None
    return reason


def ask(url: str, action: Callable[[Any, str], _T], verb: str = "read") -> _T:
    """Call `action` with the file system and the whole URL. A FileNotFoundError is sure."""
    whole, origin, tries, waited = secrets.whole(url), secrets.origin_of(url), 0, 0.0
    root = str(whole._replace(path="", query=""))
    environment = hash(tuple(x for x in os.environ.items() if x[0].startswith("AWS_")))
    while True:
        snapshot.pause(_busy_until.get(origin, 0) - time.monotonic())
        try:
            return action(_system(root, environment), str(whole))
        except LoaderError:
            raise
        except Exception as error:
            reason, seconds = _reason_to_retry(url, verb, error), _retry_after(_answer(error)[2])
        if seconds > 0:
            if (waited := waited + seconds) > _PATIENT_SECONDS:
                raise Failure(
                    f"The server of {printable(url)} asks us to wait for {waited:g} s, past the "
                    f"limit of {_PATIENT_SECONDS} s. Try again later: what is finished is kept."
                )
            if waited >= _NOTED_SECONDS and time.monotonic() >= _busy_until.get(origin, 0):
                say(f"Waiting for {seconds:g} s, as {printable(origin)} asks.")
            _busy_until[origin] = max(time.monotonic() + seconds, _busy_until.get(origin, 0))
        elif (tries := tries + 1) < _TRIES:
            snapshot.pause(_FIRST_PAUSE * 2 ** (tries - 1))
        else:
            raise Failure(
                f"{printable(url)} cannot be {verb}, in {_TRIES} tries: {reason}. Check the "
                "address and the network, and try again: what is finished is kept."
            )


class _Seen:
    """What one snapshot has seen."""

    def __init__(self) -> None:
        # The key is the whole URL, as a row may bring a file's secrets later.
        self.looks: dict[urls.Url, Look | Denied | None] = {}
        self.listings: dict[str, dict[str, Look] | None] = {}
        self.asked: Counter[str] = Counter()  # So many looks went into each folder.
        self.hiding: dict[str, bool] = {}  # A folder may answer 403 for what is missing.
        self.witnesses: dict[str, str] = {}  # Each host had this file.


def _look_of(info: dict[str, Any]) -> Look:
    if info["type"] == "directory":
        return Look(True)
    size, mark = info.get("size"), next(filter(None, map(info.get, _VERSIONS + _TIMES)), "")
    if size is None or not mark:
        return Look(False, -1 if size is None else size, is_hashed=True)
    return Look(False, size, xxhash.xxh3_64_intdigest(f"{size} {mark}".encode()))


def look_now(url: str) -> Look | None:
    """Ask the server, whatever the snapshot has. If unstated, a version is 0 and a size -1."""
    with contextlib.suppress(FileNotFoundError):
        return _look_of(ask(url, lambda system, whole: system.info(whole)))
    return None


def is_surely_file(url: str) -> bool:
    try:
        return (found := look_now(url)) is not None and not found.is_folder
    except Denied as denied:
        if denied.may_be_missing:
            return False
        raise


def hashed(url: str, stated: Look) -> Look:
    """Read a file that has no version, since only its bytes can show that it is unchanged."""
    state, size, stated = xxhash.xxh3_64(), 0, stated._replace(is_hashed=True)
    try:
        for piece in [read(url)] if stated.size < 0 else pieces(url, stated):
            state.update(piece)
            size += len(piece)
    except FileNotFoundError:
        raise Changed(url) from None
    return Look(False, size, state.intdigest(), is_hashed=True)


def look(url: str) -> Look | None:
    """Return None if it is surely missing."""
    url, seen = url.rstrip("/"), snapshot.kept(_Seen)
    if "://" not in url:  # This is above any bucket or host.
        return None
    if (whole := secrets.whole(url)) not in seen.looks:
        folder, _, name = url.rpartition("/")
        seen.asked[folder] += 1
        if seen.asked[folder] == _LOOKS_BEFORE_LISTING:
            with contextlib.suppress(LoaderError):  # One may be allowed to read, and not to list.
                listing(folder)
        try:
            stated = listed.get(name) if (listed := seen.listings.get(folder)) else look_now(url)
            if listed and not (stated and stated.is_hashed):
                return stated
            seen.looks[whole] = hashed(url, stated) if stated and stated.is_hashed else stated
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
        seen, folder = snapshot.kept(_Seen), url.rstrip("/").rpartition("/")[0]
        if denied.is_at_folder:
            return None
        if not denied.may_be_missing:
            raise
        if folder not in seen.hiding:
            try:
                if not folder.endswith(":/"):
                    look_now(f"{folder}/{uuid.uuid4()}")
                seen.hiding[folder] = folder.endswith(":/")
            except Denied:
                seen.hiding[folder] = True
        if not seen.hiding[folder]:
            raise
        if witness := seen.witnesses.get(secrets.origin_of(url)):
            look_now(witness)
        return None


def listing(url: str) -> dict[str, Look] | None:
    """Return what a folder holds, by name, or None if there is no such folder."""

    def fetch(system: Any, whole: str) -> dict[str, Look]:
        infos = {info["name"].rstrip("/"): info for info in system.ls(whole, detail=True)}
        # A bucket may hold an empty object with the folder's own name.
        infos.pop(system._strip_protocol(whole).rstrip("/"), None)
        return {name.rpartition("/")[2]: _look_of(info) for name, info in infos.items()}

    url, listings = url.rstrip("/"), snapshot.kept(_Seen).listings
    if url not in listings and "://" in url and urls.scheme_of(url) not in urls.WEB:
        with contextlib.suppress(FileNotFoundError):
            listings[url] = ask(url, fetch, "listed")
    return listings.setdefault(url, None)


def read(url: str) -> bytes:
    return ask(url, lambda system, whole: system.cat_file(whole))


def read_range(url: str, seen: Look, start: int, stop: int) -> tuple[int, bytes]:
    """Return the bytes and where they start. A plain web server answers with the whole file."""

    def fetch(system: Any, whole: str) -> bytes:
        try:
            data: bytes = system.cat_file(whole, start=start, end=stop)
            if len(data) not in (stop - start, seen.size):
                raise ConnectionError(f"{len(data)} of {stop - start} bytes came")
        except Exception as error:
            now = seen if is_busy(error) else _look_of(system.info(whole))
            if now.size not in (-1, seen.size) if seen.is_hashed else now != seen:
                raise Changed(url) from None
            raise
        return data

    try:
        data = ask(url, fetch)
    except FileNotFoundError:
        raise Changed(url) from None
    return 0 if len(data) == seen.size else start, data


def pieces(url: str, seen: Look) -> Iterator[memoryview]:
    """Yield all of a file's bytes, a few at a time."""
    done = 0
    while done < seen.size:
        start, data = read_range(url, seen, done, min(done + _PIECE_BYTES, seen.size))
        yield memoryview(data)[done - start :]
        done = start + len(data)
