"""The one exception, and how users' text is put into messages."""

from loader_client.protocol.urls import public


class LoaderError(Exception):
    """An error raised on purpose. Its message says what is wrong, where, and what to do."""


def printable(text: object, limit: int = 400) -> str:
    """Text from a file or a peer, with control characters spelled out and its length bounded.

    A URL in it loses its password and its query.
    """
    whole = public(str(text))
    if len(whole) > limit:
        whole = f"{whole[: limit // 2]}...{whole[-limit // 2 :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


def printable_lines(text: object) -> str:
    """As `printable`, for a message that has several lines of its own."""
    return "\n".join(printable(line, 2000) for line in str(text).split("\n")[:200])
