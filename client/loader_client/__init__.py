"""The trainer's side of Loader Server: `DataLoader`, and `ZmqDataset` with its `ops`."""

import importlib
from typing import TYPE_CHECKING

from loader_client.protocol.errors import LoaderError

if TYPE_CHECKING:
    from loader_client import ops
    from loader_client.dataset import ZmqDataset
    from loader_client.delivery.batch import show, to_original, to_targets
    from loader_client.dropin.loader import DataLoader

__all__ = ["DataLoader", "LoaderError", "ZmqDataset", "ops", "show", "to_original", "to_targets"]

# These load on first use, because the server imports this package and must not import torch.
_HOMES = {"DataLoader": "dropin.loader", "ZmqDataset": "dataset"} | dict.fromkeys(
    ("show", "to_original", "to_targets"), "delivery.batch"
)


def __getattr__(name: str) -> object:
    if name == "ops":
        return importlib.import_module("loader_client.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"loader_client.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'loader_client' has no attribute {name!r}")
