"""torch's two iterators and its fetcher, which run with our hooks in place and carry parcels."""

import contextlib
import functools
import gc
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import _DatasetKind, dataloader

from loader_client.delivery import cuda, forks
from loader_client.dropin import devices, drawing, hooks
from loader_client.dropin.fetch import THREAD, Fetch
from loader_client.dropin.parcels import Arena, Parcel, SlotWriter
from loader_client.transport.slots import Recycler
from loader_server import machine

# A worker's slots beyond its prefetched batches: for those that the trainer holds or has dropped.
_SPARE_SLOTS = 4


class InterceptingFetcher:
    """Wraps torch's fetcher, runs it with our hooks in place, and gives each batch as a `Parcel`.

    `ticket` is that of the loader's lease on the image cache, or None for no cache. With
    `sends_levels`, deferred floats travel as uint8, to be finished on a device.
    """

    _writer: SlotWriter | None = None
    _had_images = True

    def __init__(self, ticket: Any, uses_blocks: bool, sends_levels: bool) -> None:
        self._ticket, self._uses_blocks, self._sends_levels = ticket, uses_blocks, sends_levels
        self._take: Callable[[int], Any] = Recycler().take

    @functools.cached_property
    def _cache(self) -> Any:
        from loader_server.image_cache.cache import ImageCache

        return self._ticket and ImageCache(self._ticket)

    def wrap(self, fetcher: Any) -> Self:
        self._fetcher, self._places = fetcher, hooks.READERS.places_of(fetcher.dataset)
        self._is_iterable, self._spare_images = hasattr(fetcher, "dataset_iter"), 0
        return self

    def start_worker(self, arena: Arena | None, user_init: Any, worker: int) -> None:
        """Make torch's worker loop fetch through this object. This is the `worker_init_fn`."""
        machine.keep_freed_memory()
        gc.freeze()  # A full collection would copy every page of objects that the fork has shared.
        create, self._writer = _DatasetKind.create_fetcher, SlotWriter(arena, worker)
        self._take = self._writer.take

        def create_ours(*args: Any) -> object:
            # The user's dataset may run loaders of its own.
            is_ours = sys._getframe(1).f_code.co_name == "_worker_loop"
            return self.wrap(create(*args)) if is_ours else create(*args)

        _DatasetKind.create_fetcher = staticmethod(create_ours)  # type: ignore[method-assign]
        if user_init is not None:
            user_init(worker)

    def _count_plain(self, fetch: Fetch, samples: int, images: int) -> None:
        """Count those of the samples for which no image was read, at one image for each."""
        spare = self._spare_images + images - samples
        fetch.plain += -spare if spare < 0 else 0
        # An iterable dataset may read ahead, so its further images count for later samples.
        self._spare_images = spare if spare > 0 and self._is_iterable else 0

    def _counting(self, indices: Iterable[object], fetch: Fetch) -> Iterator[object]:
        for index in indices:
            before = fetch.images
            yield index
            self._count_plain(fetch, 1, fetch.images - before)

    def _get(self, indices: Any, fetch: Fetch) -> object:
        fetcher = self._fetcher
        # Counting sample by sample would slow down a dataset that has no images.
        is_counted = self._had_images and not getattr(fetcher.dataset, "__getitems__", None)
        if fetcher.auto_collation and (is_counted or self._is_iterable):
            batch = fetcher.fetch(self._counting(indices, fetch))
        else:
            samples = operator.length_hint(indices) if fetcher.auto_collation else 1
            batch = fetcher.fetch(indices)
            self._count_plain(fetch, samples, fetch.images)
        self._had_images = fetch.images > 0
        return devices.narrowed(batch) if self._sends_levels and fetch.images else batch

    def fetch(self, indices: object) -> object:
        cache, writer, outer = self._cache, self._writer, THREAD.fetch
        if writer:
            writer.begin()
        fetch = Fetch(cache, self._uses_blocks, self._take, hooks.TENSORS.acquire)
        with cache.reading() if cache else contextlib.nullcontext():
            try:
                hooks.READERS.acquire(self._places)
                THREAD.fetch = fetch
                batch = self._get(indices, fetch)
            finally:
                try:
                    fetch.finish()
                finally:
                    THREAD.fetch = outer
                    hooks.READERS.release(self._places)
                    if fetch.images:
                        hooks.TENSORS.release()
        return (writer.pack if writer else Parcel)(batch, fetch.report())


class _LoaderView:
    """A loader as torch's iterators see it, with some attributes replaced."""

    def __init__(self, loader: Any, **replaced: object) -> None:
        vars(self).update(replaced, _loader=loader, collate_fn=loader.collate_fn.function)
        if loader._target_device.type != "cpu":
            self.pin_memory = False  # What is to leave the host is pinned on its way, if at all.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _Opening:
    """Sets up either iterator and opens its parcels. `_side` is a GPU's copy stream, or None."""

    def _prepare(self, loader: Any) -> InterceptingFetcher:
        self._ledger, self._device, self._side = loader._ledger, loader._target_device, None
        if self._device.type == "cuda":
            self._side = cuda.SideStream(self._device, loader._first_gpu, self._ledger.queued)
        hooks.READERS.search(again=True)
        hooks.TENSORS.search(again=True)
        cache, bound = loader._keywords["cache"], loader._keywords["cache_bytes"]
        ticket, self._uses_blocks = cache and self._ledger.ticket(bound), cache == "blocks"
        return InterceptingFetcher(ticket, self._uses_blocks, self._device.type != "cpu")

    def _open(self, parcel: Parcel) -> Any:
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
        return parcel.batch


class LocalIterator(_Opening, dataloader._SingleProcessDataLoaderIter):
    """Fetches in the trainer's own process."""

    def __init__(self, loader: Any) -> None:
        fetcher = self._prepare(loader)
        super().__init__(_LoaderView(loader))
        self._dataset_fetcher: Any = fetcher.wrap(self._dataset_fetcher)
        if self._side is not None:
            self._side.bind()

    def _next_data(self) -> Any:
        return self._open(super()._next_data())


def _arena_for(loader: Any) -> Arena | None:
    """Return the loader's idle arena or a new one. Without one, batches travel as under torch."""
    shape = loader.num_workers, (loader.prefetch_factor or 0) + _SPARE_SLOTS
    with contextlib.suppress(IndexError):
        arena: Arena = loader._ledger.idle_arenas.pop()
        if arena.shape == shape and arena.owner == os.getpid():
            arena.restart()
            return arena
    with contextlib.suppress(OSError):
        return Arena(*shape)
    return None


class WorkerIterator(_Opening, dataloader._MultiProcessingDataLoaderIter):
    """Fetches in workers. It owns an arena while they run, and leaves that to the next pass."""

    _arena: Arena | None = None
    _shutdown = True  # It stays so if torch's constructor is never reached.

    def __init__(self, loader: Any) -> None:
        fetcher, self._pinner = self._prepare(loader), cuda.Pinner(self._ledger.notices)
        self._arena = arena = _arena_for(loader)
        if arena is not None:
            arena.pinner = self._pinner if self._side is not None else None
        start = functools.partial(fetcher.start_worker, arena, loader.worker_init_fn)
        with forks.sharing() as self._inherited:
            super().__init__(_LoaderView(loader, worker_init_fn=start))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start a pass. torch calls this when the workers have been forked."""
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
