"""Put our loader inside the one that Accelerate has built.

Accelerate wraps a torch `DataLoader`, which it builds from the given loader's attributes and keeps
as `base_dataloader`. We replace only that one, so sharding, seeding and states stay Accelerate's.
"""

import functools
from typing import Any

import torch

from loader_client.dropin.disguise import set_class
from loader_client.dropin.loader import DataLoader
from loader_client.protocol.errors import LoaderError


def refuse_stateful(accelerator: Any) -> None:
    if accelerator.use_stateful_dataloader:
        raise LoaderError(
            "With use_stateful_dataloader=True, Accelerate uses torchdata's loader, which "
            "loader_client.DataLoader cannot replace. Turn it off and resume by skipping batches, "
            "or keep torch's DataLoader and the library's own prepare or Trainer."
        )


def unwrap(loader: Any) -> Any:
    """Return the loader inside Accelerate's wrapper, or `loader` itself if it has no wrapper."""
    return getattr(loader, "base_dataloader", loader)


def adopt(built: Any, source: Any, **keywords: Any) -> Any:
    """Return `built`, which Accelerate made from `source`, with our loader doing its fetching.

    If `source` is ours, the result has its keywords and its stats. Otherwise it has `keywords`.
    """
    plain, source = unwrap(built), unwrap(source)
    if isinstance(plain, DataLoader):
        return built
    if type(plain) is not torch.utils.data.DataLoader:
        raise LoaderError(
            f"Accelerate made a {type(plain).__name__}, which loader_client.DataLoader cannot "
            "replace. With XLA, Megatron-LM or DeepSpeed's sequence parallelism, keep torch's "
            "DataLoader and the library's own prepare or Trainer."
        )
    if isinstance(source, DataLoader):
        keywords = source._keywords
    ours = DataLoader(plain.dataset, collate_fn=plain.collate_fn, **keywords)
    # Accelerate changes samplers after building, so the attributes are truer than any arguments.
    vars(ours).update(vars(plain), collate_fn=ours.collate_fn)
    if isinstance(source, DataLoader):
        ours.share_with(source)
    if built is plain:
        return ours
    built.base_dataloader = ours
    # The wrapper hides `__class__` behind a property, so plain assignment would fail.
    wrapper: type = type(built)
    set_class(built, _printing(wrapper))
    return built


@functools.cache
def _printing(wrapper: type) -> type:
    """Return a subclass that prints as its loader does. The wrapper forwards all else already."""
    return type(wrapper.__name__, (wrapper,), {"__str__": lambda self: str(unwrap(self))})
