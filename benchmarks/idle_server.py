"""A server whose workers render nothing, to time the dispatcher alone. It is its own worker too."""

import sys

if sys.argv[1].startswith("--"):
    from loader_server.cli.main import run
    from loader_server.service import scheduler

    scheduler.WORKER_MODULE = "benchmarks.idle_server"
    run()
else:
    from loader_client.protocol.messages import Rendered
    from loader_server.service import worker_messages as said
    from loader_server.workers.channel import decode
    from loader_server.workers.worker import join_pool

    channel, *_ = join_pool()
    results = {
        said.Describe: said.Outline(slot_bytes=64, affines=[[1.0] * 6], schema=(), blanks={}),
        said.RenderBatch: Rendered(id=0, size=0, seconds=1e-5, notices=[], arrays=b"\x90"),
    }
    channel.receive()  # The setup, and perhaps a `Prepare`.
    channel.send(None)
    while True:
        for frame in channel.receive():
            if result := results.get(type(decode(frame, said.Instruction))):
                channel.send(said.Done(result, seconds=1e-5))
