"""Why a sample or a box was left out, as a build reports it and a store keeps it."""

import os
from dataclasses import dataclass

from loader_client.protocol import urls
from loader_client.protocol.errors import printable

# A few words to count by, and a sentence that says what is wrong and what to do.
Fault = tuple[str, str]


@dataclass(frozen=True)
class Problem:
    """A fault with its place. `line` is 0 if the file has no lines."""

    file: str
    line: int
    cause: str
    message: str

    def __post_init__(self) -> None:
        # It is stored, and may quote a row whose URL has secrets.
        object.__setattr__(self, "message", urls.public(self.message))

    def __str__(self) -> str:
        return f"{location(self.file, self.line)}: {printable(self.message, 600)}"


def location(file: str, line: int) -> str:
    return printable(f"{file}:{line}" if line else file)


def as_utf8(text: str) -> str:
    """Return the text with its surrogates spelled out, so that it can be stored and sent."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def encoded_path(path: str) -> bytes:
    try:
        return path.encode() if path.isascii() else os.fsencode(path)
    except UnicodeError:
        # No file can have this name, so it will be reported as missing.
        return path.encode(errors="backslashreplace")


BAD_MASK = "bad instance mask"


def lost_with(dropped: Problem) -> str:
    """Return what a problem costs that leaves its image a sample."""
    return "mask" if dropped.cause == BAD_MASK else "box"
