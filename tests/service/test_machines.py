"""Other Pythons, launchers that bind cores, cgroups, and workers that cannot start."""

import os
import subprocess
import sys

import psutil
import pytest

from loader_client import ZmqDataset
from loader_server import machine
from tests.support import servers
from tests.support.data import PHOTO_OPS
from tests.support.servers import digests, slots_held, until

# What conda-forge's Python lacks, since it is built against an old C library.
AS_CONDA = """
import fcntl, os
for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(("memfd", "MFD_", "F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_")):
            delattr(module, name)
"""
AS_SANDBOX = """
from loader_server.workers import memfd
def forbidden():
    raise PermissionError(1, "Operation not permitted")
memfd._memfd = forbidden
"""
RANK = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[2])])
from loader_client.transport import servers
print(servers.find(sys.argv[1], [], 60).addresses()[0], flush=True)
"""


def after(code):
    return [sys.executable, "-c", f"{code}\nfrom loader_server.cli.main import run; run()"]


def test_memory_is_shared_without_pythons_memfd(serve, photos, address, recwarn):
    server = serve("--store", photos, "--workers", 1, command=after(AS_CONDA))
    with ZmqDataset(server.address, PHOTO_OPS) as ds, ZmqDataset(address, PHOTO_OPS) as usual:
        assert digests(ds, 2) == digests(usual, 2) and slots_held([ds])
    assert not recwarn.list and not server.log()


def test_without_memfd_batches_take_the_socket_and_say_so(serve, photos, address):
    server = serve("--store", photos, "--workers", 1, command=after(AS_SANDBOX))
    with pytest.warns(UserWarning, match="shares no memory with us"):
        framed = ZmqDataset(server.address, PHOTO_OPS, batch_size=8)
    with framed, ZmqDataset(address, PHOTO_OPS, batch_size=8) as ds:
        assert framed._session.fetcher.connection.links[0].slots.memory is None
        assert digests(framed, 2) == digests(ds, 2)
    assert "through the socket" in server.log()


@pytest.mark.skipif(machine.usable_cores() < 2, reason="needs two cores")
def test_the_server_follows_the_cores_of_its_clients(photos):
    everything = os.sched_getaffinity(0)
    first, second = sorted(everything)[:2]
    with servers.python(RANK, photos, first) as rank:
        address = rank.stdout.readline().strip()
    (entry,) = servers.started_by_clients()
    server = psutil.Process(entry.pid)

    def cores():
        family = [server, *server.children()]
        threads = [thread.id for each in family for thread in each.threads()]
        return len(family) - 1, {frozenset(os.sched_getaffinity(each)) for each in threads}

    assert cores() == (1, {frozenset([first])})
    os.sched_setaffinity(0, [second])
    try:
        with ZmqDataset(address, PHOTO_OPS) as ds:
            assert len(list(ds)) == 1 and cores() == (2, {frozenset([first, second])})
    finally:
        os.sched_setaffinity(0, everything)
    until(lambda: cores()[1] == {frozenset([first])}, "the cores of a client that left to be freed")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}
            | {"job/step/memory.max": "max", "job/memory.max": 1 << 28},
        ),
        (
            "4:cpu,cpuacct:/job/step\n3:memory:/slurm/job\n2:pids:/other",
            {"cpu/job/step/cpu.cfs_quota_us": -1, "cpu/job/step/cpu.cfs_period_us": 100000}
            | {"cpu/job/cpu.cfs_quota_us": 250000, "cpu/job/cpu.cfs_period_us": 100000}
            | {"memory/slurm/job/memory.limit_in_bytes": 1 << 28}
            | {"memory/other/memory.limit_in_bytes": 1},
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_jobs_own_cgroup_bounds_workers_and_memory(tmp_path, membership, files):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.cpu_quota(tmp_path / "own", tmp_path) == 2.5
    assert machine.usable_memory(tmp_path / "own", tmp_path) == 1 << 28


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "bytes(1 << 60)"])
def test_workers_that_run_out_of_memory_as_they_start_end_the_server(
    photos, tmp_path, monkeypatch, end
):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "greedy.py").write_text(f"import os\n{end}\n")
    command = after("from loader_server.service import scheduler as s; s.WORKER_MODULE = 'greedy'")
    result = subprocess.run(
        [*command, "--store", photos, "--workers", "2"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Workers end as they start" in result.stderr and "Out of memory" in result.stderr


def test_the_first_workers_are_forks_that_keep_nothing_of_their_server(serve, photos):
    server = serve("--store", photos, "--workers=1", env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
    parent, worker = psutil.Process(server.process.pid), psutil.Process(*server.workers())
    assert worker.cmdline() == parent.cmdline() and os.getpgid(worker.pid) == worker.pid

    def held(process):
        shards = [each.path for each in process.memory_maps(False) if str(photos) in each.path]
        return sorted(shards), [each for each in process.open_files() if each.path.endswith("lock")]

    (shards, locks), of_worker = held(parent), held(worker)
    assert shards and locks and of_worker == (shards, [])
