"""The iterator of one pass. The cursor moves only for a batch that the trainer gets."""

from collections.abc import Callable, Iterator

from loader_client.delivery.batch import Assembled
from loader_client.order.epochs import Course, Epochs
from loader_client.session import Session, Stream


class EpochIterator(Iterator[Assembled]):
    """A pass that starts at its first `next`, since Lightning sets the epoch after `iter`.

    Threads may share it, and an exception ends it, as it would a generator. `prepare` is the
    dataset's method, and so keeps the dataset alive until the pass ends.
    """

    def __init__(self, session: Session, epochs: Epochs, prepare: Callable[[int], Stream]) -> None:
        self._session, self._epochs = session, epochs
        self._prepare: Callable[[int], Stream] | None = prepare
        self._running: tuple[Course, Stream] | None = None

    def __next__(self) -> Assembled:
        cursor, before = self._epochs.cursor, None
        try:
            with self._session.lock:
                course, stream = self._course()
                taken = self._session.take(course, stream)
                if taken is None:
                    self._session.notices.give()
                    if course.position:
                        cursor.mark = course.advance(None, cursor.mark)
                    raise StopIteration
                step, batch = taken
                course.compare_ranks(step)
                self._session.notices.give()
                before = cursor.mark
                cursor.mark = course.advance(step, before)
            return batch
        except BaseException:
            if before is not None:  # Ctrl-C has struck after the cursor moved.
                cursor.mark = before
            self.close()
            raise

    def _course(self) -> tuple[Course, Stream]:
        prepare, running = self._prepare, self._running
        if prepare is None:
            raise StopIteration
        if running is None or running[0].loads != self._epochs.cursor.loads:
            stream = prepare(0)
            course = Course(self._epochs, self._session.notices)
            if course.longest > stream.request.batch_size:
                stream = prepare(course.longest)
            running = self._running = course, stream
        if running[0].is_over:
            raise StopIteration
        return running

    def close(self) -> None:
        self._prepare = self._running = None
