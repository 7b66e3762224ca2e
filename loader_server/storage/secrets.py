"""The passwords and signed queries of URLs. Only this module holds them.

A URL is admitted as the command line is read, and goes on without them. So no recipe, reference or
message can have one.
"""

import urllib.parse
from collections.abc import Mapping

from loader_client.protocol import urls
from loader_client.protocol.errors import LoaderError, printable

# The URL as it was given, by its public form and by its origin.
_given: dict[str, str] = {}
_WITH_LOGIN = ("http", "https", "ftp", "sftp", "ssh", "smb", "abfs", "abfss")


def origin_of(url: str) -> str:
    """Its scheme with its host or bucket."""
    scheme, _, rest = url.partition(":")
    return f"{scheme}://{rest.lstrip('/').partition('/')[0].partition('?')[0]}"


def admit(url: str) -> str:
    """Returns its public form."""
    url = url.replace(" ", "%20") if url.startswith("http") else url
    shown = urls.public(url)
    if "::" in shown.partition("[")[0]:
        raise LoaderError(
            f"{printable(shown)} chains file systems. Give the plain URL: an archive is read "
            "through its own, as in s3://bucket/data.zip/train.csv."
        )
    if origin_of(shown) != origin_of(url) and urls.scheme_of(url) not in _WITH_LOGIN:
        raise LoaderError(
            f"{printable(shown)} was given with keys in it, which are not read from there. For "
            "S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    if shown != url:
        _given[shown] = _given[origin_of(shown)] = url
    return shown if shown.endswith("://") else shown.rstrip("/")


def whole(url: str) -> str:
    """The URL to ask for. Files on one host share the secrets of a URL that was given for it."""
    scheme, _, rest = url.partition(":")
    host, slash, path = rest.lstrip("/").partition("/")
    if scheme in ("http", "https"):
        path = urllib.parse.quote(path, "/%:@!$&'()*+,;=", errors="surrogateescape")
    given = _given.get(url) or _given.get(origin_of(url))
    if given is None:
        return f"{scheme}://{host}{slash}{path}"
    address, mark, query = given.partition("?")
    login = address[len(scheme) + 3 : len(address) - len(urls.public(address)) + len(scheme) + 3]
    return f"{scheme}://{login}{host}{slash}{path}{mark}{query}"


def for_worker() -> dict[str, str]:
    return dict(_given)


def take_over(given: Mapping[str, str]) -> None:
    _given.update(given)
