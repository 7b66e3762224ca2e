"""Only this module holds the logins and the queries of URLs.

A URL is admitted where a flag or a row gives it, and goes on as a *location*. That has neither, so
no recipe, reference or message can have one. Its path is spelled as file names are, so that names
can be joined to it. If the query or the user may choose the content, a digest of them stands in the
login's place, and files that are found from there inherit it.
"""

import contextlib
import hashlib
import os
import posixpath
import re
import urllib.parse
from collections import defaultdict

from loader_client.protocol import urls
from loader_client.protocol.errors import LoaderError, printable
from loader_client.protocol.urls import Url

_WITH_LOGIN = (*urls.WEB, "ftp", "sftp", "ssh", "smb", "abfs", "abfss")
# The parameters that mark each cloud's signature, and those that belong to it. They change with
# each signing, and choose no content.
_SIGNATURES = {
    ("x-amz-signature",): r"x-amz-.*",
    ("x-goog-signature",): r"x-goog-.*",
    ("signature", "awsaccesskeyid"): r"signature|expires|awsaccesskeyid|x-amz-.*",
    ("signature", "googleaccessid"): r"signature|expires|googleaccessid",
    ("signature", "key-pair-id"): r"signature|expires|policy|key-pair-id",
    ("sig", "sv"): r"sig|s[eiprstv]|s(?:pr|ip|rt|dd|k\w+)",
}

# What was given, by its location. Flags also lend their secrets to the other files of their host.
_given: dict[str, Url] = {}
_flags: defaultdict[str, dict[str, Url]] = defaultdict(dict)


class UnknownQuery(LoaderError):
    """A location stands for a query that this process was not given."""


def _split(location: str) -> Url:
    """Take a location apart. It has no query, so a question mark in it is part of a name."""
    scheme, _, rest = location.partition(":")
    authority, slash, path = rest.lstrip("/").partition("/")
    digest, _, host = authority.rpartition("@")
    return Url(scheme, digest, host, slash + path, "")


def origin_of(location: str) -> str:
    """Return its scheme with its host or bucket."""
    return _split(location).origin


def _parse(text: str) -> Url:
    url = None
    with contextlib.suppress(ValueError):
        url = urls.parse(text)
    if "::" in text.partition("?")[0].partition("[")[0] and not (url and "::" in url.login):
        raise LoaderError(
            f"{printable(text)} chains file systems. Give the plain URL: an archive is read "
            "through its own, as in s3://bucket/data.zip/train.csv."
        )
    if (url is None or url.login) and urls.scheme_of(text) not in _WITH_LOGIN:
        raise LoaderError(
            f"{printable(text)} was given with keys in it, which are not read from there. For "
            "S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if url is None:
        raise LoaderError(
            f"{printable(text)} was given with a login whose end is unclear. In a user's name or "
            "a password, write / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D."
        )
    return url


def _unsigned(query: str) -> str:
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&")]
    for marks, members in _SIGNATURES.items():
        if {name for name, _ in pairs}.issuperset(marks):
            pairs = [(name, pair) for name, pair in pairs if not re.fullmatch(members, name)]
    return "&".join(pair for _, pair in pairs)


def _decoded(path: str) -> str:
    return urllib.parse.unquote(path, errors="surrogateescape")


def _location(url: Url) -> str:
    path = _decoded(url.path) if url.scheme in urls.WEB else url.path
    path = posixpath.normpath(f"/{path.lstrip('/')}").rstrip("/")
    # The user and the query may choose the content, so a digest stands for them.
    chosen = url.login.partition(":")[0], _unsigned(url.query)
    has_digest = any(chosen) and url.scheme != urls.DATASET
    digest = hashlib.sha256(ascii(chosen).encode()).hexdigest()[:16] if has_digest else ""
    return str(url._replace(login=digest, path=path, query=""))


def admit(text: str) -> str:
    """Return the location of a flag's URL."""
    location = _location(url := _parse(text))
    _given[location] = _flags[url.origin][location] = url
    return location


def admit_row(text: str) -> str:
    """Return the location of a row's URL. It lends only its login, and what its digest means."""
    if (location := _location(url := _parse(text))) != text:
        _given[location] = url
    if digest := _split(location).login:
        _given.setdefault(f"{url.scheme}://{digest}@{url.host}", url)
    if url.login:
        _given.setdefault(url.origin, Url(url.scheme, url.login, url.host, "", ""))
    return location


def name_of(path: str) -> str:
    """Return a sample's name as it is listed, but for a URL's login and query."""
    if ":/" not in path:
        return path
    if urls.is_url(path):
        with contextlib.suppress(ValueError):
            path = str(urls.parse(path)._replace(login="", query=""))
    return urls.public(path)


def text_of(cell: str) -> str:
    """Return a text as it is, unless it is a URL with a login or a cloud's signature."""
    if "://" in cell and ("@" in cell or "?" in cell) and " " not in cell:
        with contextlib.suppress(ValueError):
            url = urls.parse(cell)
            clean = url._replace(login="", query=_unsigned(url.query))
            return str(clean) if url.scheme and clean != url else cell
    return cell


def count() -> int:
    """Return how many URLs were admitted, which reading a list may add to."""
    return len(_given)


def _spelled(path: str, model: str) -> str:
    """Quote a path for a web server. As far as it is the model's, it keeps that one's spelling."""
    spelled = ""
    for piece in re.split(r"(/|%2[Ff])", model):
        if not path.startswith(plain := _decoded(piece)):
            break
        spelled, path = spelled + piece, path[len(plain) :]
    return spelled + urllib.parse.quote(path, "/:@!$&'()*,=", errors="surrogateescape")


def whole(location: str) -> Url:
    """Return the URL to ask for. What it was not given itself comes from the nearest that was."""
    wanted = _split(location)
    flags = _flags.get(wanted.origin, {})
    nearest = sorted(flags, key=lambda other: -len(os.path.commonprefix([other, location])))
    others = [location, *nearest, str(wanted._replace(path="")), wanted.origin]
    known = [(_split(other), _given[other]) for other in others if other in _given]
    login = next((url.login for _, url in known if url.login), "")
    if wanted.login:
        lenders = [url for other, url in known if other.login == wanted.login]
        if not lenders:
            raise UnknownQuery(f"Give the URL {printable(location)} again. Its query is not kept.")
        login = lenders[0].login or login
    else:  # A URL that was given with and without a query names two files.
        lenders = [url for other, url in known if not other.login or other.path != wanted.path]
    query = next((url.query for url in lenders if url.query), "")
    if location in _given:
        path = _given[location].path
    elif wanted.scheme in urls.WEB:
        path = _spelled(wanted.path, known[0][1].path if known else "")
    else:
        path = wanted.path
    return Url(wanted.scheme, login, wanted.host, path, query)


def for_worker() -> list[str]:
    """Return the flags' URLs, which another process can admit."""
    return [str(url) for flags in _flags.values() for url in flags.values()]
