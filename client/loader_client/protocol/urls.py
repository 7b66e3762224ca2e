"""Tell a URL from a path, take it apart, and keep its login and its query out of sight."""

import re
import urllib.parse
from typing import NamedTuple

# The scheme of a Hugging Face `Dataset` that a client offers.
DATASET = "dataset"
WEB = ("http", "https")
# With one slash too, as `os.path.normpath` leaves it. One letter is a drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/")
# In a bucket, a question mark may be part of a name or a glob. A query there has a named value.
_NAMED_VALUE = re.compile(r"[\w.%-]+=")
# These two mask URLs in prose, where no parser can tell their ends.
_LOGIN = re.compile(
    r"""(?<=\w\w:/)(/?)
    (?: [^\s/?:[]* : (?!\d+(?:[/?\s,.:;)'"]|$)|[\s*])  # No port follows this colon,
        [^@\n]{0,200}+ [^/?\n]*                        # so a password does.
      | [^\s/?@] [^\s/?]*
    ) @""",
    re.VERBOSE,
)
_QUERY = re.compile(
    r"""(?: (\w\w:/(?:(?!:/)[^\n?])*+) \?[\w.%-]+= | ((?i:https?):/[^\s?]{0,4096}+) \?\S )
    \S*? (?=['"]?(?:\s|$))""",
    re.VERBOSE,
)


class Url(NamedTuple):
    """The parts of a URL, each spelled as it was given. The host has its port."""

    scheme: str
    login: str
    host: str
    path: str
    query: str

    def __str__(self) -> str:
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{login}{self.host}{self.path}{query}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.host}"


def scheme_of(path: str) -> str:
    """Return its scheme, which is empty for a path on this machine."""
    found = None if path.startswith("/") else _SCHEME.match(path)
    return found[1].lower() if found else ""


def is_url(text: str) -> bool:
    """Return whether what a user wrote is a URL, and not a path."""
    return "://" in text and bool(scheme_of(text))


def parse(text: str) -> Url:
    """Take a URL apart. It raises ValueError if it is unclear where the login ends."""
    if scheme_of(text) in WEB:
        text = text.replace("#", "%23")  # It is part of a password or a name, as no page is meant.
    parts = urllib.parse.urlsplit(text, allow_fragments=False)
    if "@" in parts.path or "@" in parts.query:
        _ = parts.port  # A password with / or ? in it leaves its start where the port would be.
    login, _, host = parts.netloc.rpartition("@")
    if parts.scheme in WEB or _NAMED_VALUE.match(parts.query) or "?" not in text:
        return Url(parts.scheme, login, host, parts.path, parts.query)
    return Url(parts.scheme, login, host, f"{parts.path}?{parts.query}", "")


def public(text: str) -> str:
    """Return the text with the login and the query of each URL in it masked."""
    return _QUERY.sub(r"\1\2", _LOGIN.sub(r"\1", text)) if ":/" in text else text
