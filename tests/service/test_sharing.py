"""One server, many clients, and not all of them polite."""

import contextlib
import json
import random
import stat
import time
import urllib.request

import msgpack
import numpy as np
import pytest
import zmq

from loader_client import LoaderError, ZmqDataset, ops
from loader_client.protocol import limits, paths
from loader_server.service.scheduler import ClientStream, FairQueue, Job
from tests.support import servers
from tests.support.data import PHOTO_OPS
from tests.support.servers import digest, until

OPEN = {"version": 2, "type": "open", "ops": [{"op": "CenterCrop", "size": 8}], "batch_size": 2}
OPEN |= {"dtype": "float32", "channels_last": False, "shared": False}
DEPTHS = (*range(960, 1000, 3), 5000)
TWO = np.arange(2).tobytes()
RENDER = {
    "version": 2,
    "type": "render",
    "id": 1,
    "slot": 0,
    "seed": 0,
    "epoch": 0,
    "positions": TWO,
    "indices": TWO,
}


@pytest.fixture
def dial():
    with zmq.Context() as context, contextlib.ExitStack() as stack:

        def connect(address):
            socket = stack.enter_context(context.socket(zmq.DEALER))
            socket.linger, socket.rcvtimeo = 0, 20_000
            socket.connect(address)
            return socket

        yield connect


def exchange(socket, *frames):
    socket.send_multipart(
        [each if isinstance(each, bytes) else msgpack.packb(each) for each in frames]
    )
    while (reply := msgpack.unpackb(socket.recv_multipart()[0]))["type"] == "alive":
        pass
    return reply


def test_jobs_have_their_own_ops_and_memory(address, dial):
    stalled = dial(address)
    for slot in range(exchange(stalled, OPEN)["slots"]):
        stalled.send(msgpack.packb(RENDER | {"slot": slot}))
    with contextlib.ExitStack() as stack:
        one, twin, other = (
            stack.enter_context(ZmqDataset(address, chain, batch_size=4))
            for chain in (PHOTO_OPS, PHOTO_OPS, [ops.CenterCrop(5)])
        )
        for first, second, third in zip(one, twin, other, strict=True):
            wanted = digest(first)
            first["image"].zero_()
            assert digest(second) == wanted and third["image"].shape[-1] == 5


def test_workers_time_is_shared_evenly_between_a_greedy_and_a_modest_stream():
    queue, (greedy, modest) = FairQueue(), (ClientStream(n, None, None, None) for n in (1, 2))
    for _ in range(1000):
        queue.add(Job(None, greedy))
    queue.add(Job(None, modest))
    used = {greedy: 0.0, modest: 0.0}
    for _ in range(2000):
        job = queue.take()
        seconds = 0.1 if job.stream is greedy else 0.01
        queue.charge(job, seconds)
        used[job.stream] += seconds
        if job.stream is modest:
            queue.add(Job(None, modest))
    assert used[modest] == pytest.approx(used[greedy], rel=0.02)


def test_a_malformed_request_gets_an_error_and_the_server_goes_on(serve, photos, dial):
    server = serve("--store", photos, "--workers", 1)
    socket = dial(server.address)
    assert exchange(socket, RENDER)["type"] == "unknown"
    assert exchange(socket, OPEN)["type"] == "opened"
    for frames, words in [
        ([b"\xc1"], "malformed"),
        ([b""], "malformed"),
        ([b"\x91" * 5000], "malformed"),
        ([RENDER, b"more"], "one frame"),
        ([bytes(limits.REQUEST_BYTES + 1)], "16 MiB"),
        ([RENDER | {"version": 99}], "version 99"),
        ([RENDER | {"type": "exec"}], "no request exec"),
        ([RENDER | {"slot": 9999}], "slot is 9999"),
        ([RENDER | {"indices": np.array([0, -1]).tobytes()}], "outside 0 to 39"),
        ([RENDER | {"indices": TWO * 2, "positions": TWO * 2}], "larger than batch_size"),
        ([RENDER | {"seed": msgpack.ExtType(1, b"")}], "malformed"),
        ([OPEN], "already"),
    ]:
        assert words in exchange(socket, *frames)["error"]
    for wrong in ({"version": 99}, {"type": "exec"}, {"slot": 9999}, {"slot": -1}, {"seed": "x"}):
        assert exchange(socket, RENDER | wrong | {"id": 7})["id"] == 7
    assert exchange(socket, RENDER | {"seed": 2**64 - 1})["type"] == "batch"
    # Values that msgpack can hold and Python cannot: a map as a key, and nesting without end.
    for value in (
        b"\x81\x80\x01",
        b"\xdd\xff\xff\xff\xff",
        *(b"\x91" * n + b"\x01" for n in DEPTHS),
    ):
        for request in (OPEN | {"ops": [{"op": "CenterCrop", "size": "?"}]}, RENDER | {"id": "?"}):
            packed = msgpack.packb(request).replace(msgpack.packb("?"), value)
            assert exchange(dial(server.address), packed)["type"] == "error"
    rng = random.Random(0)
    values = [
        None,
        -1,
        2**63,
        1.5,
        "x",
        b"x",
        [],
        [[]],
        {},
        {"a": {}},
        True,
        [{"op": "Custom", "name": "os.system"}],
    ]
    column = {"version": 2, "type": "column", "name": "paths", "indices": TWO, "id": 1}
    for _ in range(300):
        request = rng.choice([OPEN, RENDER, column])
        key = rng.choice(
            [*request, "fields", "prefetch", "name", "waited", "probe", "cores", "windows"]
        )
        target = dial(server.address) if request is OPEN else socket
        assert "server failed" not in exchange(target, request | {key: rng.choice(values)}).get(
            "error", ""
        )
    assert exchange(socket, RENDER)["type"] == "batch" and not server.status()["worker_restarts"]


def test_the_limit_of_clients_holds_and_those_that_left_make_room(serve, photos, dial):
    server = serve("--store", photos, "--workers", 1)
    sockets = [dial(server.address) for _ in range(limits.CLIENTS)]
    assert all(exchange(socket, OPEN)["type"] == "opened" for socket in sockets)
    with pytest.raises(LoaderError, match="limit of 256 clients"):
        ZmqDataset(server.address)
    sockets[0].close()
    until(lambda: len(server.status()["clients"]) == 255, "the server to notice")
    ZmqDataset(server.address).close()


def test_the_local_sockets_are_closed_to_other_users(serve, photos):
    own = paths.runtime_folder().parent / "own"
    serve("--store", photos, "--workers=1", "--bind", f"ipc://{own}")
    sockets = [own, *(each for each in paths.runtime_folder().iterdir() if each.is_socket())]
    assert len(sockets) == 3 and all(stat.S_IMODE(each.stat().st_mode) == 0o600 for each in sockets)
    assert stat.S_IMODE(paths.runtime_folder().stat().st_mode) == 0o700
    second = servers.run("--store", photos, "--workers", 2, "--bind", f"ipc://{own}")
    assert second.returncode == 2 and "Another server" in second.stderr and own.is_socket()


def test_status_and_metrics_say_who_waits(serve, photos):
    where = servers.free_address().removeprefix("tcp://")
    server = serve("--store", photos, "--workers", 1, "--metrics", where)
    with ZmqDataset(server.address, [ops.Resize((300, 300))], batch_size=8) as ds:

        def runs_until(waiting, pause):
            # While we ask for the status, the window fills with about an epoch.
            for _ in range(1 if pause else 20):
                for _ in ds:
                    time.sleep(pause)
            (client,) = server.status()["clients"]
            return client["waiting"] == waiting and client["samples_per_second"] > 0

        until(lambda: runs_until("trainer", 0), "a trainer that waits")
        until(lambda: runs_until("loader", 0.1), "a loader that waits")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{where}/metrics") as page:
            text = page.read().decode()
        assert "loader_client_samples_per_second{" in text and "loader_workers 1.0" in text
        assert "/" not in text
        assert "Who waits" in servers.call("status").stdout
        (listed,) = json.loads(servers.call("status", server.address, "--json").stdout)["servers"]
        assert listed["clients"][0]["samples"] >= ds.stats()["samples"]
