"""What a dataset runs for "ray:NAME": tell it the replicas' addresses as they come and go.

It is a process of its own so that the trainer, which may use Ray itself, never joins this one.
"""

import os
import time
from dataclasses import dataclass

from loader_server.cli import helper
from loader_server.service import cluster, entries, registry

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class _Request:
    name: str


@dataclass(frozen=True)
class _Replicas:
    addresses: list[str]


def _follow(request: _Request, tell: helper.Tell) -> None:
    name = request.name
    on_ray = [entry for entry in registry.running() if isinstance(entry, entries.OnRay)]
    near = [entry.cluster for entry in on_ray if entry.ray == name]
    address = os.environ.get("RAY_ADDRESS") or (near[0] if near else "auto")
    if address.startswith("127."):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if any(entry.needs_token and entry.cluster == address for entry in on_ray):
        os.environ["RAY_AUTH_MODE"] = "token"
    asked: dict[str, object] = {}
    found: dict[str, str] = {}
    with cluster.joined(address) as ray:
        while True:
            before = dict(found)
            actors = [each for each in ray.util.list_named_actors() if each.startswith(f"{name}/")]
            for actor in actors:
                try:
                    if actor not in asked:
                        asked[actor] = ray.get_actor(actor).address.remote()
                    if ray.wait([asked[actor]], timeout=0.02)[0]:
                        found[actor] = ray.get(asked.pop(actor)) or ""
                except (ray.exceptions.RayError, ValueError):
                    found[actor] = ""
            found = {actor: found[actor] for actor in actors if found.get(actor)}
            if found != before:
                tell(_Replicas(sorted(found.values())))
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    helper.run(_Request, _follow)
