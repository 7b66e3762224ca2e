"""torch's `DataLoader`, with images from a cache and batches in reused shared memory."""

import ctypes
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from loader_client import arguments
from loader_client.delivery.cuda import device_in_use
from loader_client.dropin.ledger import Ledger, cause_of
from loader_client.protocol.errors import LoaderError

_Sample = TypeVar("_Sample", covariant=True)
_REBUILT = (
    "A loader_client.DataLoader was rebuilt as torch's DataLoader, so it gives the same batches at "
    "torch's speed. With Accelerate, use loader_client.integrations.accelerate.prepare and "
    "loader_client.integrations.accelerate.skip_first_batches. With Hugging Face's Trainer, use "
    "loader_client.integrations.transformers.Trainer."
)


class WarningCollate:
    """A `collate_fn` that stands for `function`, and warns once if torch's own loader calls it.

    Our loader calls `function` directly. Attributes are read and written on `function`, because
    trainers keep state on their collators.
    """

    __slots__ = ("__weakref__", "_warned", "function")
    function: Any

    def __init__(self, function: Any, warned: ctypes.c_bool | None = None) -> None:
        self.function = function.function if isinstance(function, WarningCollate) else function
        # The flag is in shared memory, since each epoch's workers are new processes.
        self._warned = multiprocessing.RawValue(ctypes.c_bool) if warned is None else warned

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "torch.utils.data._utils.fetch" and not self._warned.value:
            self._warned.value = True
            warnings.warn_explicit(_REBUILT, UserWarning, "loader_client", 0)
        return self.function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self.function, name, value)

    def __eq__(self, other: object) -> bool:
        return self.function == (other.function if isinstance(other, WarningCollate) else other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __repr__(self) -> str:
        return repr(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only for a process that is being started.
        is_starting = multiprocessing.context.get_spawning_popen()
        return WarningCollate, (self.function, self._warned if is_starting else None)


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
        self._ledger = Ledger(cause_of()[1])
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
        name, cache = type(self.dataset).__name__, self._keywords["cache"]
        return "\n".join([f"DataLoader of {name}, with cache={cache!r}.", *self._ledger.describe()])
