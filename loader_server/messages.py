"""What the server's commands tell their user."""

import contextlib
import sys

from loader_client.protocol.errors import LoaderError

_EXTRAS = {
    "ray": "ray",
    "metrics": "prometheus-client",
    "heic": "pillow-heif",
    "remote": "fsspec aiohttp",
    "s3": "s3fs",
}


class Failure(LoaderError):
    """The input was good, and something else went wrong: the exit status is 1, not 2."""


def say(text: str) -> None:
    """Write to stderr. A log that is full or closed is no reason to stop serving."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def megabytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def lacking_extra(need: str, extra: str) -> LoaderError:
    return LoaderError(f"{need} needs the extra [{extra}]: pip install {_EXTRAS[extra]}")
