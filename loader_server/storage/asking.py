"""Make one request through fsspec, and try it again. What cannot be reached is an error."""

import contextlib
import email.utils
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from loader_client.protocol import shortages, urls
from loader_client.protocol.errors import LoaderError, printable
from loader_server.messages import Failure, lacking_extra, say
from loader_server.storage import secrets, snapshot

_T = TypeVar("_T")
_TRIES, _FIRST_PAUSE = 7, 0.2
# One request waits at most so long for a server that says when to come back.
_PATIENT_SECONDS, _NOTED_SECONDS = 300, 5
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "remote", "https": "remote"}
# The time at which each host has asked us to come back. It holds for all threads.
_busy_until: dict[str, float] = {}


class Denied(LoaderError):
    """
    Attributes:
        may_be_missing: The answer was 403, which a bucket also gives for a missing key.
        is_at_folder: That came after a redirect to a folder, which a web server does not show.
    """

    may_be_missing = is_at_folder = False


@functools.lru_cache(16)
def _system(root: str, _environment: int) -> Any:
    """The libraries try only once, so that our bound on the tries holds."""
    scheme, options = urls.scheme_of(root), {}
    try:
        import fsspec

        if scheme in urls.WEB:
            from loader_server.storage.web import Web

            return Web()
        if scheme in ("s3", "s3a"):
            own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options = {"config_kwargs": {"retries": {"total_max_attempts": 1}} | own}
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(first: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """Return the HTTP status and the headers that an error of aiohttp or botocore carries."""
    if isinstance(response := getattr(first, "response", None), dict):
        told = response.get("ResponseMetadata", {})
        return told.get("HTTPStatusCode"), told.get("HTTPHeaders", {})
    return getattr(first, "status", None), getattr(first, "headers", None) or {}


def is_busy(error: BaseException) -> bool:
    """Return whether the server said that it gets too many requests."""
    return any(_answer(cause)[0] in (429, 503) for cause in _causes(error))


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks us to wait. A date counts from the server's clock."""
    value = headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    with contextlib.suppress(ValueError, TypeError):
        now = headers.get("date") or email.utils.formatdate(usegmt=True)
        then, told = map(email.utils.parsedate_to_datetime, (value, now))
        return (then - told).total_seconds()
    return 0


def _raise_if_final(url: str, verb: str, error: Exception, first: BaseException) -> None:
    """Raise unless another try may help. Each file system has errors of its own."""
    if shortage := shortages.stated_by(error):
        raise shortage from None
    status, name = _answer(first)[0], type(first).__name__
    lacks_keys = "Credential" in name or name in ("ProfileNotFound", "TokenRetrievalError")
    if isinstance(error, PermissionError) or status in (401, 403) or lacks_keys:
        doubt = ", or it is missing" if status == 403 and verb == "read" else ""
        denied = Denied(
            f"{printable(url)} cannot be {verb}: access is denied{doubt} ({_reason(first)}). "
            + _advice_on_access(url)
        )
        denied.may_be_missing = status == 403
        if status == 403 and (redirects := getattr(first, "history", None)):
            denied.is_at_folder = redirects[-1].headers.get("Location", "").endswith("/")
        raise denied from None
    is_plain = first is error or hasattr(first, "response") or isinstance(first, FileNotFoundError)
    if status in (404, 410) or isinstance(error, FileNotFoundError) and is_plain:
        raise FileNotFoundError(2, "No such file or directory") from None


def _reason(first: BaseException) -> str:
    """aiohttp's own words hold the whole URL."""
    if hasattr(first, "request_info"):
        status, words = _answer(first)[0], getattr(first, "message", "")
        return printable(f"{status} {words}".strip()) if status else type(first).__name__
    return printable(str(first) or type(first).__name__, 300)


def _advice_on_access(url: str) -> str:
    if not url.startswith("s3"):
        return "Check the name and the credentials, and that a signed URL has not expired."
    return (
        "Check the name and the credentials: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE. For a public bucket, set FSSPEC_S3_ANON=true."
    )


def ask(url: str, action: Callable[[Any, str], _T], verb: str = "read") -> _T:
    """`action` gets the file system and the whole URL. Raises FileNotFoundError if that is sure."""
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
            *_, first = _causes(error)
            _raise_if_final(url, verb, error, first)
        if (seconds := _retry_after(_answer(first)[1])) > 0:
            waited += seconds
            _stay_away(url, seconds, waited)
        elif (tries := tries + 1) < _TRIES:
            snapshot.pause(_FIRST_PAUSE * 2 ** (tries - 1))
        else:
            raise Failure(
                f"{printable(url)} cannot be {verb}, in {_TRIES} tries: {_reason(first)}. Check "
                "the address and the network, and try again: what is finished is kept."
            )


def _stay_away(url: str, seconds: float, waited: float) -> None:
    origin, now = secrets.origin_of(url), time.monotonic()
    if waited > _PATIENT_SECONDS:
        raise Failure(
            f"The server of {printable(url)} asks us to wait for {waited:g} s, past the limit of "
            f"{_PATIENT_SECONDS} s. Try again later: what is finished is kept."
        )
    if waited >= _NOTED_SECONDS and now >= _busy_until.get(origin, 0):
        say(f"Waiting for {seconds:g} s, as {printable(origin)} asks.")
    _busy_until[origin] = max(now + seconds, _busy_until.get(origin, 0))
