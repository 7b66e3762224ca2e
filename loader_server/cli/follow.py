"""What a dataset runs for "ray:NAME": tell it the replicas' addresses as they come and go.

It is a process of its own so that the trainer, which may use Ray itself, never joins this one.
"""

import os
import time

from loader_server.cli import helper
from loader_server.service import cluster, registry

_POLL_SECONDS = 0.25


def _follow(source: str, tell: helper.Tell) -> None:
    on_ray = [entry for entry in registry.running() if isinstance(entry, registry.OnRay)]
    near = [entry.cluster for entry in on_ray if source in entry.addresses]
    address = os.environ.get("RAY_ADDRESS") or (near[0] if near else "auto")
    if address.startswith("127."):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if any(entry.needs_token and entry.cluster == address for entry in on_ray):
        os.environ["RAY_AUTH_MODE"] = "token"
    asked: dict[str, object] = {}
    found: dict[str, str] = {}
    with cluster.joined(address) as ray:
        while True:
            before, prefix = dict(found), f"{source.removeprefix('ray:')}/"
            actors = [actor for actor in ray.util.list_named_actors() if actor.startswith(prefix)]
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
                tell({"addresses": sorted(found.values())})
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    helper.run(str, _follow)
