"""What a server says of itself in the registry.

Release 1 may run beside us and read these. It looks for `address`, `ray` and `cluster`, and wants
flags of its own kind wherever it finds `by_hand`, so no entry has that key.
"""

import json

import msgspec

from loader_server.service.options import ServeOptions


class _Entry(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """`registry.publish` fills these in. `owner` is as `locks.own_name` gives it.

    Release 1 writes no `owner`, and for Ray no `pid`.
    """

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


Entry = Serving | Building | OnRay


def read(text: str) -> Entry:
    """Raises the error of JSON, of msgspec or of `Options`, if it is no entry that we know."""
    plain = msgspec.convert(json.loads(text), dict[str, object])
    return msgspec.convert(plain if "kind" in plain else _from_release_1(plain), Entry)


def _from_release_1(entry: dict[str, object]) -> dict[str, object]:
    """Its flags are one flat map, with None for those that were left out."""
    if "ray" in entry:
        return entry | {"kind": "ray"}
    every = msgspec.convert(entry.get("flags"), dict[str, object])
    flags = {name: value for name, value in every.items() if value is not None}
    source = flags | {"lists": flags["list"]} if "list" in flags else None
    binds = msgspec.convert(flags.get("bind", []), list[str])
    data = flags | {"source": source, "options": flags}
    return entry | {
        "kind": "serving",
        "options": flags | {"data": data, "plugins": flags.get("plugin", []), "binds": binds},
        "for_clients": not entry.get("by_hand"),
        "addresses": entry.get("addresses") or [*binds, entry.get("address")],
    }
