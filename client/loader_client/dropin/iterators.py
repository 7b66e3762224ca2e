"""torch's two iterators, with our fetcher inside. They open each parcel for the trainer."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader

from loader_client.delivery import cuda, forks
from loader_client.dropin import devices, drawing, fetchers, hooks, parcels
from loader_client.dropin.arena import Arena

if TYPE_CHECKING:
    from loader_client.dropin.loader import DataLoader

# A worker's slots beyond its prefetched batches: for those that the trainer holds or has dropped.
_SPARE_SLOTS = 4


class _Settings:
    """A loader as torch's iterators see it, with some attributes replaced."""

    def __init__(self, loader: "DataLoader[Any]", **replaced: object) -> None:
        self._loader = loader
        vars(self).update(replaced, collate_fn=loader.collate_fn.function)
        if loader._target_device.type != "cpu":
            self.pin_memory = False  # What is to leave the host is pinned on its way, if at all.

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


class _Opening:
    """What both iterators do with a parcel. `_side` is None unless batches go to a GPU."""

    def _prepare(self, loader: "DataLoader[Any]") -> fetchers.FetchOptions:
        self._ledger, self._device = loader._ledger, loader._target_device
        self._side = None
        if self._device.type == "cuda":
            self._side = cuda.SideStream(self._device, loader._first_gpu, self._ledger.queued)
        hooks.READERS.search(again=True)
        hooks.TENSORS.search(again=True)
        cache, bound = loader._keywords["cache"], loader._keywords["cache_bytes"]
        ticket = self._ledger.ticket(bound) if cache else None
        self._uses_blocks = cache == "blocks"
        return fetchers.FetchOptions(ticket, self._uses_blocks, self._device.type != "cpu")

    def _open(self, parcel: parcels.Parcel) -> Any:
        # The batch is replaced in the parcel, so that `hand_over` sees what is left in the slot.
        if self._side is not None:
            parcel.batch = devices.uploaded(parcel.batch, parcel.slot, self._side)
        elif self._device.type != "cpu":
            parcel.batch = devices.moved(parcel.batch, self._device)
        if parcel.slot is not None:
            parcel.slot.hand_over()
        if parcel.report.has_drawn:
            # Later workers inherit the kernels, and need not each load them in each epoch.
            drawing.load_kernels(self._uses_blocks)
        self._ledger.add(parcel.report)
        self._ledger.notices.give()
        return parcel.batch


class LocalIterator(_Opening, dataloader._SingleProcessDataLoaderIter):
    """It fetches in the trainer's own process."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        options = self._prepare(loader)
        super().__init__(_Settings(loader))
        self._dataset_fetcher: Any = fetchers.InterceptingFetcher(
            self._dataset_fetcher, options, parcels.LocalPacker()
        )
        if self._side is not None:
            self._side.bind()

    def _next_data(self) -> Any:
        return self._open(super()._next_data())


def _arena_for(loader: "DataLoader[Any]") -> Arena | None:
    """Return the loader's idle arena or a new one. Without one, batches travel as under torch."""
    shape = loader.num_workers, (loader.prefetch_factor or 0) + _SPARE_SLOTS
    with contextlib.suppress(IndexError):
        arena: Arena = loader._ledger.idle_arenas.pop()
        if (arena.workers, arena.slots_each) == shape and not arena.is_inherited:
            arena.restart()
            return arena
    with contextlib.suppress(OSError):
        return Arena(*shape)
    return None


class WorkerIterator(_Opening, dataloader._MultiProcessingDataLoaderIter):
    """It has an arena to itself while its workers run, and then leaves that to the next pass."""

    _arena: Arena | None = None
    _shutdown = True  # It stays so if torch's constructor is never reached.

    def __init__(self, loader: "DataLoader[Any]") -> None:
        options = self._prepare(loader)
        self._pinner = cuda.Pinner(self._ledger.notices)
        self._arena = arena = _arena_for(loader)
        if arena is not None:
            arena.pinner = self._pinner if self._side is not None else None
        start = functools.partial(fetchers.start_worker, options, arena, loader.worker_init_fn)
        with forks.sharing() as self._inherited:
            super().__init__(_Settings(loader, worker_init_fn=start))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch calls this at the start of each pass, when the workers have been forked."""
        super()._reset(loader, first_iter)
        if self._side is not None:
            self._side.bind()

    def _collect(self) -> None:
        if self._arena is not None:
            self._arena.collect()

    def _get_data(self) -> Any:
        self._collect()
        return super()._get_data()

    def _next_data(self) -> Any:
        if self._arena is not None and self._pin_memory and torch.cuda.is_initialized():
            # A thread that may not wait for the GPUs could never free a pinned slot that it lent.
            self._arena.pinner = self._pinner if cuda.may_wait_for_gpus() else None
        self._collect()
        batch = self._open(super()._next_data())
        self._collect()
        return batch

    def _shutdown_workers(self) -> None:
        was_running = not self._shutdown
        super()._shutdown_workers()
        if not (was_running and self._shutdown):
            return
        self._task_info: dict[int, Any] = {}  # Batches that came early would keep their slots.
        if self._side is not None:
            try:
                self._side.close()
            except RuntimeError:  # The trainer's next call reports a CUDA error.
                return
        if not any(worker.is_alive() for worker in self._workers):
            self._ledger.idle_arenas[:] = [self._arena] if self._arena else []
            self._arena, self._inherited = None, []
