"""The log of a server that a dataset or a Ray replica starts, which never outgrows its limit.

A small process copies the output of the server and its workers into the file. A thread of the
server would lose its last words in a crash. That process runs this file alone, to start quickly,
so only the standard library may be imported here.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

BYTES, KEPT_LOGS = 1 << 20, 16
_CHUNK_BYTES, _QUOTED_LINES, _END_SECONDS = 1 << 16, 60, 2.0
_START = b"\n--- A server starts. ---\n"


class Log:
    """A log file that gets all that is written to `pipe`, until every writer has closed that."""

    def __init__(self, path: Path) -> None:
        self._path = path
        _append(path, _START)
        # A server that still runs makes its log again when it writes.
        with contextlib.suppress(FileNotFoundError):  # Another start is deleting them too.
            for old in sorted(path.parent.glob("*.log"), key=os.path.getmtime)[:-KEPT_LOGS]:
                old.unlink()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self.pipe = self._process.stdin

    def last_words(self) -> str:
        """Return the end of what the server wrote. Call this after it has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # A plugin's child has the pipe.
            self._process.wait(_END_SECONDS)
        with contextlib.suppress(OSError):
            written = self._path.read_bytes().rpartition(_START)[2].decode(errors="replace")
            lines = written.strip().splitlines()[-_QUOTED_LINES:]
            return "\n".join(lines).removeprefix("loader-server: ")
        return ""


def _append(path: Path, data: bytes) -> None:
    """Append to the log, which drops its older half when full. A full disk is no error here."""
    with contextlib.suppress(OSError), path.open("a+b") as file:
        if file.tell() + len(data) > BYTES:
            file.seek(-BYTES // 2, os.SEEK_END)
            data = file.read() + data
            file.truncate(0)
        file.write(data)


if __name__ == "__main__":
    while chunk := os.read(0, _CHUNK_BYTES):
        _append(Path(sys.argv[1]), chunk)
