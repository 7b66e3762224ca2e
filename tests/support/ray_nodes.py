"""A Ray cluster on loopback, in a process of its own. Each line on stdin kills or adds a node."""

import sys
from unittest import mock

from loader_server.service.cluster import private_ray

with private_ray():
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100 << 20}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    try:
        nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
        print(cluster.address, flush=True)
        for line in sys.stdin:
            if line.strip() == "kill":
                cluster.remove_node(nodes.pop(), allow_graceful=False)
            else:
                # Its own cache stands for its own disk.
                disk = {"XDG_CACHE_HOME": line.strip()}
                with mock.patch.dict("os.environ", disk):
                    nodes.append(cluster.add_node(num_cpus=1, **small))
            print("done", flush=True)
    finally:
        cluster.shutdown()
