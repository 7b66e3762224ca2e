"""Accelerate's `prepare` and `skip_first_batches`, for our `DataLoader`."""

from typing import Any

import torch

from loader_client.dataset import ZmqDataset
from loader_client.dropin.loader import DataLoader
from loader_client.integrations._adopting import adopt, refuse_stateful, unwrap
from loader_client.protocol.errors import LoaderError

try:
    import accelerate
except ModuleNotFoundError as error:
    error.add_note(f"{__name__} needs Accelerate. Run: pip install accelerate")
    raise

__all__ = ["prepare", "skip_first_batches"]


def prepare(accelerator: accelerate.Accelerator, *objects: Any, **options: Any) -> Any:
    """Do what `accelerator.prepare(*objects)` does, with our loader fetching for each `DataLoader`.

    A loader of ours keeps its keywords and its stats, and one of torch's gets our defaults.
    """
    if not isinstance(accelerator, accelerate.Accelerator) or not objects:
        raise LoaderError(
            "prepare takes the Accelerator and then what to prepare, as in "
            "prepare(accelerator, model, optimizer, loader)."
        )
    if any(map(_is_loader, objects)):
        refuse_stateful(accelerator)
    prepared = accelerator.prepare(*objects, **options)
    results = tuple(
        adopt(result, source) if _is_loader(source) else result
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
    return adopt(skipping, dataloader) if isinstance(unwrap(dataloader), DataLoader) else skipping


def _is_loader(candidate: Any) -> bool:
    return isinstance(candidate, torch.utils.data.DataLoader)
