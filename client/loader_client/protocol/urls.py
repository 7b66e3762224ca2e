"""Tell a URL from a path, and keep its password and its signed query out of sight."""

import re

# The scheme of a Hugging Face `Dataset` that a client offers.
DATASET = "dataset"
# With one slash too, as `os.path.normpath` leaves it. One letter is a drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+")
# A secret key may hold a slash. Digits before one are a port.
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)[^\s@]*@|(?<=://)[^\s/:@]+@(?=[^\s/]*[.:])")
_QUERY = re.compile(r"(://[^\s?]*)\?[\w.%-]+=[^\s'\"]*")


def scheme_of(path: str) -> str:
    """Empty for a path on this machine."""
    found = None if path.startswith("/") else _URL.match(path)
    return found[1] if found else ""


def public(text: str) -> str:
    """With each URL in it cut to what may be stored and shown."""
    return _LOGIN.sub("", _QUERY.sub(r"\1", text)) if "://" in text else text
