"""The iterator of one pass. The cursor moves only for a batch that the trainer gets."""

from collections.abc import Callable, Iterator
from typing import Any

from loader_client.order.epochs import Course, Epochs
from loader_client.transport.session import Recipe, Session


class Pass(Iterator[Any]):
    """It starts at its first `next`, as Lightning sets the epoch after `iter`. Threads may share
    it. Any exception ends it, as it would a generator.

    `prepare` is the dataset's method, and so keeps the dataset alive until the pass ends.
    """

    def __init__(self, session: Session, epochs: Epochs, prepare: Callable[[], Recipe]) -> None:
        self._session, self._epochs = session, epochs
        self._prepare: Callable[[], Recipe] | None = prepare
        self._running: tuple[Course, Recipe] | None = None

    def __next__(self) -> Any:
        cursor, before = self._epochs.cursor, None
        try:
            with self._session.lock:
                course, recipe = self._course()
                step, batch = self._session.take(course, recipe)
                if step is not None:
                    course.compare_ranks(step, self._session.notices)
                self._session.notices.give()
                if step is None:
                    if course.position:
                        cursor.mark = course.advance(None, cursor.mark)
                    course.is_over = True
                    raise StopIteration
                before = cursor.mark
                cursor.mark = course.advance(step, before)
            return batch
        except BaseException:
            if before is not None:  # Ctrl-C has struck after the cursor moved.
                cursor.mark = before
            self.close()
            raise

    def _course(self) -> tuple[Course, Recipe]:
        prepare, running = self._prepare, self._running
        if prepare is None:
            raise StopIteration
        if running is None or running[0].loads != self._epochs.cursor.loads:
            recipe = prepare()
            running = self._running = self._epochs.begin(self._session.notices), recipe
        if running[0].is_over:
            raise StopIteration
        return running

    def close(self) -> None:
        self._prepare = self._running = None
