"""`ds.sampler`: the dataset's order in the shape that trainers know from a `DataLoader`."""

import dataclasses
from collections.abc import Callable, Iterator, Sized
from typing import Any

from loader_client.order.epochs import Epochs


class SamplerView:
    """This rank's sample numbers within the samples in use, for the epoch of the next pass.

    With `sampler=`, all but `set_epoch` is that sampler's.
    """

    def __init__(self, set_epoch: Callable[[int], None], epochs: Epochs) -> None:
        self.set_epoch, self._epochs = set_epoch, epochs

    def __len__(self) -> int:
        if self._epochs.sampler is not None:
            users = self._epochs.sampler.sampler
            if not isinstance(users, Sized):
                raise TypeError(f"object of type {type(users).__name__!r} has no len()")
            return len(users)
        order = self._epochs.order()
        return -(-order.count // order.world_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[int]:
        if self._epochs.sampler is not None:
            return iter(self._epochs.sampler.sampler)
        order = dataclasses.replace(self._epochs.order(), part=None, drop_last=False)
        steps = order.steps(self._epochs.cursor.mark.coming[0], 0)
        return (number for step in steps for number in step.indices.tolist())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._epochs.sampler is None:
            raise AttributeError(f"ZmqDataset's sampler has no {name!r}.")
        return getattr(self._epochs.sampler.sampler, name)
