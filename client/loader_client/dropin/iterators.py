"""torch's two iterators, with our fetcher inside. They open each parcel for the trainer."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from torch.utils.data import dataloader

from loader_client.delivery import forks
from loader_client.dropin import devices, fetchers, parcels
from loader_client.dropin.arena import Arena
from loader_client.dropin.hooks import HOOKS

if TYPE_CHECKING:
    from loader_client.dropin.loader import DataLoader

# A worker's slots beyond its prefetched batches: for those that the trainer holds or has dropped.
_SPARE_SLOTS = 4


class _Settings:
    """A loader as torch's iterators see it, with some attributes replaced."""

    def __init__(self, loader: "DataLoader", **replaced: object) -> None:
        self._loader = loader
        vars(self).update(replaced, collate_fn=loader.collate_fn.function)

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)


class _Opening:
    def _prepare(self, loader: "DataLoader") -> fetchers.FetchOptions:
        self._ledger, self._device = loader._ledger, loader._device
        HOOKS.search(again=True)
        ticket = self._ledger.ticket(loader.cache_bytes) if loader.cache else None
        self._uses_blocks = loader.cache == "blocks"
        return fetchers.FetchOptions(ticket, self._uses_blocks, self._device.type != "cpu")

    def _open(self, parcel: parcels.Parcel) -> Any:
        self._ledger.add(parcel.report, self._uses_blocks)
        if self._device.type == "cpu":
            return parcel.batch
        return devices.moved(parcel.batch, self._device)


class LocalIterator(_Opening, dataloader._SingleProcessDataLoaderIter):
    def __init__(self, loader: "DataLoader") -> None:
        options = self._prepare(loader)
        super().__init__(_Settings(loader))
        self._dataset_fetcher = fetchers.InterceptingFetcher(
            self._dataset_fetcher, options, parcels.LocalPacker()
        )

    def _next_data(self) -> Any:
        return self._open(super()._next_data())


class WorkerIterator(_Opening, dataloader._MultiProcessingDataLoaderIter):
    _arena: Arena | None = None
    _shutdown = True  # It stays so if torch's constructor is never reached.

    def __init__(self, loader: "DataLoader") -> None:
        options = self._prepare(loader)
        shape = loader.num_workers, (loader.prefetch_factor or 0) + _SPARE_SLOTS
        self._idle_arenas = loader._idle_arenas
        arena = self._idle_arenas.pop() if self._idle_arenas else None
        if arena is None or (arena.workers, arena.slots_each) != shape:
            with contextlib.suppress(OSError):  # Batches then travel as under torch.
                arena = None
                arena = Arena(*shape)
        if arena is not None:
            arena.restart()
        self._arena = arena
        start = functools.partial(fetchers.start_worker, options, arena, loader.worker_init_fn)
        with forks.sharing() as self._inherited:
            super().__init__(_Settings(loader, worker_init_fn=start))

    def _get_data(self) -> Any:
        if self._arena is not None:
            self._arena.collect()
        return super()._get_data()

    def _next_data(self) -> Any:
        if self._arena is not None:
            self._arena.collect()
        return self._open(super()._next_data())

    def _shutdown_workers(self) -> None:
        was_running = not self._shutdown
        super()._shutdown_workers()
        if was_running and self._shutdown and not any(w.is_alive() for w in self._workers):
            self._idle_arenas[:] = [self._arena] if self._arena else []
            self._arena, self._inherited = None, []
