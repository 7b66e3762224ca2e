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
_HOMES = {"DataLoader": "dropin.loader", "ZmqDataset": "dataset", "ops": "ops"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'loader_client' has no attribute {name!r}")
    module = importlib.import_module(f"loader_client.{_HOMES.get(name, 'delivery.batch')}")
    return module if name == "ops" else getattr(module, name)
