"""Copies to a GPU: from pinned memory, on a side stream, without blocking the trainer.

CUDA is untouched until a pass begins, since trainers fork and choose their GPU after they have
made their datasets. Every call is made with our device current, or it would make a context on
GPU 0.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from loader_client.delivery.host import as_tensor, channel_terms, needs_floats
from loader_client.protocol.changes import Change, normal_noise
from loader_client.protocol.fields import BITS
from loader_client.protocol.notices import Notices
from loader_client.transport.received import ReceivedBatch

# Batches that the trainer has taken and its GPU has yet to come to. Each takes GPU memory.
QUEUED_BATCHES = 3
_PORTABLE = 1
_BIT_VALUES = np.array([128, 64, 32, 16, 8, 4, 2, 1], np.uint8)


def device_in_use(device: torch.device) -> int:
    """Return the current GPU's index if the trainer has started CUDA, and else 0."""
    is_started = device.type == "cuda" and torch.cuda.is_initialized()
    return torch.cuda.current_device() if is_started else 0


class Copies:
    """Keeps each copy's host memory, and so its slot, until the event after the copy has passed."""

    def __init__(self) -> None:
        self._running: deque[tuple[torch.cuda.Event, object]] = deque()

    def add(self, event: torch.cuda.Event, memory: object) -> None:
        self._running.append((event, memory))

    def release(self, keep_at_most: int) -> None:
        """Let go of those that have ended, and wait for the oldest while there are too many."""
        while self._running and (len(self._running) > keep_at_most or self._running[0][0].query()):
            self._running[0][0].synchronize()
            self._running.popleft()


class Upload(NamedTuple):
    """Tensors that a side stream makes, and the event after which they are ready."""

    tensors: list[torch.Tensor]
    event: torch.cuda.Event
    stream: torch.cuda.Stream


class Registration:
    """A range of our own memory that is pinned.

    Attributes:
        is_lent: Whether the trainer has had a view of it since the last `wait_for_gpus`. It may
            then have queued a copy on any stream, and torch guards only memory of its own.
    """

    def __init__(self, address: int, memory: object) -> None:
        self._address, self._memory, self._process = address, memory, os.getpid()
        self._device = torch.device("cuda", torch.cuda.current_device())
        self.is_lent = False

    def end_with(self, owner: object) -> Callable[[], object]:
        """Unpin once the owner is gone, or at the call that is returned. Unmapping comes later."""
        finalizer = weakref.finalize(owner, self._end)
        finalizer.atexit = False
        return finalizer

    def _end(self) -> None:
        if self._process != os.getpid():
            return
        if self.is_lent:
            _ENDING.append(self)
            with contextlib.suppress(RuntimeError):  # The trainer's next call reports it.
                wait_for_gpus()
        else:
            self.unpin()

    def unpin(self) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.cudart().cudaHostUnregister(self._address)


# These have lost their owners, and stay pinned and mapped until the GPUs are known to be done.
_ENDING: deque[Registration] = deque()


def may_wait_for_gpus() -> bool:
    """Return whether this thread may wait for a whole GPU, which ruins any graph capture on it.

    A thread sees only its own capture, so none but the main thread, in which trainers run, waits.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not torch.cuda.is_current_stream_capturing()


def wait_for_gpus() -> bool:
    """Wait for all work on every stream of each GPU in use. Return False if this thread may not."""
    if not may_wait_for_gpus():
        return False
    ending = []
    while _ENDING:
        ending.append(_ENDING.popleft())
    is_in_use = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    try:
        for index in filter(is_in_use, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)
    finally:  # After a CUDA error no copy runs any more.
        for registration in ending:
            registration.unpin()
    return True


class Pinner:
    """Pins shared memory until that fails once. Pinning fills every page, so callers put it off."""

    def __init__(self, notices: Notices) -> None:
        self._notices, self._has_failed = notices, False

    def pin(self, address: int, size: int, memory: object) -> Registration | None:
        """Pin a range of `memory` for all GPUs, through the current one."""
        if self._has_failed:
            return None
        if not (status := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))):
            return Registration(address, memory)
        self._has_failed = True
        # The failure waits for the next kernel launch, which must not be the trainer's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
        self._notices.add(
            f"Shared memory cannot be pinned here (CUDA error {status}), so batches are copied "
            "once more on their way to the GPU, which is slower. Check `ulimit -l` and the job's "
            "memory. Some sandboxes forbid it.",
            topic="pinning",
        )
        return None


@functools.cache
def _side_stream_of(device: torch.device) -> torch.cuda.Stream:
    """Return the GPU's one side stream. More would hoard memory, which torch caches by stream."""
    with torch.cuda.device(device):
        return torch.cuda.Stream(device)


class SideStream:
    """Runs copies beside the trainer's work, and makes the trainer's stream wait for them.

    Plain "cuda" is the current GPU at each pass's start. Where that is 0, as in any new thread, it
    is `first_index`: the one that was current when the dataset was made. `queued` has an event for
    each of the last batches, which passes when the trainer's stream comes to that batch.
    """

    def __init__(
        self, device: torch.device, first_index: int, queued: deque[torch.cuda.Event]
    ) -> None:
        self._asked, self.device, self._first_index = device, device, first_index
        self.stream: torch.cuda.Stream | None = None
        self._copies, self._queued = Copies(), queued

    def bind(self) -> None:
        """Choose the GPU for a pass. This starts CUDA."""
        if self._asked.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device() or self._first_index)
        self.stream = _side_stream_of(self.device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make our GPU the current one. What is made here can be trained on in a later pass."""
        with torch.inference_mode(False), torch.cuda.device(self.device):
            yield

    @contextlib.contextmanager
    def keeping(self, memory: object) -> Iterator[torch.cuda.Event]:
        """Keep `memory` until what is queued here on the current stream has ended."""
        event = torch.cuda.Event(blocking=True)
        if memory is not None:
            self._copies.add(event, memory)
        try:
            yield event
        finally:
            event.record(torch.cuda.current_stream())

    @contextlib.contextmanager
    def copying(self, memory: object) -> Iterator[Upload]:
        """Queue work on the side stream. The caller adds what it makes to the upload's tensors."""
        assert self.stream is not None
        with self.current(), torch.cuda.stream(self.stream), self.keeping(memory) as event:
            yield Upload([], event, self.stream)

    def join(self, upload: Upload) -> None:
        """Make the upload's tensors safe to use on the trainer's stream."""
        with self.current():
            consumer = torch.cuda.current_stream()
            consumer.wait_event(upload.event)
            for tensor in upload.tensors:
                tensor.record_stream(consumer)

    def end_batch(self, most_copies: int) -> None:
        """Wait if the trainer is too far ahead of its GPU, or more copies than these still run."""
        with self.current():
            reached = torch.cuda.Event(blocking=True)
            reached.record(torch.cuda.current_stream())
            self._queued.append(reached)
            if len(self._queued) > QUEUED_BATCHES:
                self._queued.popleft().synchronize()
        self.release(most_copies)

    def release(self, most_copies: int) -> None:
        """Let go of the memory of copies that have ended, and wait while more than these run."""
        with self.current():
            self._copies.release(keep_at_most=most_copies)

    def close(self) -> None:
        """Wait for the copies, and free their memory even if CUDA raises, as none runs then."""
        copies, self._copies = self._copies, Copies()
        if self.stream is not None:
            with self.current():
                copies.release(keep_at_most=0)


class _Torch:
    """The `Backend` for images on a GPU. It uploads each constant once, with a copy that blocks."""

    values_at_once = 1 << 40

    def __init__(self, side: SideStream) -> None:
        self._side = side
        self._kept: dict[tuple[torch.device, object], torch.Tensor] = {}

    def _once(self, name: object, values: Callable[[], np.ndarray]) -> torch.Tensor:
        if (key := (self._side.device, name)) not in self._kept:
            self._kept[key] = torch.tensor(values(), device=self._side.device)
        return self._kept[key]

    def constant(self, values: np.ndarray) -> torch.Tensor:
        return self._once((values.shape, values.tobytes()), lambda: values)

    def noise(self, count: int) -> torch.Tensor:
        return self._once(count, lambda: normal_noise(count))

    def previous(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat([images[-1:], images[:-1]])


def _most_copies(received: ReceivedBatch) -> int:
    """Leave a slot over, or the batch that arrives in the last one would have to be copied out."""
    return max(received.spare_slots - 1, 0)


class Uploader:
    """Brings the batches of a `ZmqDataset` to a GPU, and makes their floats there."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        channels_last: bool,
        first_index: int,
        notices: Notices,
    ) -> None:
        self._side, self._pinner = SideStream(device, first_index, deque()), Pinner(notices)
        self._dtype, self._channels_last = dtype, channels_last
        self._backend = _Torch(self._side)
        self.copies = 0

    def bind(self) -> None:
        self._side.bind()

    def allocate(self, size: int) -> np.ndarray:
        with self._side.current():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def _pin(self, received: ReceivedBatch) -> bool:
        slots = received.slots
        if slots is None:
            return received.is_pinned
        if received.slot not in slots.pinned:
            with self._side.current():
                pinned = self._pinner.pin(received.data.ctypes.data, slots.size, slots.memory)
            if pinned is not None:
                slots.pinned[received.slot] = pinned.end_with(slots)
        return received.slot in slots.pinned

    def start(self, received: ReceivedBatch) -> Upload:
        if len(received.data) and not self._pin(received):
            staged = self.allocate(len(received.data))
            staged[:] = received.data
            received = dataclasses.replace(received, data=staged, slots=None)
            self.copies += 1
        with self._side.copying(received) as upload:
            upload.tensors.extend(self._upload(received))
        # A batch that is started ahead counts too, since a pass that is left early drops it.
        self._side.release(_most_copies(received))
        return upload

    def _upload(self, received: ReceivedBatch) -> list[torch.Tensor]:
        device, tensors = self._side.device, []
        for number, (array, field) in enumerate(received.layout):
            tensor = as_tensor(array, array.within(received.data)).to(device, non_blocking=True)
            if needs_floats(array, field, self._dtype):
                terms = channel_terms(array, received, self._channels_last)
                tensor = self._floats(tensor, terms, received.changes.get(number, []))
            elif array.widened:
                tensor = tensor.to(getattr(torch, array.widened))
            elif array.dtype == BITS:
                flags = (tensor[..., None] & self._backend.constant(_BIT_VALUES)).bool()
                tensor = flags.flatten(-2)[..., : array.shape[-1]].contiguous()
            tensors.append(tensor)
        return tensors

    def _floats(
        self, levels: torch.Tensor, terms: np.ndarray, changes: list[Change]
    ) -> torch.Tensor:
        """Convert the levels in one pass, and apply the changes, which need float32."""
        floats = torch.empty_like(levels, dtype=torch.float32 if changes else self._dtype)
        # With a value of 1, CUDA would fuse the product and the sum, and so differ from the CPU.
        negated, offset = (self._backend.constant(term) for term in (-terms[0], terms[1]))
        torch.addcmul(offset, levels, negated, value=-1, out=floats)
        for change in changes:
            change.apply(floats.movedim(3, 1) if self._channels_last else floats, self._backend)
        return floats.to(self._dtype)

    def finish(self, received: ReceivedBatch, started: Upload | None) -> list[torch.Tensor]:
        if started is None or started.stream is not self._side.stream:
            started = self.start(received)
        self._side.join(started)
        self._side.end_batch(_most_copies(received))
        return started.tensors

    def flags(self, values: np.ndarray) -> torch.Tensor:
        # A copy from pageable memory would wait for all that the trainer has queued.
        with self._side.current():
            return torch.from_numpy(values).pin_memory().to(self._side.device, non_blocking=True)

    def close(self) -> None:
        self._backend = _Torch(self._side)
        self._side.close()
