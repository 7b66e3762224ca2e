"""What a server says of itself in the registry."""

import json

import msgspec

from loader_server.service.options import ServeOptions


class _Entry(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """`registry.publish` fills these in. `owner` is as `locks.own_name` gives it."""

    pid: int | None = None
    namespace: str | None = None
    owner: str = ""


class Serving(_Entry, frozen=True, kw_only=True, tag="serving"):
    """`version` is the store's fingerprint and the plugins' digest. Plugins are named by file."""

    options: ServeOptions
    for_clients: bool
    version: tuple[str, str]
    address: str
    addresses: tuple[str, ...]


class Building(_Entry, frozen=True, kw_only=True, tag="building"):
    """A server that has yet to finish the store of the list at `path`."""

    path: str
    addresses: tuple[str, ...]


class OnRay(_Entry, frozen=True, kw_only=True, tag="ray"):
    """The command that keeps the replicas of "ray:`ray`" alive."""

    ray: str
    cluster: str
    needs_token: bool = False


Entry = Serving | Building | OnRay


def read(text: str) -> Entry:
    """Raises the error of JSON, of msgspec or of `Options`, if it is no entry that we know."""
    return msgspec.convert(json.loads(text), Entry)
