"""Show the progress of a build or a copy on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from loader_server.messages import megabytes, say

_SECONDS_A_LINE = 5.0


@contextlib.contextmanager
def progress_bar(action: str, total: int, in_bytes: bool = False) -> Iterator[Callable[..., None]]:
    """Show a bar on a terminal, and a line now and then in a log.

    The function that is yielded takes what was just done, or the least that is done in all.
    """
    done, due, bar = 0, time.monotonic() + 1, None
    if sys.stderr and sys.stderr.isatty():  # rich loads only here, as that takes long.
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True)
        task = bar.add_task(action, total=total)

    def advance(count: int = 0, at_least: int = 0) -> None:
        nonlocal done, due
        done = max(done + count, at_least)
        state = f"{megabytes(done)} of {megabytes(total)}" if in_bytes else f"{done} of {total}"
        if bar is not None:
            bar.update(task, completed=done, description=f"{action}: {state}")
        elif time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            say(f"{action}: {state}")

    with contextlib.nullcontext() if bar is None else bar:
        yield advance
