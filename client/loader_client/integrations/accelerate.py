"""Accelerate's `prepare` and `skip_first_batches`, for our `DataLoader`.

Accelerate wraps a torch `DataLoader`, which it builds from the given loader's attributes and keeps
as `base_dataloader`. We replace only that one, so sharding, seeding and states stay Accelerate's.
"""

import functools
from typing import Any

import torch

from loader_client.dataset import ZmqDataset
from loader_client.dropin.fetch import set_class
from loader_client.dropin.loader import DataLoader
from loader_client.protocol.errors import LoaderError

try:
    import accelerate
except ModuleNotFoundError as error:
    error.add_note(f"{__name__} needs Accelerate. Run: pip install accelerate")
    raise


def prepare(accelerator: accelerate.Accelerator, *objects: Any, **options: Any) -> Any:
    """Do what `accelerator.prepare(*objects)` does, with our loader fetching for each `DataLoader`.

    A loader of ours keeps its keywords and its stats, and one of torch's gets our defaults.
    """
    if not isinstance(accelerator, accelerate.Accelerator) or not objects:
        raise LoaderError(
            "prepare takes the Accelerator and then what to prepare, as in "
            "prepare(accelerator, model, optimizer, loader)."
        )
    if any(isinstance(source, torch.utils.data.DataLoader) for source in objects):
        refuse_stateful(accelerator)
    prepared = accelerator.prepare(*objects, **options)
    results = tuple(
        adopt(result, source) if isinstance(source, torch.utils.data.DataLoader) else result
        for source, result in zip(objects, prepared if objects[1:] else [prepared], strict=True)
    )
    return results if objects[1:] else results[0]


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """Do what Accelerate's function does. If our loader fetched before, it still does."""
    if isinstance(dataloader, ZmqDataset):
        raise LoaderError(
            "A ZmqDataset resumes from its own state, so skip nothing. Call "
            "accelerator.register_for_checkpointing(ds) before save_state and load_state."
        )
    skipping = accelerate.skip_first_batches(dataloader, num_batches)
    return adopt(skipping, dataloader) if isinstance(_unwrap(dataloader), DataLoader) else skipping


def refuse_stateful(accelerator: Any) -> None:
    if accelerator.use_stateful_dataloader:
        raise LoaderError(
            "With use_stateful_dataloader=True, Accelerate uses torchdata's loader, which "
            "loader_client.DataLoader cannot replace. Turn it off and resume by skipping batches, "
            "or keep torch's DataLoader and the library's own prepare or Trainer."
        )


def _unwrap(loader: Any) -> Any:
    """Return the loader inside Accelerate's wrapper, or `loader` itself if it has no wrapper."""
    return getattr(loader, "base_dataloader", loader)


def adopt(built: Any, source: Any, **keywords: Any) -> Any:
    """Return `built`, which Accelerate made from `source`, with our loader doing its fetching.

    If `source` is ours, the result has its keywords and its stats. Otherwise it has `keywords`.
    """
    plain, source = _unwrap(built), _unwrap(source)
    if isinstance(plain, DataLoader):
        return built
    if type(plain) is not torch.utils.data.DataLoader:
        raise LoaderError(
            f"Accelerate made a {type(plain).__name__}, which loader_client.DataLoader cannot "
            "replace. With XLA, Megatron-LM or DeepSpeed's sequence parallelism, keep torch's "
            "DataLoader and the library's own prepare or Trainer."
        )
    keywords = source._keywords if isinstance(source, DataLoader) else keywords
    ours = DataLoader(plain.dataset, collate_fn=plain.collate_fn, **keywords)
    # Accelerate changes samplers after building, so the attributes are truer than any arguments.
    vars(ours).update(vars(plain), collate_fn=ours.collate_fn)
    ours._ledger = getattr(source, "_ledger", ours._ledger)
    if built is plain:
        return ours
    built.base_dataloader = ours
    # The wrapper hides `__class__` behind a property, so plain assignment would fail.
    set_class(built, _printing(type(built)))  # type: ignore[arg-type]
    return built


@functools.cache
def _printing(wrapper: type) -> type:
    """Return a subclass that prints as its loader does. The wrapper forwards all else already."""
    return type(wrapper.__name__, (wrapper,), {"__str__": lambda self: str(_unwrap(self))})
