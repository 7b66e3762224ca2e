"""What a dataset runs for "ray:NAME": tell it the replicas' addresses as they come and go.

It is a process of its own so that the trainer, which may use Ray itself, never joins this one.
"""

import os
import time
from typing import Any

from loader_server.cli import helper
from loader_server.service import cluster, registry

_POLL_SECONDS = 0.25


def _follow(request: dict[str, Any], tell: helper.Tell) -> None:
    name = request["name"]
    near = [entry["cluster"] for entry in registry.running() if entry.get("ray") == name]
    address = os.environ.get("RAY_ADDRESS") or (near[0] if near else "auto")
    if address.startswith("127."):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    asked: dict[str, Any] = {}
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
                tell({"addresses": sorted(found.values())})
            time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    helper.run(_follow)
