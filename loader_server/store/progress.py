"""What a build tells its user, on stderr."""

import contextlib
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator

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
    done, due, before = 0, time.monotonic() + 1, remote.received()

    def state_after(count: int) -> str:
        nonlocal done
        done += count
        if in_bytes:
            return f"{megabytes(done)} of {megabytes(total)}"
        fetched = remote.received() - before
        return f"{done} of {total}" + (f", {megabytes(fetched)} fetched" if fetched else "")

    def log(count: int) -> None:
        nonlocal due
        state = state_after(count)
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_A_LINE
            say(f"{action}: {state}")

    if not (sys.stderr and sys.stderr.isatty()):
        yield log
        return
    # It loads only here, as each opening of a store would wait for it.
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = *Progress.get_default_columns(), TextColumn("{task.fields[state]}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(action, total=total, state="")
        yield lambda count: bar.update(task, advance=count, state=state_after(count))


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
