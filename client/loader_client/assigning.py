"""What assigning to a dataset's attributes does.

Three of its arguments can be assigned. A subclass may keep anything under the other arguments'
names, and under all of them before it calls our `__init__`.
"""

import warnings
from collections.abc import Sequence

from loader_client.ops import Op
from loader_client.protocol.errors import LoaderError
from loader_client.recipes.convert import Transform, as_ops

CHANGED_IN_VAIN = (
    "The transform was changed after it was given, and the batches do not follow that. Assign it "
    "again: ds.transform = transform."
)
_ASSIGNABLE = frozenset(("transform", "indices", "batch_size"))
_FIXED = frozenset(
    ("source", "shuffle", "seed", "drop_last", "split", "weights", "sampler", "batch_sampler")
    + ("rank", "world_size", "fields", "device", "dtype", "memory_format", "prefetch", "timeout")
)


def is_only_stored(name: str, is_initialised: bool) -> bool:
    """Return whether the value goes into the instance's dict, past any property of that name."""
    return name in _FIXED or name == "dataset" or name in _ASSIGNABLE and not is_initialised


def has_changed(transform: Transform, chain: Sequence[Op]) -> bool:
    """Return whether a transform that a `DataLoader` would follow no longer gives this chain."""
    try:
        return callable(transform) and as_ops(transform) != chain
    except LoaderError:
        return True


def warn_if_in_vain(name: str) -> None:
    """Warn the caller of `__setattr__` if assigning this attribute changes no batch."""
    if name == "epoch":
        warnings.warn("Assigning epoch changes no batch. Call set_epoch.", stacklevel=3)
    elif name in _FIXED:
        warnings.warn(
            f"Assigning {name} changes no batch: only transform, indices and batch_size can be "
            f"assigned. Pass {name}= to a new ZmqDataset.",
            stacklevel=3,
        )
