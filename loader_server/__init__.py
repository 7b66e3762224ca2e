"""The server's side of Loader Server. It is run as the `loader-server` command."""

from typing import TYPE_CHECKING

from loader_server.plugins import op

if TYPE_CHECKING:
    from loader_server.store.from_python import build_store

__all__ = ["build_store", "op"]


def __getattr__(name: str) -> object:
    if name == "build_store":
        from loader_server.store.from_python import build_store

        return build_store
    raise AttributeError(f"module 'loader_server' has no attribute {name!r}")
