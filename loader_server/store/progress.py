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
from loader_server.store.reader import Store

_SHOWN = 5
_SECONDS_A_LINE = 5.0


@contextlib.contextmanager
def progress_bar(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
        with rich.progress.Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(action, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, due = 0, time.monotonic() + 1

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            say(f"{action}: {done} of {total}")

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
    if described.mirror.scheme and described.mirror.note:
        say(described.mirror.note)
    for problem in problems[:_SHOWN]:
        say(f"{problem} Skipped.")
    if problems:
        causes = Counter(problem.cause for problem in problems).most_common()
        counts = ", ".join(f"{cause}: {count}" for cause, count in causes)
        command = f"loader-server check --store {printable(shlex.quote(str(store.folder)))}"
        say(f"Skipped {len(problems)} ({counts}). This lists them: {command}")
