"""The one exception, and how users' text is put into messages."""

from loader_client.protocol.urls import public


class LoaderError(Exception):
    """An error raised on purpose. Its message says what is wrong, where, and what to do."""


def printable(text: object, limit: int = 400) -> str:
    """Return text from a file or a peer with its control characters spelled out, cut to a limit.

    A URL in it loses its password and its query.
    """
    whole = public(str(text))
    if len(whole) > limit:
        whole = f"{whole[: limit // 2]}...{whole[-limit // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def printable_lines(text: object) -> str:
    """Return a message of several lines with `printable` applied to each."""
    return "\n".join(printable(line, 2000) for line in str(text).split("\n")[:200])
