"""A server whose workers render nothing, to time the dispatcher alone. It is its own worker too."""

import sys

if sys.argv[1].startswith("--"):
    from loader_server.cli.main import run
    from loader_server.service import pool

    pool.WORKER_MODULE = "benchmarks.idle_server"
    run()
else:
    from loader_server import processes
    from loader_server.workers.channel import Channel

    channel = Channel(processes.join_parent()[0])
    done = {"type": "done", "seconds": 1e-5}
    replies = {
        None: {"type": "ready"},
        "describe": done
        | {"batch_bytes": 64, "affines": [[1.0] * 6], "probe": None, "batch_size": 64},
        "render": done | {"arrays": b"\x90", "size": 0, "notices": []},
    }
    while True:
        for job in channel.receive():
            if reply := replies.get(job.get("type")):
                channel.send(reply)
