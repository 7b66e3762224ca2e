"""Run torch's fetcher with our hooks in place, in a worker or in the trainer's own process."""

import contextlib
import dataclasses
import functools
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import _DatasetKind

from loader_client.dropin import devices, hooks, parcels
from loader_client.dropin.arena import Arena, SlotWriter
from loader_client.dropin.fetch import THREAD, Fetch
from loader_server import machine


@dataclasses.dataclass(frozen=True)
class FetchOptions:
    """What a fetcher needs of its loader.

    Attributes:
        ticket: The ticket of the loader's lease on the image cache, or None for no cache.
        sends_levels: Whether deferred floats travel as uint8, to be finished on a device.
    """

    ticket: Any
    uses_blocks: bool
    sends_levels: bool

    @functools.cached_property
    def cache(self) -> Any:
        from loader_server.image_cache.cache import ImageCache

        return None if self.ticket is None else ImageCache(self.ticket)

    def __reduce__(self) -> tuple[Any, ...]:
        return FetchOptions, (self.ticket, self.uses_blocks, self.sends_levels)


class _Samples:
    """A dataset or its iterator, which counts the samples in which no image is read."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._spare_images = 0

    @property
    def __getitems__(self) -> Callable[[Any], object] | None:
        return self._get_many if getattr(self._source, "__getitems__", None) else None

    def _counted(self, count: int, get: Callable[..., object], *args: object) -> object:
        """Where samples are read together or ahead, each image is taken for one sample's."""
        fetch = THREAD.fetch
        assert fetch is not None
        before = fetch.images
        result = get(*args)
        spare = self._spare_images + fetch.images - before - count
        fetch.plain += max(-spare, 0)
        self._spare_images = max(spare, 0) if get is next else 0
        return result

    def __getitem__(self, index: object) -> object:
        return self._counted(1, operator.getitem, self._source, index)

    def __next__(self) -> object:
        return self._counted(1, next, self._source)

    def _get_many(self, indices: Any) -> object:
        return self._counted(len(indices), self._source.__getitems__, indices)


class InterceptingFetcher:
    """It gives a `Parcel` for each batch that torch's `fetcher` gives."""

    def __init__(self, fetcher: Any, options: FetchOptions, packer: parcels.Packer) -> None:
        self._fetcher, self._options, self._packer = fetcher, options, packer
        self._places = hooks.READERS.places_of(fetcher.dataset)
        self._dataset, self._counter = fetcher.dataset, _Samples(fetcher.dataset)
        self._is_map = not hasattr(fetcher, "dataset_iter")
        if self._is_map:
            fetcher.dataset = self._counter
        else:
            fetcher.dataset_iter = _Samples(fetcher.dataset_iter)

    def _get(self, indices: Any, fetch: Fetch) -> object:
        """Samples are counted one by one only while they have images, which dwarf that cost."""
        batch = self._fetcher.fetch(indices)
        if self._is_map:
            if self._fetcher.dataset is not self._counter:
                count = operator.length_hint(indices) if self._fetcher.auto_collation else 1
                fetch.plain = max(count - fetch.images, 0)
            self._fetcher.dataset = self._counter if fetch.images else self._dataset
        return devices.narrowed(batch) if self._options.sends_levels and fetch.images else batch

    def fetch(self, indices: object) -> object:
        cache, outer = self._options.cache, THREAD.fetch
        fetch = Fetch(cache, self._options.uses_blocks, self._packer.begin(), hooks.TENSORS.acquire)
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
        fetch.report.failure = fetch.report.failure or (cache.failure if cache else "")
        return self._packer.pack(batch, fetch.report)


def start_worker(
    options: FetchOptions, arena: Arena | None, user_init: Callable[[int], None] | None, worker: int
) -> None:
    """This is the `worker_init_fn`. It makes torch's worker loop create fetchers of ours."""
    machine.keep_freed_memory()
    gc.freeze()  # A full collection would copy every page of objects that the fork has shared.
    create = _DatasetKind.create_fetcher
    packer = parcels.SharingPacker(SlotWriter(arena, worker) if arena else None)

    def create_ours(kind: int, dataset: object, *args: object) -> object:
        fetcher = create(kind, dataset, *args)
        # The user's dataset may run loaders of its own.
        is_ours = sys._getframe(1).f_code.co_name == "_worker_loop"
        return InterceptingFetcher(fetcher, options, packer) if is_ours else fetcher

    _DatasetKind.create_fetcher = staticmethod(create_ours)  # type: ignore[method-assign]
    if user_init is not None:
        user_init(worker)
