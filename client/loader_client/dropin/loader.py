"""torch's `DataLoader`, with images from a cache and batches in reused shared memory."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from loader_client import arguments
from loader_client.delivery.cuda import device_in_use
from loader_client.dropin import blame
from loader_client.dropin.ledger import Ledger
from loader_client.dropin.rebuilt import WarningCollate
from loader_client.protocol.errors import LoaderError

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_Sample]):
    """Gives the batches that torch's `DataLoader` gives for the same arguments and seed, sooner.

    Your `Dataset`, sampler and `collate_fn` run as they are. Decoded images are kept in a cache
    that all jobs on the machine share, and Pillow's crops, resizes and mirrors are drawn straight
    into the batch. Beside torch's arguments, it takes these:

    Args:
        device: Where the tensors go. Left out, they stay on the CPU.
        cache: "exact" keeps decoded pixels. "blocks" keeps JPEGs that are deferred in a lossy code
            of about a quarter of that size. None keeps nothing.
        cache_bytes: The most that the cache may take. Left out, it is half of the job's memory
            or half of the free disk, whichever is less.
    """

    collate_fn: WarningCollate

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: arguments.Device = None,
        cache: str | None = "exact",
        cache_bytes: int | None = None,
    ) -> None:
        if cache not in ("exact", "blocks", None):
            raise LoaderError(f'cache={cache!r} is unknown. Pass "exact", "blocks" or None.')
        is_number = isinstance(cache_bytes, int | float) and not isinstance(cache_bytes, bool)
        if cache_bytes is not None and not (is_number and 0 <= cache_bytes < 2**63):
            raise LoaderError(
                f"cache_bytes={cache_bytes!r} is not a size. Pass a number of bytes, such as "
                "20 * 2**30, or leave it out."
            )
        target, bound = arguments.device_of(device), cache_bytes and int(cache_bytes)
        self._keywords: dict[str, Any] = {"device": device, "cache": cache, "cache_bytes": bound}
        self._target_device, self._first_gpu = target, device_in_use(target)
        # Lightning reads them by name. A subclass may have uses of its own for these names.
        vars(self).update(self._keywords | vars(self))
        self._ledger = Ledger(blame.cause_of().place)
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # torch before 2.6 has no such argument, and keeps the order.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, WarningCollate(value) if name == "collate_fn" else value)

    def share_with(self, other: "DataLoader[Any]") -> None:
        """Count into the stats of the loader that this one was rebuilt from, and use its lease."""
        self._ledger = other._ledger

    def _get_iterator(self) -> Any:
        from loader_client.dropin import iterators

        if self.num_workers == 0:
            return iterators.LocalIterator(self)
        self.check_worker_number_rationality()
        return iterators.WorkerIterator(self)

    def stats(self) -> dict[str, int]:
        """Return counts over all batches that have been handed out, and the cache's size.

        `deferred` counts images that were drawn straight into a batch, `drawn_early` those whose
        pixels your code needed sooner, and `cached` those read through OpenCV or torchvision.
        `plain` counts samples in which no image was read.
        """
        return self._ledger.stats()

    def __str__(self) -> str:
        title = (
            f"DataLoader of {type(self.dataset).__name__}, with cache={self._keywords['cache']!r}."
        )
        return "\n".join([title, *self._ledger.describe()])
