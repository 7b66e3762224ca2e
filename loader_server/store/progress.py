"""What a build tells its user, on stderr."""

import contextlib
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

from loader_client.protocol.errors import printable
from loader_server.messages import megabytes, say
from loader_server.storage import remote
from loader_server.store.reader import Store

_SHOWN = 5
_SECONDS_A_LINE = 5.0


@contextlib.contextmanager
def progress_bar(
    action: str, total: int, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and a line now and then in a log."""
    console, done, due, before = Console(stderr=True), 0, time.monotonic() + 1, remote.received()

    def state() -> str:
        if in_bytes:
            return f"{megabytes(done)} of {megabytes(total)}"
        fetched = remote.received() - before
        return f"{done} of {total}" + f", {megabytes(fetched)} fetched" * bool(fetched)

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if console.is_terminal:
            bar.update(task, completed=done, state=state())
        elif time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            say(f"{action}: {state()}")

    columns = (
        *rich.progress.Progress.get_default_columns(),
        rich.progress.TextColumn("{task.fields[state]}"),
    )
    bar = rich.progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task(action, total=total, state="")
    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance


def summarise(store: Store, seconds: float, reused: int) -> None:
    described, problems = store.description, store.problems()
    say(
        f"Built {printable(store.folder)} in {seconds:.1f} s: {len(store)} samples "
        f"({described.source_format}), {described.settings.encoding}, {megabytes(store.size())}"
        + (f", {reused} images reused." if reused else ".")
    )
    for note in described.remarks + described.notes + store.notes_on_size():
        say(note)
    for problem in problems[:_SHOWN]:
        say(f"{problem} Skipped.")
    if problems:
        causes = Counter(problem.cause for problem in problems).most_common()
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes)
        command = f"loader-server check --store {printable(shlex.quote(str(store.folder)))}"
        say(f"Skipped {len(problems)} ({counts}). This lists them: {command}")
