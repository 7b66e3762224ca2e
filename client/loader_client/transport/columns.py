"""Ask the servers about samples without rendering them: their classes, splits and paths."""

import os

import numpy as np

from loader_client.protocol import limits
from loader_client.protocol.errors import LoaderError, printable_lines
from loader_client.protocol.messages import Error, Malformed
from loader_client.transport.connection import Connection
from loader_client.transport.link import Link
from loader_client.transport.silence import TICK


def numbers(connection: Connection, name: str, count: int) -> np.ndarray | None:
    """A whole number for each of the store's `count` samples, or None if it has no such column."""
    values = _ask(connection, name)
    if values is None:
        return None
    if not isinstance(values, bytes) or len(values) != 8 * count:
        raise Malformed(f"the server's {name} column is of the wrong size")
    return np.frombuffer(values, "<i8")


def paths(connection: Connection, indices: np.ndarray) -> list[str]:
    found: list[str] = []
    for at in range(0, len(indices), limits.PATHS_AT_ONCE):
        asked = indices[at : at + limits.PATHS_AT_ONCE]
        values = _ask(connection, "paths", asked.tobytes())
        if not isinstance(values, list) or len(values) != len(asked):
            raise Malformed("the server's paths are not those asked for")
        found += map(os.fsdecode, values)
    return found


def _ask(connection: Connection, name: str, indices: bytes = b"") -> bytes | list[bytes] | None:
    """Ask the server that was heard last, and another if it is lost meanwhile."""
    link: Link | None = None
    number = 0
    while link is None or number not in link.answers:
        if link not in connection.links:
            opened = [each for each in connection.links if each.greeting]
            link = min(opened, key=lambda each: each.quiet, default=None)
            number = link.ask_column(name, indices) if link else 0
        connection.wait(TICK)
    answer = link.answers.pop(number)
    if isinstance(answer, Error):
        raise LoaderError(printable_lines(answer.error))
    return answer.values
