"""Copies to a GPU: from pinned memory, on a side stream, without blocking the trainer.

CUDA is untouched until a pass begins, since trainers fork and choose their GPU after they have
made their datasets. Every call is made with our device current, or it would make a context on
GPU 0.
"""

import contextlib
import dataclasses
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from loader_client.delivery.host import as_tensor, channel_terms, needs_floats
from loader_client.protocol.notices import Notices
from loader_client.transport.received import ReceivedBatch

# Batches that the trainer has taken and its GPU has yet to come to. Each takes GPU memory.
QUEUED_BATCHES = 3
_PORTABLE = 1


def device_in_use(device: torch.device) -> int:
    """The current GPU, if the trainer has started CUDA."""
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
    tensors: list[torch.Tensor]
    event: torch.cuda.Event
    stream: torch.cuda.Stream


def _unpin(device: torch.device, address: int, memory: object) -> None:
    """`memory` is an argument so that it stays mapped until now."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


class Uploader:
    """Plain "cuda" is the current GPU at each pass's start. Where that is 0, as in any new thread,
    it is `first_index`: the one that was current when the dataset was made.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        channels_last: bool,
        first_index: int,
        notices: Notices,
    ) -> None:
        self._asked, self._device, self._first_index = device, device, first_index
        self._dtype, self._channels_last, self._notices = dtype, channels_last, notices
        self._stream: torch.cuda.Stream | None = None
        self._copies = Copies()
        self._handed_over: deque[torch.cuda.Event] = deque()
        self._terms: dict[bytes, torch.Tensor] = {}
        self._can_pin = True
        self.copies = 0

    def bind(self) -> None:
        device = self._asked
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device() or self._first_index)
        if self._stream is None or device != self._device:
            with torch.cuda.device(device):
                self._device, self._stream, self._terms = device, torch.cuda.Stream(device), {}

    def allocate(self, size: int) -> np.ndarray:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def _pin(self, received: ReceivedBatch) -> bool:
        """Pinning fills every page, so a slot is pinned only once it is used."""
        slots = received.slots
        if slots is None:
            return received.is_pinned
        if received.slot not in slots.pinned and self._can_pin:
            address = received.data.ctypes.data
            status = int(torch.cuda.cudart().cudaHostRegister(address, slots.size, _PORTABLE))
            if status == 0:
                unpin = weakref.finalize(slots, _unpin, self._device, address, slots.memory)
                unpin.atexit, slots.pinned[received.slot] = False, unpin
            else:
                self._give_up_pinning(status)
        return received.slot in slots.pinned

    def _give_up_pinning(self, status: int) -> None:
        self._can_pin = False
        # The failure waits for the next kernel launch, which must not be the trainer's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device)
        self._notices.add(
            f"Shared memory cannot be pinned here (CUDA error {status}), so batches are copied "
            "once more on their way to the GPU, which is slower. Check `ulimit -l` and the job's "
            "memory. Some sandboxes forbid it."
        )

    def start(self, received: ReceivedBatch) -> Upload:
        assert self._stream is not None
        # The batch may be for a pass that trains, while this one runs under inference_mode.
        with torch.inference_mode(False), torch.cuda.device(self._device):
            if len(received.data) and not self._pin(received):
                staged = self.allocate(len(received.data))
                staged[:] = received.data
                received = dataclasses.replace(received, data=staged, slots=None)
                self.copies += 1
            with torch.cuda.stream(self._stream):
                event = torch.cuda.Event(blocking=True)
                self._copies.add(event, received)
                try:
                    return Upload(self._upload(received), event, self._stream)
                finally:
                    event.record(self._stream)

    def _upload(self, received: ReceivedBatch) -> list[torch.Tensor]:
        tensors = []
        for array, field in received.layout:
            tensor = as_tensor(array, array.within(received.data)).to(
                self._device, non_blocking=True
            )
            if needs_floats(array, field, self._dtype):
                terms = channel_terms(array, received, self._channels_last)
                factor, offset = self._on_device(terms)
                # Two kernels, so that nothing fuses the multiplication with the addition.
                tensor = tensor.float().mul_(factor).add_(offset).to(self._dtype)
            tensors.append(tensor)
        return tensors

    def _on_device(self, terms: np.ndarray) -> torch.Tensor:
        key = terms.tobytes()
        if key not in self._terms:
            self._terms[key] = torch.tensor(terms, device=self._device)
        return self._terms[key]

    def finish(self, received: ReceivedBatch, started: Upload | None) -> list[torch.Tensor]:
        if started is None or started.stream is not self._stream:
            started = self.start(received)
        with torch.cuda.device(self._device):
            consumer, reached = torch.cuda.current_stream(), torch.cuda.Event(blocking=True)
            consumer.wait_event(started.event)
            for tensor in started.tensors:
                tensor.record_stream(consumer)
            reached.record(consumer)
            self._handed_over.append(reached)
            if len(self._handed_over) > QUEUED_BATCHES:
                self._handed_over.popleft().synchronize()
            self._copies.release(keep_at_most=max(received.spare_slots - 1, 0))
        return started.tensors

    def flags(self, values: np.ndarray) -> torch.Tensor:
        # A copy from pageable memory would wait for all that the trainer has queued.
        with torch.cuda.device(self._device):
            return torch.from_numpy(values).pin_memory().to(self._device, non_blocking=True)

    def close(self) -> None:
        """After a CUDA error no copy runs any more, so their memory goes in either case."""
        copies, self._copies, self._terms = self._copies, Copies(), {}
        self._handed_over.clear()
        if self._stream is not None:
            with torch.cuda.device(self._device):
                copies.release(keep_at_most=0)
