"""Copies to a GPU: from pinned memory, on a side stream, without blocking the trainer."""

import contextlib
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from loader_client.link import Parcel
from loader_client.slots import Slots
from loader_client.tensors import as_tensor, channel_terms, needs_floats


class Copies:
    """Keeps each copy's host memory, and so its slot, until the event after the copy has passed."""

    def __init__(self) -> None:
        self._running: deque[tuple[Any, Any]] = deque()

    def add(self, event: Any, memory: Any) -> None:
        self._running.append((event, memory))

    def release(self, keep_at_most: int) -> None:
        """Let go of those that have ended, and wait for the oldest while there are too many."""
        while self._running and (len(self._running) > keep_at_most or self._running[0][0].query()):
            self._running[0][0].synchronize()
            self._running.popleft()


def _unpin(device: torch.device, address: int, memory: object) -> None:
    """`memory` is an argument so that it stays mapped until now."""
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


class Uploader:
    def __init__(self, device: torch.device, dtype: torch.dtype, channels_last: bool) -> None:
        self._device, self._dtype, self._channels_last = device, dtype, channels_last
        self._stream = torch.cuda.Stream(device)
        self._copies = Copies()
        self._pinned: weakref.WeakKeyDictionary[Slots, bool] = weakref.WeakKeyDictionary()
        self._terms: dict[Any, torch.Tensor] = {}
        self.copies = 0

    def allocate(self, size: int) -> np.ndarray:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def _pin(self, slots: Slots) -> bool:
        if slots not in self._pinned:
            assert slots.memory is not None
            address = np.frombuffer(slots.memory, np.uint8).ctypes.data
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(address, len(slots.memory), 0)
                self._pinned[slots] = int(status) == 0
                if self._pinned[slots]:
                    weakref.finalize(
                        slots, _unpin, self._device, address, slots.memory
                    ).atexit = False
                else:
                    # The failure waits for the next kernel launch, which must not be the trainer's.
                    with contextlib.suppress(RuntimeError):
                        torch.ones(1, device=self._device)
        return self._pinned[slots]

    def start(self, parcel: Parcel) -> tuple[list[torch.Tensor], Any]:
        data = parcel.data
        if parcel.slots is not None and not self._pin(parcel.slots):
            data = self.allocate(len(data))
            data[:] = parcel.data
            self.copies += 1
        tensors = []
        with torch.cuda.stream(self._stream):
            for array in parcel.arrays:
                tensor = as_tensor(array, array.within(data)).to(self._device, non_blocking=True)
                if needs_floats(array, self._dtype):
                    affine = parcel.affines[max(array.view, 0)]
                    factor, offset = self._on_device(
                        channel_terms(array, affine, self._channels_last)
                    )
                    # Two kernels, so that nothing fuses the multiplication with the addition.
                    tensor = tensor.float().mul_(factor).add_(offset).to(self._dtype)
                tensors.append(tensor)
            event = self._stream.record_event()
        self._copies.add(event, data)
        return tensors, event

    def _on_device(self, terms: np.ndarray) -> torch.Tensor:
        key = terms.tobytes()
        if key not in self._terms:
            self._terms[key] = torch.tensor(terms, device=self._device)
        return self._terms[key]

    def finish(self, parcel: Parcel, started: Any) -> list[torch.Tensor]:
        tensors, event = started or self.start(parcel)
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(consumer)
        self._copies.release(keep_at_most=max(parcel.spare_slots - 1, 0))
        return tensors

    def flags(self, values: np.ndarray) -> torch.Tensor:
        # A copy from pageable memory would wait for all that the trainer has queued.
        with torch.cuda.device(self._device):
            return torch.from_numpy(values).pin_memory().to(self._device, non_blocking=True)

    def close(self) -> None:
        self._copies.release(keep_at_most=0)
